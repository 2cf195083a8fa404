//! Each piece of advice in an error works when it is followed to the letter.

use candle_rope::{
    AxialLayout, ConfigReader, NoteKind, Pairing, RopeConfig, RopeParameters, Tower,
};
use serde_json::json;

use crate::{assert_refused, assert_same_rotation, model, noted, read};

fn half_at_5e5() -> RopeParameters {
    RopeParameters::default()
        .with_theta(5e5)
        .with_partial_rotary_factor(0.5)
}

fn paired() -> ConfigReader {
    ConfigReader::new().pairing(Pairing::Interleaved)
}

#[test]
fn a_stated_rotation_overcomes_every_refusal_of_an_unknown_model() {
    let untyped =
        |key: &str, value| json!({"hidden_size": 128, "num_attention_heads": 4, key: value});
    let files = [
        model("mine", json!({})),
        json!({"model_type": "mine", "d_model": 128, "n_heads": 4, "rope_base": 5e5}),
        json!({"model_type": "mine", "text_config": model("my_text", json!({}))}),
        json!({"model_type": "llava", "text_config": model("my_text", json!({}))}),
        json!({"_class_name": "MyDiT", "dim": 128, "num_heads": 4}),
        json!({"model_type": "qwen2", "dim": 128, "n_heads": 4}),
        json!({"dim": 128, "n_heads": 4, "ffn_dim": 512}),
        json!({"dim": 128, "n_heads": 4, "use_hf_rope": true}),
        json!({"n_embd": 128, "n_head": 4, "rotary_dim": 16}),
        untyped("architectures", json!(["MyModel"])),
        untyped("type_vocab_size", json!(2)),
        untyped("rope_base", json!(5e5)),
    ];
    let expected = read(&model("glm4", json!({"head_dim": 32, "rope_theta": 5e5})));
    for file in files {
        let advice = [
            "ConfigReader::pairing",
            "ConfigReader::parameters",
            "with_theta",
            "with_partial_rotary_factor",
        ];
        assert_refused(RopeConfig::from_value(&file), &advice);
        let config = paired().parameters(half_at_5e5()).read_value(&file);
        assert_same_rotation(
            &config.unwrap_or_else(|error| panic!("{file}: {error}")),
            &expected,
        );
    }
}

#[test]
fn the_rest_of_an_unknown_file_is_still_read() {
    let keys = json!({"num_hidden_layers": 3, "max_position_embeddings": 512, "head_dim": 32, "rope_theta": 5e5,
        "rope_scaling": {"type": "yarn", "factor": 4}, "partial_rotary_factor": 0.5, "rope_oddity": 7});
    let config = paired().read_value(&model("mine", keys.clone())).unwrap();
    assert_eq!(config, read(&model("glm4", keys)));
    assert_eq!(noted(&config, NoteKind::NoEffect), ["rope_oddity"]);
}

#[test]
fn what_is_still_missing_is_named_and_never_guessed() {
    let (file, none) = (model("mine", json!({})), RopeParameters::default);
    let stating = |parameters| paired().parameters(parameters).read_value(&file);
    assert_refused(stating(none()), &["its base", "how many channels"]);
    assert_refused(
        stating(none().with_theta(5e5)),
        &["still missing", "with_partial_rotary_factor"],
    );
    assert_refused(
        stating(none().with_partial_rotary_factor(1.)),
        &["still missing", "with_theta"],
    );
    let unpaired = ConfigReader::new().parameters(half_at_5e5());
    assert_refused(unpaired.read_value(&file), &["ConfigReader::pairing"]);
}

#[test]
fn a_stated_head_size_overcomes_sizes_that_are_not_read() {
    let stated = || paired().parameters(half_at_5e5());
    for (reader, file) in [
        (stated(), json!({"model_type": "mine", "width": 128})),
        (stated(), model("mine", json!({"head_size": 16}))),
        (
            ConfigReader::new(),
            json!({"model_type": "llama", "d_model": 64}),
        ),
        (ConfigReader::new(), json!({"hidden_size": 2048})),
    ] {
        assert_refused(reader.read_value(&file), &["ConfigReader::head_dim"]);
        assert_eq!(
            reader
                .head_dim(16)
                .read_value(&file)
                .unwrap()
                .head_dim()
                .unwrap(),
            16
        );
    }
}

