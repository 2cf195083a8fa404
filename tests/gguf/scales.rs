//! What a GGUF file says of the scale on q and of its layers, and what it leaves open.

use anyhow::Result;
use candle_rope::{ConfigReader, ErrorKind, Pairing, QueryScale, RopeConfig, RopeParameters};
use serde_json::{Value, json};

use crate::writer::Gguf;
use crate::{assert_close, assert_refused};

fn scale_of(architecture: &str, keys: Value) -> Result<QueryScale> {
    Ok(Gguf::new(architecture, keys).read()?.take_query_scale()?.1)
}

fn stating(parameters: RopeParameters) -> ConfigReader {
    ConfigReader::new().parameters(parameters)
}

#[test]
fn a_scale_by_position_is_that_of_the_config_json() -> Result<()> {
    let of_json =
        |file: Value| Result::<_>::Ok(RopeConfig::from_value(&file)?.take_query_scale()?.1);
    let ministral = of_json(json!({"model_type": "ministral3",
        "rope_parameters": {"llama_4_scaling_beta": 0.25, "original_max_position_embeddings": 64}}))?;
    for key in ["attention.temperature_scale", "rope.scaling_beta"] {
        let keys = json!({key: 0.25, "rope.scaling.original_context_length": 64});
        assert_eq!(scale_of("mistral3", keys)?, ministral);
    }
    assert_eq!(scale_of("mistral3", json!({}))?.constant(), Some(1.0));
    let llama4 = of_json(json!({"model_type": "llama4_text", "num_hidden_layers": 12}))?;
    assert_eq!(scale_of("llama4", json!({}))?, llama4);
    assert_eq!(
        scale_of("llama4", json!({"attention.sliding_window": 0}))?.constant(),
        Some(1.0)
    );

    // Mistral Large 3 is converted as a DeepSeek.
    let keys = json!({"rope.dimension_count": 8, "attention.temperature_scale": 0.25, "attention.temperature_length": 64});
    let large = scale_of("deepseek2", keys)?;
    assert_eq!(
        [63, 64].map(|p| large.at(0, p)),
        [63, 64].map(|p| ministral.at(0, p))
    );
    Ok(())
}

#[test]
fn one_table_serves_a_hybrid_but_no_model_with_unrotated_attention() -> Result<()> {
    let one_table = |architecture, keys| {
        let config = Gguf::new(architecture, keys).read()?.take_query_scale()?.0;
        assert!(config.rotated_layers().len() < 12, "{architecture}");
        config
            .fill_cos_sin([], 1, &mut [], &mut [])
            .map(|()| config)
    };
    for architecture in ["smollm3", "llama4", "cohere2"] {
        assert_refused(
            one_table(architecture, json!({})),
            &["such as layer 3", "LayerEmbeddings"],
        );
    }
    one_table("qwen3next", json!({}))?;
    one_table("mllama", json!({"attention.cross_attention_layers": [3]}))?;
    one_table(
        "lfm2",
        json!({"attention.head_count_kv": [0, 0, 2, 0, 0, 2, 0, 0, 2, 0, 0, 2]}),
    )?;
    Ok(())
}

#[test]
fn deepseek_has_a_draft_layer_and_an_indexer() -> Result<()> {
    let keys = json!({"rope.dimension_count": 8, "nextn_predict_layers": 1, "attention.indexer.key_length": 24});
    let config = Gguf::new("deepseek32", keys).read()?;
    assert_eq!(
        (config.layer_count(), config.draft_layer_count()),
        (Some(11), 1)
    );
    let indexer = config.indexer()?;
    assert_eq!(
        (indexer.head_dim()?, indexer.rotary_channels()?),
        (24, 0..8)
    );
    assert_eq!(
        (config.pairing()?, indexer.pairing()?),
        (Pairing::Interleaved, Pairing::HalfSplit)
    );
    Ok(())
}

#[test]
fn a_multiplier_that_cancels_yarns_magnitude_does_so() -> Result<()> {
    let keys = json!({"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.yarn_attn_factor": 0.8782488562869419});
    let frequencies = Gguf::new("qwen3", keys).read()?.frequencies(1)?;
    assert_close(
        &[frequencies.attention_factor()],
        &[1.0],
        "the attention factor",
    );
    Ok(())
}

