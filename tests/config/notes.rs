//! No stated value is dropped in silence.

use std::collections::BTreeSet;
use std::fs::File;

use candle_rope::NoteKind::{Departure, NoEffect, Reminder};
use candle_rope::{ConfigReader, Origin, Pairing, RopeConfig, RopeParameters, Tower};
use serde_json::{Value, json};

use crate::{common, fixture, model, noted, read, setting};

#[track_caller]
fn assert_no_effect(model_type: &str, keys: Value, expected: &[&str]) {
    assert_eq!(noted(&read(&model(model_type, keys)), NoEffect), expected);
}

#[test]
fn keys_without_an_effect_are_listed() {
    let yarn = json!({"type": "yarn", "factor": 4, "low_freq_factor": 8, "mscale": 0.7});
    let expected = ["rope_scaling.low_freq_factor", "rope_scaling.mscale"];
    assert_no_effect("llama", json!({"rope_scaling": yarn}), &expected);
    assert_no_effect(
        "llama",
        json!({"rope_scaling": {"type": "default", "factor": 2}}),
        &["rope_scaling.factor"],
    );
    assert_no_effect(
        "llama",
        json!({"rope_dropout": 5, "property": 1}),
        &["rope_dropout"],
    );
    assert_no_effect(
        "llama",
        json!({"rotary_pct": 0.5, "partial_rotary_factor": 1}),
        &["rotary_pct"],
    );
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

/// Every reminder that the crate gives, and why no rotation is wrong for a program that never
/// reads it. A new one needs such a reason, or else has to be an error.
const REMINDERS: [(&str, &str); 9] = [
    (
        "so the file is read as",
        "it names the row, which the keys settle",
    ),
    ("but the file is read as", "the same"),
    (
        "Llama's conventions are assumed",
        "the file names Llama's class, or no model at all",
    ),
    (
        "is read with the conventions of",
        "the caller asked for that",
    ),
    ("is read, as the", "the caller asked for that part"),
    (
        "every layer rotates as stated",
        "the caller stated the rotation",
    ),
    (
        "rotates v as well",
        "q and k are right, and the crate never sees v",
    ),
    (
        "rotates the output of attention back",
        "q and k are right, and it never sees the output",
    ),
    (
        "The converter drops",
        "llama.cpp has the same default, and the file holds nothing else",
    ),
];

/// Two more need a GGUF file that is built for them, and `tests/gguf` has those.
const GGUF_REMINDERS: [(&str, &str); 2] = [
    (
        "still applies, and the overriding",
        "the caller asked for it, and llama.cpp does the same",
    ),
    (
        "is zyxt",
        "the ids of a GGUF model are refused until their rule is stated",
    ),
];

#[test]
fn the_reminders_that_remain_are_these() {
    let fixtures = ["rotations.jsonl", "own_code.jsonl", "families.jsonl"].map(fixture);
    let files = fixtures.iter().flatten().map(|case| &case["config"]);
    let readers = [
        ConfigReader::new(),
        ConfigReader::new().tower(Tower::Vision),
    ];
    let mut configs: Vec<_> = files
        .flat_map(|file| readers.iter().flat_map(|reader| reader.read_value(file)))
        .collect();
    let ggufs = std::fs::read_dir(common::fixtures().join("gguf")).unwrap();
    configs.extend(
        ggufs.flat_map(|entry| RopeConfig::from_gguf(File::open(entry.unwrap().path()).unwrap())),
    );
    let unknown = model("mine", json!({"rope_theta": 5, "partial_rotary_factor": 1}));
    let wrapper = json!({"model_type": "mine", "lm": {"model_type": "qwen2"}});
    let borrowing = ConfigReader::new().convention("qwen2");
    configs.extend([
        read(&json!({"head_dim": 8})),
        borrowing.read_value(&unknown).unwrap(),
        borrowing.read_value(&wrapper).unwrap(),
        ConfigReader::new()
            .pairing(Pairing::HalfSplit)
            .read_value(&unknown)
            .unwrap(),
    ]);

    let notes = configs.iter().flat_map(RopeConfig::notes);
    let texts: BTreeSet<_> = notes
        .filter(|note| note.kind() == Reminder)
        .map(ToString::to_string)
        .collect();
    for text in &texts {
        let mut listed = REMINDERS.iter().chain(&GGUF_REMINDERS);
        assert!(listed.any(|(words, _)| text.contains(words)), "{text}");
    }
    for (words, _) in REMINDERS {
        assert!(texts.iter().any(|text| text.contains(words)), "{words}");
    }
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
        (json!({"attn": {"alibi": true}}), "attn.alibi"),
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
}
