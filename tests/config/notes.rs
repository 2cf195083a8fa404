//! No stated value is dropped in silence.

use candle_rope::NoteKind::{Departure, NoEffect, Reminder};
use candle_rope::{Origin, RopeParameters};
use serde_json::{Value, json};

use crate::{model, noted, read, setting};

#[track_caller]
fn assert_no_effect(model_type: &str, keys: Value, expected: &[&str]) {
    assert_eq!(noted(&read(&model(model_type, keys)), NoEffect), expected);
}

#[test]
fn keys_without_an_effect_are_listed() {
    let yarn = json!({"type": "yarn", "factor": 4, "factr": 8, "mscale": 0.7});
    let expected = ["rope_scaling.factr", "rope_scaling.mscale"];
    assert_no_effect("llama", json!({"rope_scaling": yarn}), &expected);
    assert_no_effect(
        "llama",
        json!({"rope_scaling": {"type": "default", "factor": 2}}),
        &["rope_scaling.factor"],
    );
    assert_no_effect(
        "llama",
        json!({"rope_thetta": 5, "property": 1}),
        &["rope_thetta"],
    );
    assert_no_effect("llama", json!({"rotary_pct": 0.5}), &["rotary_pct"]);
    assert_no_effect("gpt_neox", json!({"head_dim": 64}), &["head_dim"]);
    assert_no_effect("gemma4_text", json!({"rope_theta": 5}), &["rope_theta"]);
    let both = json!({"rope_theta": 5, "rope_parameters": {"rope_theta": 6}});
    assert_no_effect("llama", both, &["rope_theta"]);
    let outside = json!({"rope_theta": 5, "text_config": {"rope_theta": 6}});
    let expected = ["hidden_size", "num_attention_heads", "rope_theta"];
    assert_no_effect("llava", outside, &expected);
    let flag = json!({"rope_parameters": {"mrope_interleaved": false}});
    assert_no_effect(
        "qwen3_vl_text",
        flag,
        &["rope_parameters.mrope_interleaved"],
    );
}

#[test]
fn keys_that_repeat_what_is_used_are_not() {
    let scaling = json!({"type": "mrope", "rope_type": "default", "mrope_section": [4, 6, 6]});
    let text = json!({"head_dim": 32, "rope_theta": 5, "rope_scaling": scaling});
    let resaved = json!({"rope_theta": 5, "rope_scaling": scaling, "text_config": text});
    assert_no_effect("qwen2_vl", resaved, &[]);
    assert_no_effect(
        "gpt_neox",
        json!({"rope_theta": 5, "rotary_emb_base": 5.0, "head_dim": 32}),
        &[],
    );
    assert_no_effect(
        "gemma3_text",
        json!({"rope_theta": 5, "rope_local_base_freq": 6}),
        &[],
    );
}

#[test]
fn an_override_without_an_effect_is_listed() {
    let typos: RopeParameters = r#"{"factr": 2, "ful_attention": {"factor": 2}}"#.parse().unwrap();
    let config = read(&model("gemma3_text", json!({})))
        .with_parameters(typos)
        .unwrap();
    assert_eq!(noted(&config, NoEffect), ["factr", "ful_attention.factor"]);
}

#[test]
fn a_value_that_transformers_drops_is_used_and_noted() {
    let cases = [
        (
            "gptj",
            json!({"rope_theta": 777, "rotary_dim": 8}),
            "rope_theta",
        ),
        ("apertus", json!({"rope_theta": 777}), "rope_theta"),
        (
            "dbrx",
            json!({"attn_config": {"rope_theta": 777}}),
            "attn_config.rope_theta",
        ),
        ("llava", json!({"rope_theta": 777}), "text_config"),
    ];
    for (model_type, keys, key) in cases {
        let config = read(&model(model_type, keys));
        assert_eq!(setting(&config, "rope_theta"), (json!(777), Origin::File));
        assert_eq!(noted(&config, Departure), [key]);
    }
}

#[test]
fn a_port_is_reminded_of_what_the_rotation_leaves_to_it() {
    let unrotated = read(&json!({"model_type": "llama4"}));
    assert_eq!(
        unrotated.notes()[0].to_string(),
        "only 36 of the 48 layers are rotated"
    );
    let scales_q = read(&json!({"model_type": "ministral3"}));
    assert_eq!(noted(&scales_q, Reminder), ["model_type"]);
}

#[test]
fn settings_say_where_each_value_came_from() {
    let config = read(&model("gpt_neox", json!({"rotary_emb_base": 500})));
    let config = config.with_parameters(RopeParameters::linear(2.0)).unwrap();
    assert_eq!(setting(&config, "rope_theta"), (json!(500), Origin::File));
    assert_eq!(
        setting(&config, "partial_rotary_factor"),
        (json!(0.25), Origin::Default)
    );
    assert_eq!(setting(&config, "head_dim"), (json!(32), Origin::Derived));
    assert_eq!(setting(&config, "factor"), (json!(2), Origin::Override));
    let sources: Vec<_> = config
        .settings()
        .unwrap()
        .iter()
        .map(|s| s.source())
        .collect();
    assert!(sources.contains(&"rotary_emb_base"));
}

#[test]
fn size_layer_and_rope_keys_are_listed_at_any_depth() {
    let cases = [
        (json!({"kv_channels": 64}), "kv_channels"),
        (json!({"n_head": 8}), "n_head"),
        (json!({"n_layer": 3}), "n_layer"),
        (
            json!({"hybrid_layer_pattern": [0, 1]}),
            "hybrid_layer_pattern",
        ),
        (
            json!({"attn": {"deep": {"rope_theta": 5}}}),
            "attn.deep.rope_theta",
        ),
        (
            json!({"blocks": [{}, {"head_dim": 8}]}),
            "blocks[1].head_dim",
        ),
        (json!({"rope_interleaved": true}), "rope_interleaved"),
        (json!({"alibi": true}), "alibi"),
    ];
    for (keys, path) in cases {
        assert_no_effect("llama", keys, &[path]);
    }
}

#[test]
fn a_key_that_agrees_with_the_rotation_is_not() {
    let keys = json!({
        "rope_interleaved": false, "rope_traditional": false, "kv_channels": 32, "n_head": 4,
        "n_layer": 32, "rotary_pct": 1.0, "rotary_dim": 32, "use_mrope": false,
        "position_embedding_type": "rope", "attn": {"rope_theta": 1e4},
        "original_max_position_embeddings": 2048, "rope_scaling": {"factor": 1},
    });
    assert_eq!(read(&model("llama", keys)).notes(), []);
    assert_no_effect(
        "cohere",
        json!({"rope_interleaved": false}),
        &["rope_interleaved"],
    );
}