#[test]
fn a_missing_parameter_can_be_given_to_the_reader() {
    let length = RopeParameters::default().with_original_max_position_embeddings(64);
    for (file, advice, parameters) in [
        (
            model("ouro", json!({})),
            "with_theta",
            RopeParameters::default().with_theta(1e6),
        ),
        (
            model("Yi", json!({"rope_scaling": {"type": "yarn", "factor": 2}})),
            "with_original_max",
            length,
        ),
        (
            model("llama", json!({"rope_scaling": {"factor": 2}})),
            "rope_type",
            r#"{"rope_type": "linear"}"#.parse().unwrap(),
        ),
    ] {
        assert_refused(
            RopeConfig::from_value(&file),
            &[advice, "ConfigReader::parameters"],
        );
        let config = ConfigReader::new()
            .parameters(parameters)
            .read_value(&file)
            .unwrap();
        assert_eq!(config.notes(), []);
    }
}

#[test]
fn an_unknown_vision_tower_can_be_stated() {
    let file = json!({"model_type": "mine", "vision_config": model("my_vit", json!({}))});
    let reader = ConfigReader::new()
        .tower(Tower::Vision)
        .pairing(Pairing::HalfSplit);
    assert_refused(
        reader.clone().parameters(half_at_5e5()).read_value(&file),
        &["axial"],
    );
    let axial = RopeParameters::axial(AxialLayout::RowsFirst).with_theta(1e4);
    let config = reader.parameters(axial).read_value(&file).unwrap();
    assert_same_rotation(&config, &read(&model("qwen3_vl_vision", json!({}))));
}

#[test]
fn the_known_tower_in_an_unknown_wrapper_is_named_and_can_be_asked_for() {
    let (qwen, sparse) = (
        model("qwen2", json!({"rope_theta": 1e6})),
        json!({"model_type": "llama"}),
    );
    let composite = json!({"model_type": "qwen2_vl"});
    for (parts, path, tower) in [
        (json!({"text_config": sparse}), "text_config", &sparse),
        (
            json!({"decoder_config": qwen, "audio_config": sparse}),
            "decoder_config",
            &qwen,
        ),
        (
            json!({"thinker": {"lm": qwen}, "hidden_size": 64}),
            "thinker.lm",
            &qwen,
        ),
        (json!({"vlm": composite}), "vlm", &composite),
    ] {
        let (mut file, name) = (parts, tower["model_type"].as_str().unwrap());
        file["model_type"] = json!("my_wrapper");
        let advice = [
            "my_wrapper",
            &format!("{path} is a {name}"),
            "ConfigReader::convention",
        ];
        assert_refused(RopeConfig::from_value(&file), &advice);
        assert_eq!(
            ConfigReader::new()
                .convention(name)
                .read_value(&file)
                .unwrap(),
            read(tower)
        );
    }
    let twins = json!({"model_type": "my_wrapper", "left": qwen, "right": qwen});
    assert_refused(
        RopeConfig::from_value(&twins),
        &["left is a qwen2", "right is a qwen2", "alone"],
    );
    assert_refused(
        ConfigReader::new().convention("qwen2").read_value(&twins),
        &["pass it alone"],
    );
}

#[test]
fn a_server_can_ask_whether_a_type_is_supported() {
    for (model_type, is_supported) in [
        ("llama", true),
        ("llava", true),
        ("FluxTransformer2DModel", true),
        ("jamba", false),
        ("mine", false),
        ("", false),
    ] {
        assert_eq!(RopeConfig::supports_model_type(model_type), is_supported);
        assert_eq!(
            RopeConfig::from_value(&json!({"model_type": model_type})).is_ok(),
            is_supported
        );
    }
}
