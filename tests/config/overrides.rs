//! An override changes what it names and nothing else, or is an error.

use candle_rope::{RopeConfig, RopeParameters};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, model, read};

fn over(config: RopeConfig, parameters: RopeParameters) -> RopeConfig {
    config.with_parameters(parameters).unwrap()
}

fn llama() -> RopeConfig {
    read(&model("llama", json!({})))
}

fn for_type(name: &str, parameters: Option<RopeParameters>) -> RopeParameters {
    RopeParameters::default().with_layer_type(name, parameters)
}

#[test]
fn a_new_type_leaves_the_defaults_of_the_old_one_behind() {
    let half = RopeParameters::proportional(0.5);
    let changed = over(read(&model("gpt_oss", json!({}))), half.clone());
    assert_same_rotation(
        &changed,
        &RopeConfig::new(64, half.with_theta(1.5e5)).unwrap(),
    );
    assert_eq!(changed.notes(), []);

    let gemma = read(&model("gemma4_text", json!({}))).for_layer_type("full_attention");
    let unscaled = over(gemma.unwrap(), RopeParameters::unscaled());
    assert_eq!(unscaled.rotary_channels().unwrap(), 0..512);
}

#[test]
fn the_same_type_keeps_them() {
    let gpt_oss = read(&model("gpt_oss", json!({})));
    assert_eq!(over(gpt_oss.clone(), RopeParameters::yarn(32.0)), gpt_oss);
}

#[test]
fn a_new_type_inherits_no_stated_value() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 32}});
    let half = RopeParameters::proportional(0.5);
    let from_file = over(read(&model("llama", yarn)), half.clone());
    let from_code = over(over(llama(), RopeParameters::yarn(32.0)), half.clone());
    for changed in [from_file, from_code] {
        assert_eq!(changed, over(llama(), half.clone()));
        assert_eq!(changed.notes(), []);
    }

    // Neither do a key that the old type did not use, and a flat override below a layer's own.
    let yarn = RopeParameters::yarn(4.0).with_original_max_position_embeddings(64);
    let stray = json!({"rope_scaling": {"type": "dynamic", "alpha": 9, "beta_fast": 2}});
    assert_eq!(
        over(read(&model("llama", stray)), yarn.clone()),
        over(llama(), yarn)
    );
    let typed = llama().with_layer_types(&["local", "global"]).unwrap();
    let mixed = over(
        over(typed, RopeParameters::linear(8.0)),
        for_type("local", Some(half.clone())),
    );
    assert_same_rotation(
        &mixed.for_layer_type("local").unwrap(),
        &over(llama(), half),
    );
}

#[test]
fn yarn_over_a_scaling_of_the_file_states_its_trained_length() {
    let llama3 = json!({"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4,
        "original_max_position_embeddings": 8192});
    let stretched = |scaling| {
        model(
            "llama",
            json!({"rope_scaling": scaling, "max_position_embeddings": 65536}),
        )
    };
    let yarn = RopeParameters::yarn(4.0).with_original_max_position_embeddings(4096);
    for scaling in [llama3, json!({"type": "linear", "factor": 8})] {
        let config = read(&stretched(scaling));
        let outcome = config.clone().with_parameters(RopeParameters::yarn(4.0));
        assert_refused(outcome, &["with_original_max_position_embeddings"]);
        assert_same_rotation(&over(config, yarn.clone()), &over(llama(), yarn.clone()));
    }
}

#[test]
fn the_softmax_correction_goes_with_yarn() {
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1});
    for file in [
        model("deepseek_v3", json!({"rope_scaling": yarn})),
        model("kimi_k2", json!({"rope_parameters": yarn})),
    ] {
        for parameters in [RopeParameters::ntk(2.0), RopeParameters::linear(2.0)] {
            assert_eq!(
                over(read(&file), parameters)
                    .softmax_scale_factor()
                    .unwrap(),
                1.0
            );
        }
    }
}

#[test]
fn an_override_that_changes_nothing_is_an_error() {
    let linear = Some(RopeParameters::linear(2.0));
    let parsed = |json: &str| json.parse::<RopeParameters>().unwrap();
    let gemma = read(&model("gemma3_text", json!({})));
    let all_sliding = read(&model("gemma3_text", json!({"num_hidden_layers": 2})));
    let cases = [
        (
            llama(),
            for_type("ful_attention", linear.clone()),
            "ful_attention",
        ),
        (
            llama(),
            for_type("sliding_attention", linear.clone()),
            "with_layer_types",
        ),
        (llama(), for_type("ful_attention", None), "ful_attention"),
        (llama(), parsed(r#"{"rope_thta": null}"#), "rope_thta"),
        (
            llama(),
            parsed(r#"{"rope_thta": 5}"#),
            "did you mean rope_theta?",
        ),
        (llama(), parsed(r#"{"factor": 2}"#), "state the rope_type"),
        (
            llama(),
            RopeParameters::linear(2.0).with_betas(8.0, 1.0),
            "beta_fast",
        ),
        (gemma.clone(), for_type("ful", None), "ful"),
        (
            gemma,
            for_type("ful", linear.clone()),
            "full_attention, sliding_attention",
        ),
        (
            all_sliding,
            for_type("full_attention", linear.clone()),
            "the types are sliding_attention",
        ),
    ];
    for (config, parameters, words) in cases {
        assert_refused(config.with_parameters(parameters), &["the override", words]);
    }

    let spelt = over(llama(), for_type("full_attention", linear.clone()));
    assert_eq!(spelt.rope_type().unwrap(), "linear");
    let typed = llama().with_layer_types(&["local", "global"]).unwrap();
    let typed = over(typed, for_type("global", linear));
    let types = ["local", "global"].map(|name| typed.for_layer_type(name).unwrap());
    assert_eq!(
        types.each_ref().map(|part| part.rope_type().unwrap()),
        ["default", "linear"]
    );
}

#[test]
fn a_missing_length_names_the_call_that_states_it() {
    let scalings = [
        RopeParameters::yarn(4.0),
        RopeParameters::dynamic(4.0),
        RopeParameters::llama3(8.0, 1.0, 4.0),
    ];
    for scaling in scalings {
        let call = "RopeParameters::with_original_max_position_embeddings";
        assert_refused(RopeConfig::new(128, scaling.clone()), &[call]);
        RopeConfig::new(128, scaling.with_original_max_position_embeddings(4096)).unwrap();
    }
}

#[test]
fn parameters_from_json_have_to_bring_their_base() {
    let scaling = json!({"type": "linear", "factor": 2});
    let deserialized: RopeParameters = serde_json::from_value(scaling.clone()).unwrap();
    let parsed = scaling.to_string().parse().unwrap();
    for parameters in [
        deserialized.clone(),
        parsed,
        for_type("local", Some(deserialized)),
    ] {
        let outcome = RopeConfig::new(32, parameters.clone());
        assert_refused(outcome, &["rope_theta", "with_theta"]);
        let config = RopeConfig::new(32, parameters.with_theta(5e5)).unwrap();
        assert_eq!(
            (config.theta().unwrap(), config.rope_type().unwrap()),
            (5e5, "linear")
        );
    }
    let nested = r#"{"local": {"rope_theta": 7}, "global": null}"#.parse().unwrap();
    assert_eq!(RopeConfig::new(32, nested).unwrap().theta().unwrap(), 7.0);
}