#[test]
fn what_the_converter_dropped_has_to_be_stated() -> Result<()> {
    let keys =
        json!({"rope.scaling.original_context_length": 64, "rope.scaling.attn_factor": 1.1902381});
    let phimoe = Gguf::new("phimoe", keys)
        .with_factors("rope_factors_short", &[1.; 4])
        .with_factors("rope_factors_long", &[2.; 4]);
    assert_refused(
        phimoe.read(),
        &["1.1902", "1.243163", "with_attention_factor"],
    );
    let stated = phimoe.read_with(stating(
        RopeParameters::default().with_attention_factor(1.243163),
    ))?;
    assert_eq!(stated.frequencies(65)?.attention_factor(), 1.243163);

    let llama = Gguf::new(
        "llama",
        json!({"rope.scaling.type": "longrope", "rope.scaling.original_context_length": 64}),
    );
    assert_refused(llama.read(), &["short_factor", "RopeParameters::longrope"]);
    let longrope = RopeParameters::longrope(&[1.; 4], &[2.; 4]);
    let expected = RopeConfig::new(
        8,
        longrope
            .clone()
            .with_original_max_position_embeddings(64)
            .with_factor(64.),
    )?;
    assert_eq!(
        llama.read_with(stating(longrope))?.frequencies(65)?,
        expected.frequencies(65)?
    );

    let step = Gguf::new(
        "step35",
        json!({"attention.sliding_window_pattern": vec![false; 12]}),
    );
    assert_refused(
        step.read(),
        &[
            "step35.rope.freq_base is missing",
            "ConfigReader::parameters",
        ],
    );
    assert_eq!(
        step.read_with(stating(RopeParameters::default().with_theta(5e6)))?
            .theta()?,
        5e6
    );
    Ok(())
}

#[test]
fn a_dflash_draft_is_told_by_its_keys() -> Result<()> {
    for (keys, pairing, head_dim, channels) in [
        (json!({}), Pairing::HalfSplit, 8, 0..8),
        (
            json!({"rope.dimension_sections": [4, 0, 0, 0], "hyper_connection.count": 0}),
            Pairing::HalfSplit,
            8,
            0..8,
        ),
        (
            json!({"hyper_connection.count": 4, "rope.dimension_count": 2}),
            Pairing::Interleaved,
            8,
            6..8,
        ),
        (
            json!({"attention.kv_lora_rank": 16, "rope.dimension_count": 4}),
            Pairing::Interleaved,
            4,
            0..4,
        ),
    ] {
        let config = Gguf::new("dflash", keys).read()?;
        assert_eq!((config.pairing()?, config.head_dim()?), (pairing, head_dim));
        assert_eq!(
            (
                config.rotary_channels()?,
                config.frequencies(1)?.axis_count()
            ),
            (channels, 1)
        );
    }
    Ok(())
}

#[test]
fn a_model_with_no_rotation_is_told_so() {
    for (architecture, keys, kind) in [
        ("glm5next", json!({}), ErrorKind::NoRotation),
        (
            "mine",
            json!({"rope.dimension_count": 0}),
            ErrorKind::NoRotation,
        ),
        ("mine", json!({}), ErrorKind::UnknownModel),
    ] {
        let error = Gguf::new(architecture, keys).read().unwrap_err();
        assert_eq!(error.kind(), kind);
        assert_eq!(
            error.to_string().contains("pairing"),
            kind == ErrorKind::UnknownModel
        );
    }
}

#[test]
fn mistral4s_softmax_factor_has_to_be_chosen_as_for_its_config_json() -> Result<()> {
    let keys = json!({"rope.dimension_count": 8, "rope.scaling.type": "yarn", "rope.scaling.factor": 128.0,
        "rope.scaling.yarn_log_multiplier": 0.1});
    let file = Gguf::new("mistral4", keys);
    assert_refused(
        file.read(),
        &[
            "2.2058",
            "SGLang by 1",
            "ConfigReader::softmax_scale_factor",
        ],
    );
    let stated = file.read_with(ConfigReader::new().softmax_scale_factor(1.0))?;
    assert_eq!(stated.take_query_scale()?.1.constant(), Some(1.0));
    Ok(())
}

#[test]
fn chatglm2_32k_divides_its_positions_as_its_config_json_does() -> Result<()> {
    for layers in [28, 40] {
        let keys =
            json!({"block_count": layers, "rope.freq_base": 1.6e5, "rope.dimension_count": 4});
        let json = json!({"model_type": "chatglm", "kv_channels": 8, "rope_ratio": 16, "num_layers": layers});
        assert_eq!(
            Gguf::new("chatglm", keys).read()?.frequencies(1)?,
            RopeConfig::from_value(&json)?.frequencies(1)?
        );
    }
    Ok(())
}
