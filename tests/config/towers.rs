//! Finding the tower, and models that the table does not know.

use candle_rope::{ConfigReader, NoteKind, Pairing, RopeConfig, Tower};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, model, noted, read};

#[test]
fn a_config_without_a_type_follows_llama() {
    let untyped = read(&json!({"hidden_size": 128, "num_attention_heads": 4, "rope_theta": 500}));
    assert_same_rotation(&untyped, &read(&model("llama", json!({"rope_theta": 500}))));
    assert_eq!(untyped.model_type(), None);
    assert_eq!(noted(&untyped, NoteKind::Reminder), ["model_type"]);

    let wrapped = read(&json!({"text_config": {"model_type": "cohere"}}));
    assert_eq!(wrapped.model_type(), Some("cohere"));
}

#[test]
fn an_unknown_type_needs_a_stated_convention() {
    let tower = model("my_text", json!({}));
    for (file, path, name) in [
        (tower.clone(), "model_type", "my_text"),
        (
            json!({"model_type": "llava", "text_config": tower}),
            "text_config.model_type",
            "my_text",
        ),
        (
            json!({"model_type": "my_vlm", "text_config": tower}),
            "model_type",
            "my_vlm",
        ),
    ] {
        let file = file.to_string();
        let advice = [path, name, "ConfigReader::convention"];
        assert_refused(RopeConfig::from_json(&file), &advice);
        let config = ConfigReader::new()
            .convention("cohere")
            .read(&file)
            .unwrap();
        assert_same_rotation(&config, &read(&model("cohere", json!({}))));
    }
}

#[test]
fn a_convention_outranks_a_known_type_but_lends_no_sizes() {
    let like = |name: &str| ConfigReader::new().convention(name);
    let llama = model("llama", json!({})).to_string();
    assert_eq!(
        like("cohere").read(&llama).unwrap().pairing().unwrap(),
        Pairing::Interleaved
    );
    assert_refused(like("lama").read(&llama), &["convention", "lama"]);

    let own_names = r#"{"model_type": "mine", "dim": 512, "n_heads": 8}"#;
    assert_refused(like("llama").read(own_names), &["hidden_size", "head_dim"]);
    assert_eq!(
        like("llama")
            .head_dim(64)
            .read(own_names)
            .unwrap()
            .head_dim()
            .unwrap(),
        64
    );
}

#[test]
fn a_convention_may_be_a_composite_model() {
    let file = r#"{"model_type": "mine", "vision_config": {"embed_dim": 128, "num_heads": 4}}"#;
    let reader = ConfigReader::new()
        .convention("qwen2_vl")
        .tower(Tower::Vision);
    assert_eq!(reader.read(file).unwrap().head_dim().unwrap(), 32);
}

#[test]
fn a_missing_tower_is_an_error() {
    let tower = |tower, model_type| {
        ConfigReader::new()
            .tower(tower)
            .read(json!({"model_type": model_type}).to_string())
    };
    assert_refused(tower(Tower::Vision, "llama"), &["llama", "no vision tower"]);
    assert_refused(
        tower(Tower::Vision, "gemma3"),
        &["gemma3", "no vision tower"],
    );
    assert_refused(
        tower(Tower::Vision, "gemma4"),
        &["vision_config", "missing"],
    );
    assert_refused(tower(Tower::Text, "pixtral"), &["pixtral", "no text tower"]);
}

#[test]
fn a_model_without_text_gives_its_vision_tower() {
    for model_type in ["pixtral", "sam3"] {
        assert_eq!(
            read(&json!({"model_type": model_type})).tower(),
            Tower::Vision
        );
    }
    assert_eq!(
        read(&json!({"model_type": "qwen2_vl"})).tower(),
        Tower::Text
    );
}

#[test]
fn an_unknown_model_is_told_what_to_find_out_and_no_model_to_try() {
    let unknown = json!({"model_type": "my_vision_model"});
    for tower in [Tower::Text, Tower::Vision] {
        let error = ConfigReader::new()
            .tower(tower)
            .read_value(&unknown)
            .unwrap_err()
            .to_string();
        let message = error.lines().next().unwrap();
        for word in ["pairs", "base", "how many channels", "pairing"] {
            assert!(message.contains(word), "{message}");
        }
        for word in ["llama", "pixtral", "--"] {
            assert!(!message.to_lowercase().contains(word), "{message}");
        }
    }
}

#[test]
fn defaults_never_stand_in_for_a_tower_that_is_elsewhere() {
    let tower = model("qwen2", json!({"rope_theta": 1e6}));
    let cases = [
        (json!({"model_type": "llava", "lm": tower}), "lm."),
        (
            json!({"model_type": "llava", "backbone": tower}),
            "backbone.",
        ),
        (
            json!({"model_type": "llava", "talker_config": tower}),
            "talker_config.",
        ),
        (
            json!({"model_type": "llava", "text_config": {}, "llm_config": tower}),
            "llm_config.",
        ),
        (
            json!({"model_type": "qwen2_vl", "a": {"b": {"rope_theta": 5}}}),
            "a.b.rope_theta",
        ),
        (
            json!({"model_type": "qwen2_5_omni", "text_config": tower}),
            "text_config.",
        ),
        (
            json!({"model_type": "qwen2", "hidden_size": 64, "decoder": tower}),
            "decoder.",
        ),
        (
            json!({"model_type": "qwen2", "rope_scaling": {}, "text_config": tower}),
            "text_config.",
        ),
        (
            json!({"model_type": "internvl_chat"}),
            "llm_config is missing",
        ),
        (
            json!({"model_type": "llava_llama", "llm_cfg": "./llm"}),
            "llm_cfg must be an object",
        ),
    ];
    for (file, place) in cases {
        assert_refused(RopeConfig::from_value(&file), &[place]);
    }
    let renamed = json!({"model_type": "qwen2_vl", "visual": {"embed_dim": 64}});
    let vision = ConfigReader::new()
        .tower(Tower::Vision)
        .read_value(&renamed);
    assert_refused(vision, &["vision_config", "visual.embed_dim"]);
}

#[test]
fn another_part_of_the_model_is_no_stray_tower() {
    let part = json!({"hidden_size": 64, "rope_theta": 5});
    let file = json!({"model_type": "llava", "vision_config": part, "audio_config": part});
    assert_eq!(read(&file), read(&json!({"model_type": "llama"})));
    assert_eq!(read(&file).notes(), []);
}
