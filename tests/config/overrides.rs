//! An override that changes more than it names, or nothing, says so.

use candle_rope::NoteKind::{NoEffect, Reminder};
use candle_rope::{ConfigReader, RopeConfig, RopeParameters};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, model, noted, read};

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
fn a_stated_value_carries_over_with_a_note() {
    let yarn = json!({"rope_scaling": {"type": "yarn", "factor": 32}});
    let half = RopeParameters::proportional(0.5);
    let from_file = over(read(&model("llama", yarn)), half.clone());
    assert_eq!(noted(&from_file, Reminder), ["rope_scaling.factor"]);

    let from_code = over(over(llama(), RopeParameters::yarn(32.0)), half.clone());
    assert_eq!(noted(&from_code, Reminder), ["factor"]);
    assert_eq!(from_code, from_file);

    for carried in [from_file, from_code] {
        let restated = over(carried, half.clone().with_factor(1.0));
        assert_eq!(restated, over(llama(), half.clone()));
        assert_eq!(restated.notes(), []);
    }
}

#[test]
fn the_softmax_correction_goes_with_yarn() {
    let yarn = json!({"type": "yarn", "factor": 40, "mscale": 1, "mscale_all_dim": 1});
    for file in [
        model("deepseek_v3", json!({"rope_scaling": yarn})),
        model("mistral4", json!({})),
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
fn a_misspelt_layer_type_changes_nothing_and_is_noted() {
    let linear = Some(RopeParameters::linear(2.0));
    let cases = [
        (for_type("ful_attention", linear.clone()), "ful_attention"),
        (for_type("ful_attention", None), "ful_attention"),
        (r#"{"rope_thta": null}"#.parse().unwrap(), "rope_thta"),
    ];
    for (parameters, key) in cases {
        let config = over(llama(), parameters);
        assert_eq!(config, llama());
        assert_eq!(noted(&config, NoEffect), [key]);
    }
    let gemma = over(
        read(&model("gemma3_text", json!({}))),
        for_type("ful", None),
    );
    assert_eq!(noted(&gemma, NoEffect), ["ful"]);

    let spelt = over(llama(), for_type("full_attention", linear));
    assert_eq!(spelt.rope_type().unwrap(), "linear");
}

#[test]
fn layer_types_may_be_named_before_they_are_given() {
    let config = over(
        llama(),
        for_type("global", Some(RopeParameters::linear(2.0))),
    );
    let config = config.with_layer_types(&["local", "global"]).unwrap();
    let types = ["local", "global"].map(|name| config.for_layer_type(name).unwrap());
    assert_eq!(
        types.each_ref().map(|part| part.rope_type().unwrap()),
        ["default", "linear"]
    );
    assert_eq!(config.notes(), []);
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
fn a_strict_reader_refuses_what_has_no_effect() {
    let strict = |keys| {
        ConfigReader::new()
            .strict()
            .read_value(&model("smollm3", keys))
    };
    assert_refused(
        strict(json!({"rope_thetta": 5})),
        &["strict", "rope_thetta"],
    );

    // A reminder and a key that agrees are no faults.
    let config = strict(json!({"rope_interleaved": false})).unwrap();
    assert_eq!(noted(&config, Reminder), ["layer_types"]);
    assert_refused(
        config.with_parameters(for_type("ful", None)),
        &["strict", "ful"],
    );
}
