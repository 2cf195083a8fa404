//! Where the values of a `Numbering` come from, and the files that give none.

use std::io::Cursor;

use candle_rope::positions::{Grid, Numbering};
use candle_rope::{ConfigReader, Origin, Result, RopeConfig, RopeParameters, Tower};
use serde_json::{Value, json};

use crate::{axes, refused, row};

pub fn numbering(config: Value) -> Result<Numbering> {
    RopeConfig::from_value(&config)
        .expect("the rotation needs no key of the ids")
        .numbering()
}

pub fn tower(config: Value) -> Result<Numbering> {
    let reader = ConfigReader::new().tower(Tower::Vision);
    reader.read_value(&config).unwrap().numbering()
}

fn setting(numbering: &Numbering, key: &str) -> (Value, Origin, String) {
    let found = numbering
        .settings()
        .iter()
        .find(|s| s.key() == key)
        .unwrap();
    (found.value().clone(), found.origin(), found.source().into())
}

#[test]
fn each_value_has_its_source() -> Result<()> {
    let config = json!({"model_type": "qwen2_5_vl", "image_token_id": null,
        "text_config": {"image_token_id": 5}, "vision_config": {"tokens_per_second": 2}});
    let reader = ConfigReader::new().numbering_key("spatial_merge_size", 3);
    let config = reader.read_value(&config)?;
    let numbering = config.numbering()?;
    let expected = [
        (
            "image_token_id",
            5,
            Origin::File,
            "text_config.image_token_id",
        ),
        ("video_token_id", 151656, Origin::Default, "video_token_id"),
        (
            "tokens_per_second",
            2,
            Origin::File,
            "vision_config.tokens_per_second",
        ),
        (
            "spatial_merge_size",
            3,
            Origin::Override,
            "spatial_merge_size",
        ),
    ];
    for (key, value, origin, source) in expected {
        assert_eq!(
            setting(&numbering, key),
            (value.into(), origin, source.into())
        );
    }
    Ok(())
}

#[test]
fn a_bad_key_stops_the_ids_and_not_the_rotation() {
    let cases: [(Value, &[&str]); _] = [
        (json!({"image_token_id": -1}), &["image_token_id", "got -1"]),
        (
            json!({"image_token_id": "7"}),
            &["image_token_id", "got \"7\""],
        ),
        (
            json!({"video_token_id": null}),
            &["video_token_id", "got null"],
        ),
        (
            json!({"image_token_id": 151656}),
            &["must differ", "151656"],
        ),
        (
            json!({"image_token_id": 1, "image_token_index": 2}),
            &["image_token_index", "got 1 and 2"],
        ),
        (
            json!({"vision_config": {"spatial_merge_size": 0}}),
            &["vision_config.spatial_merge_size", "got 0"],
        ),
        (
            json!({"vision_config": {"tokens_per_second": 1e99}}),
            &["vision_config.tokens_per_second", "f32"],
        ),
        (
            json!({"tokens_per_second": 2}),
            &["tokens_per_second is 2", "numbering_key"],
        ),
    ];
    for (mut config, mentions) in cases {
        config["model_type"] = "qwen2_5_vl".into();
        refused(numbering(config), mentions);
    }
    let layered = json!({"_class_name": "QwenImageTransformer2DModel", "use_layer3d_rope": "yes"});
    refused(numbering(layered), &["use_layer3d_rope", "\"yes\""]);
    let narrow = json!({"model_type": "qwen2_5_vl", "vision_config": {"window_size": 27}});
    refused(
        tower(narrow),
        &["vision_config.window_size", "28 pixels", "got 27"],
    );
}

#[test]
fn the_switch_of_a_rule_is_not_said_to_have_no_effect() -> Result<()> {
    let notes = |class| -> Result<_> {
        let config = json!({"_class_name": class, "use_layer3d_rope": true});
        Ok(RopeConfig::from_value(&config)?.notes().len())
    };
    assert_eq!(notes("QwenImageTransformer2DModel")?, 0);
    assert!(!matches!(notes("FluxTransformer2DModel"), Ok(0)));
    Ok(())
}

