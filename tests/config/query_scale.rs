//! The scale on q. `scripts/fixtures/defaults.py` records the fixture inside transformers' attention.

use candle_rope::{QueryScale, Result, RopeConfig, RopeParameters};
use serde_json::{Value, json};

use crate::{assert_refused, fixture, model, read};

fn scale_of(file: &Value) -> QueryScale {
    read(file).take_query_scale().unwrap().1
}

/// A call that, like an embedding, needs the scale to be taken.
fn use_rotation(config: &RopeConfig) -> Result<()> {
    config.split()[0].fill_cos_sin([], 1, &mut [], &mut [])
}

#[test]
fn each_scale_is_that_of_the_model() {
    let cases = fixture("query_scales.jsonl");
    assert!(!cases.is_empty());
    for case in cases {
        let (scale, layer) = (scale_of(&case["config"]), case["layer"].as_u64().unwrap());
        let list = |key: &str| case[key].as_array().unwrap();
        for (position, expected) in list("positions").iter().zip(list("scales")) {
            let ours = scale.at(layer as usize, position.as_u64().unwrap() as usize);
            assert!(
                (ours - expected.as_f64().unwrap()).abs() < 1e-6,
                "{case}: {ours} at {position}"
            );
        }
    }
}

#[test]
fn the_makers_own_files_have_the_same_scales() {
    let sizes = json!({"dim": 128, "n_heads": 4, "n_layers": 4, "rope_theta": 1e4});
    let params = |keys: Value| {
        let mut file = sizes.clone();
        file.as_object_mut()
            .unwrap()
            .extend(keys.as_object().unwrap().clone());
        scale_of(&file)
    };
    let mistral = json!({"head_dim": 32, "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 16384}});
    assert_eq!(
        params(mistral),
        scale_of(&json!({"model_type": "ministral3"}))
    );

    // The first files of transformers have a 4.
    let llama4 = scale_of(&model(
        "llama4_text",
        json!({"num_hidden_layers": 4, "attn_temperature_tuning": 4}),
    ));
    assert_eq!(llama4.constant(), None);
    assert_eq!(params(json!({"nope_layer_interval": 4})), llama4);
    assert_eq!(
        params(json!({"nope_layer_interval": 4, "head_dim": 32, "use_scaled_rope": true})),
        llama4
    );
    assert_eq!(
        params(json!({"nope_layer_interval": 4, "attn_temperature_tuning": false})).constant(),
        Some(1.0)
    );
}

#[test]
fn mistrals_scale_is_found_beside_the_parameters_and_around_the_tower() {
    let own = json!({"beta": 0.1, "original_max_position_embeddings": 16384});
    for file in [
        json!({"model_type": "mistral3", "llama_4_scaling": own, "text_config": {"head_dim": 32}}),
        json!({"model_type": "mistral", "llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16384}),
    ] {
        assert_eq!(
            scale_of(&file),
            scale_of(&json!({"model_type": "ministral3"}))
        );
    }
}

#[test]
fn a_scale_has_to_be_taken_unless_it_is_1() {
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1});
    for (file, cause) in [
        (
            model("deepseek_v3", json!({"rope_scaling": yarn})),
            "by 1.8739",
        ),
        (model("ministral3", json!({})), "llama_4_scaling_beta"),
        (model("llama4_text", json!({})), "attn_temperature_tuning"),
        (model("qwen", json!({"seq_length": 64})), "use_logn_attn"),
    ] {
        let config = read(&file);
        assert_refused(
            use_rotation(&config),
            &[cause, "config.take_query_scale()?"],
        );
        use_rotation(&config.take_query_scale().unwrap().0).unwrap();
    }
    for file in [
        model("deepseek_v3", json!({})),
        model("llama4_text", json!({"num_hidden_layers": 3})),
        model("qwen", json!({"seq_length": 64, "use_logn_attn": false})),
    ] {
        use_rotation(&read(&file)).unwrap();
        assert_eq!(scale_of(&file).constant(), Some(1.0));
    }
}

#[test]
fn an_override_that_changes_a_taken_scale_is_noticed() -> Result<()> {
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1});
    let (config, _) =
        read(&model("deepseek_v3", json!({"rope_scaling": yarn}))).take_query_scale()?;
    use_rotation(
        &config
            .clone()
            .with_max_position_embeddings(8192)?
            .with_head_dim(64)?,
    )?;
    for parameters in [RopeParameters::yarn(4.0), RopeParameters::unscaled()] {
        let changed = config.clone().with_parameters(parameters)?;
        assert_refused(use_rotation(&changed), &["after the overrides"]);
        use_rotation(&changed.take_query_scale()?.0)?;
    }
    Ok(())
}

#[test]
fn a_scale_by_position_outlasts_a_new_rope_type_but_can_be_overridden() -> Result<()> {
    let file = json!({"model_type": "ministral3"});
    let with = |json: &str| {
        Result::Ok(
            read(&file)
                .with_parameters(json.parse()?)?
                .take_query_scale()?
                .1,
        )
    };
    assert_eq!(with(r#"{"rope_type": "default"}"#)?, scale_of(&file));
    assert_eq!(
        with(r#"{"llama_4_scaling_beta": null}"#)?.constant(),
        Some(1.0)
    );
    assert_eq!(
        with(r#"{"llama_4_scaling_beta": 1}"#)?.at(0, 16384),
        1.0 + 2f64.ln()
    );
    Ok(())
}

#[test]
fn a_scale_with_no_length_is_refused() {
    for (file, missing) in [
        (
            model(
                "ministral3",
                json!({"rope_parameters": {"llama_4_scaling_beta": 0.1}}),
            ),
            "original_max_position_embeddings",
        ),
        (model("qwen", json!({"use_logn_attn": true})), "seq_length"),
        (model("qwen", json!({"seq_length": 1})), "seq_length"),
        (
            model("llama4_text", json!({"floor_scale": 0})),
            "floor_scale",
        ),
    ] {
        assert_refused(RopeConfig::from_value(&file), &[missing]);
    }
}
