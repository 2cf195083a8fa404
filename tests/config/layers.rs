//! Models whose layers differ. `conformance` holds each family's pattern to transformers.

use candle_rope::{RopeConfig, RopeParameters};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, model, read, setting};

const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

pub fn gemma3() -> RopeConfig {
    read(&model(
        "gemma3_text",
        json!({"num_hidden_layers": 12, "max_position_embeddings": 64}),
    ))
}

#[test]
fn one_rotation_of_several_is_an_error_that_lists_the_types() {
    assert_refused(gemma3().frequencies(1), &[FULL, SLIDING]);
    assert_refused(gemma3().for_layer_type("ful"), &[FULL, SLIDING, "got ful"]);
    assert_eq!(gemma3().layer_types(), [SLIDING, FULL]);
    assert_eq!(
        gemma3().for_layer_type(FULL).unwrap().rotated_layers(),
        [5, 11]
    );
}

#[test]
fn a_null_entry_leaves_its_layers_unrotated() {
    let parameters = json!({FULL: null, SLIDING: {"rope_theta": 500}});
    let types = [SLIDING, FULL, "linear_attention"];
    let config = read(&model(
        "llama",
        json!({"layer_types": types, "rope_parameters": parameters}),
    ));
    assert_eq!(config.rotated_layers(), [0]);
    assert_refused(config.for_layer_type(FULL), &[FULL, "not rotated"]);
    assert_eq!(setting(&config, "rope_theta").0, json!(500));
}

#[test]
fn flat_overrides_reach_the_layers_that_rope_scaling_would() {
    let types = |config: &RopeConfig| {
        [FULL, SLIDING].map(|name| setting(&config.for_layer_type(name).unwrap(), "rope_type").0)
    };
    let linear = RopeParameters::linear(2.0);
    assert_eq!(
        types(&gemma3().with_parameters(linear.clone()).unwrap()),
        ["linear", "default"]
    );

    let nested = RopeParameters::default().with_layer_type(SLIDING, Some(linear.clone()));
    let nested = gemma3().with_parameters(nested).unwrap();
    assert_eq!(types(&nested), ["default", "linear"]);
    let narrowed = gemma3()
        .for_layer_type(SLIDING)
        .unwrap()
        .with_parameters(linear)
        .unwrap();
    assert_same_rotation(&narrowed, &nested.for_layer_type(SLIDING).unwrap());
}

#[test]
fn layers_can_be_described_in_code() {
    let parameters = RopeParameters::default()
        .with_layer_type("local", Some(RopeParameters::default().with_theta(100.0)))
        .with_layer_type("global", None);
    let config = RopeConfig::new(8, parameters).unwrap();
    let config = config
        .with_layer_types(&["local", "global", "local"])
        .unwrap();
    assert_eq!(
        (config.layer_count(), config.rotated_layers()),
        (Some(3), vec![0, 2])
    );
}

#[test]
fn layers_of_one_type_may_differ() {
    let keys = json!({"layer_types": [FULL, FULL, FULL], "layer_rope_theta": [50, 60, 50]});
    let config = read(&model("granite_swa", keys))
        .for_layer_type(FULL)
        .unwrap();
    assert_refused(config.head_dim(), &["from layer 0", "from layer 1"]);
    let layers: Vec<_> = config
        .split()
        .iter()
        .map(RopeConfig::rotated_layers)
        .collect();
    assert_eq!(layers, [vec![0, 2], vec![1]]);
}

#[test]
fn older_lists_give_the_types_and_bases() {
    let v4 = json!({"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0]});
    assert_eq!(
        read(&v4)
            .for_layer_type("compress")
            .unwrap()
            .rotated_layers(),
        [1, 2]
    );

    let keys = json!({
        "num_hidden_layers": 2, "layer_types": [FULL, SLIDING, SLIDING],
        "rope_theta": [500, 60, 60], "partial_rotary_factors": [0.5, 1, 1],
    });
    let full = read(&model("step3p5", keys)).for_layer_type(FULL).unwrap();
    assert_eq!(setting(&full, "rope_theta").0, json!(500));
    assert_eq!(full.rotary_channels().unwrap(), 0..64);
}

#[test]
fn a_config_without_layer_types_serves_the_usual_ones() {
    let llama = read(&model("llama", json!({})));
    assert_same_rotation(&llama.for_layer_type(SLIDING).unwrap(), &llama);
    assert_refused(llama.for_layer_type("main"), &["no layer types", "main"]);
}