#[test]
fn a_model_whose_rule_we_lack_is_refused_by_name() {
    for name in ["minicpmv4_7", "neomme", "colqwen2", "mlcd"] {
        refused(
            numbering(json!({"model_type": name})),
            &[name, "not supported"],
        );
    }
    let glm_image = json!({"model_type": "glm_image", "text_config": {"head_dim": 64}});
    refused(numbering(glm_image), &["glm_image", "not supported"]);
    let drafter = json!({"model_type": "llama", "rope_scaling": {"mrope_section": [16, 24, 24]}});
    refused(numbering(drafter), &["llama", "3 axes", "numbering_key"]);
}

/// A header with no tensors, and with only the keys of a rotation.
fn gguf(architecture: &str, sections: Option<[u32; 4]>) -> candle_core::Result<Cursor<Vec<u8>>> {
    use candle_core::quantized::gguf_file::{Value, write};
    let mut keys = vec![(
        "general.architecture".to_owned(),
        Value::String(architecture.into()),
    )];
    let sizes = [
        ("block_count", 2),
        ("embedding_length", 128),
        ("attention.head_count", 1),
    ];
    let key = |name| format!("{architecture}.{name}");
    keys.extend(sizes.map(|(name, size)| (key(name), Value::U32(size))));
    let sections = sections.map(|sections| Value::Array(sections.map(Value::U32).into()));
    keys.extend(sections.map(|sections| (key("rope.dimension_sections"), sections)));
    let keys: Vec<_> = keys
        .iter()
        .map(|(key, value)| (key.as_str(), value))
        .collect();
    let mut file = Cursor::new(Vec::new());
    write(&mut file, &keys, &[])?;
    Ok(file)
}

#[test]
fn a_gguf_file_is_numbered_by_following_its_errors() -> candle_core::Result<()> {
    let plain = RopeConfig::from_gguf(gguf("llama", None)?)?.numbering()?;
    assert_eq!(
        axes(plain.prompt(&row(&[9, 9])).positions()?.ids()),
        [[0, 1]]
    );

    let file = gguf("qwen2vl", Some([16, 24, 24, 0]))?;
    let read = |reader: &ConfigReader| reader.read_gguf(file.clone()).unwrap().numbering();
    refused(
        read(&ConfigReader::new()),
        &["qwen2vl", "model_type", "image_token_id"],
    );
    let like = |model| ConfigReader::new().numbering_key("model_type", model);
    refused(read(&like("mine")), &["model_type", "\"mine\""]);
    refused(read(&like("pixtral")), &["model_type", "\"pixtral\""]);
    assert!(read(&like("qwen2_vl_text")).is_ok());

    // The default tokens_per_second of 4 is not that of the published models, so it must not stand in.
    let mut reader = like("qwen2_5_vl");
    let keys = [
        ("image_token_id", 8),
        ("video_token_id", 9),
        ("spatial_merge_size", 1),
        ("tokens_per_second", 2),
    ];
    for (key, value) in keys {
        refused(read(&reader), &[key, "numbering_key"]);
        reader = reader.numbering_key(key, value);
    }
    let prompt = read(&reader)?.prompt(&row(&[9, 9]));
    let positions = prompt
        .with_videos([Grid::video(2, 1, 1)])
        .with_seconds_per_frame([1.])
        .positions()?;
    assert_eq!(axes(positions.ids()), [[0, 2], [0, 0], [0, 0]]);

    let misspelt = reader.numbering_key("image_token", 8);
    refused(read(&misspelt), &["image_token_id", "got image_token"]);
    Ok(())
}

#[test]
fn only_a_rule_for_text_needs_a_valid_rotation() {
    let odd_head = |model| json!({"model_type": model, "head_dim": 7}).to_string();
    refused(RopeConfig::from_json(odd_head("qwen2_vl")), &["got 7"]);
    assert!(
        ConfigReader::new()
            .read_numbering(odd_head("qwen2_vl"))
            .is_ok()
    );
    refused(
        ConfigReader::new().read_numbering(odd_head("llama")),
        &["got 7"],
    );
}

#[test]
fn a_config_from_code_numbers_text() -> candle_core::Result<()> {
    let numbering = RopeConfig::new(8, RopeParameters::default())?.numbering()?;
    let prompt = numbering.prompt(&row(&[5, 5]));
    assert_eq!(axes(prompt.positions()?.ids()), [[0, 1]]);
    let with_image = prompt.with_images([Grid::image(1, 2)]);
    refused(with_image.positions(), &["text model", "1 grids"]);
    Ok(())
}
