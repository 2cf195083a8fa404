//! Each refusal names the key, the rule and the value.

use candle_rope::RopeConfig;
use serde_json::{Value, json};

use crate::{assert_refused, model};

#[track_caller]
fn refused(model_type: &str, keys: Value, words: &[&str]) {
    assert_refused(
        RopeConfig::from_json(model(model_type, keys).to_string()),
        words,
    );
}

#[test]
fn bad_parameters() {
    let llama3 = |low, high| json!({"type": "llama3", "factor": 8, "low_freq_factor": low, "high_freq_factor": high});
    let cases: [(Value, &[&str]); 14] = [
        (
            json!("linear"),
            &["rope_scaling must be an object", "\"linear\""],
        ),
        (
            json!({"type": "YaRN", "factor": 2}),
            &["rope_scaling.type", "yarn", "YaRN"],
        ),
        (json!({"type": "linear"}), &["linear", "needs factor"]),
        (
            json!({"type": "linear", "factor": true}),
            &["rope_scaling.factor", "above 0", "true"],
        ),
        (
            json!({"type": "linear", "factor": 1e-300}),
            &["rope_scaling.factor", "1e-300"],
        ),
        (
            json!({"rope_theta": 1e-300}),
            &["rope_scaling.rope_theta", "1e-300"],
        ),
        (
            json!({"type": "yarn", "factor": 2, "rope_theta": 1}),
            &["rope_theta", "above 1"],
        ),
        (
            json!({"type": "yarn", "factor": 2, "beta_fast": 1, "beta_slow": 32}),
            &["beta_fast", "32"],
        ),
        (
            json!({"type": "yarn", "factor": 2, "attention_factor": 1e40}),
            &["attention_factor", "1e6"],
        ),
        (
            json!({"type": "yarn", "factor": 2, "truncate": "no"}),
            &["truncate", "true or false"],
        ),
        (
            json!({"original_max_position_embeddings": 0.5}),
            &["original_max", "whole", "0.5"],
        ),
        (
            json!({"partial_rotary_factor": 0.001}),
            &["partial_rotary_factor", "0.001"],
        ),
        (
            json!({"type": "longrope", "short_factor": [1, -1]}),
            &["short_factor[1]", "-1"],
        ),
        (
            llama3(4, 1),
            &["high_freq_factor", "at least", "low_freq_factor"],
        ),
    ];
    for (scaling, words) in cases {
        refused("llama", json!({"rope_scaling": scaling}), words);
    }
}

#[test]
fn bad_sizes() {
    refused(
        "llama",
        json!({"num_attention_heads": 0}),
        &["num_attention_heads", "got 0"],
    );
    refused(
        "llama",
        json!({"hidden_size": 132}),
        &["head_dim", "even", "33"],
    );
    refused("llama", json!({"head_dim": "32"}), &["head_dim", "\"32\""]);
    refused(
        "gptj",
        json!({"rotary_dim": 34}),
        &["rotary_dim", "32", "34"],
    );
    refused(
        "pixtral",
        json!({"head_dim": 30}),
        &["head_dim", "multiple of 4", "30"],
    );
    refused(
        "qwen2_vl",
        json!({}),
        &["default mrope_section", "16 rotated pairs"],
    );
}

#[test]
fn bad_layers() {
    let two = ["sliding_attention", "full_attention"];
    let short = json!({"num_hidden_layers": 3, "layer_types": two});
    refused("gemma3_text", short, &["layer_types", "3 layers", "got 2"]);
    refused(
        "gemma3_text",
        json!({"layer_types": ["ful"]}),
        &["full_attention", "got ful"],
    );
    refused(
        "gemma3_text",
        json!({"sliding_window_pattern": 0}),
        &["sliding_window_pattern"],
    );
    refused(
        "smollm3",
        json!({"no_rope_layers": [1]}),
        &["no_rope_layers", "36 layers"],
    );
    refused(
        "gemma4_text",
        json!({"per_layer_config": {"99": {}}}),
        &["per_layer_config", "99"],
    );
    let half = json!({"layer_types": two, "rope_parameters": {"full_attention": {}}});
    refused("llama", half, &["rope_parameters", "sliding_attention"]);
    let flat = json!({"rope_scaling": {"type": "linear", "factor": 2}});
    refused(
        "gemma4_text",
        flat,
        &["rope_scaling", "keyed by layer type"],
    );
}

#[test]
fn models_that_do_not_rotate_this_way() {
    refused("falcon", json!({"alibi": true}), &["alibi", "got true"]);
    refused("esm", json!({}), &["position_embedding_type", "rotary"]);
    refused("zamba2", json!({}), &["use_mem_rope"]);
    refused(
        "olmo_hybrid",
        json!({"rope_parameters": {"rope_theta": null}}),
        &["rope_theta", "null"],
    );
    refused("jamba", json!({}), &["jamba", "does not rotate"]);
    refused("xcodec2", json!({}), &["xcodec2", "index of the head"]);
    let linear = json!({"rope_scaling": {"type": "linear", "factor": 2}});
    refused("phi3", linear, &["rope_scaling.type", "longrope", "linear"]);
    refused(
        "llama",
        json!({"rope_parameters": {"rope_type": "axial"}}),
        &["rope_type", "axial"],
    );
}

#[test]
fn parameters_with_too_many_keys() {
    let keys: serde_json::Map<_, _> = (0..1001).map(|i| (i.to_string(), json!(null))).collect();
    let config = model("llama", json!({"rope_parameters": keys}));
    let outcome = RopeConfig::from_json(config.to_string());
    assert_refused(outcome, &["rope_parameters", "at most 1000", "got 1001"]);
}
