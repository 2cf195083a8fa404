//! Where the values of a `Numbering` come from, and what it refuses.

use std::io::Cursor;

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::positions::{Grid, NextId, Numbering, from_attention_mask};
use candle_rope::{ConfigReader, Origin, RopeConfig, RopeParameters, RotaryEmbedding, Tower};
use serde_json::{Value, json};

use crate::{axes, refused, row};

fn numbering(config: Value) -> Result<Numbering> {
    RopeConfig::from_value(&config)
        .expect("the rotation needs no key of the ids")
        .numbering()
}

fn tower(config: Value) -> Result<Numbering> {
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
    assert_eq!(notes("FluxTransformer2DModel")?, 1);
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
fn gguf(architecture: &str, sections: Option<[u32; 4]>) -> Result<Cursor<Vec<u8>>> {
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
fn a_gguf_file_is_numbered_by_following_its_errors() -> Result<()> {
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

    // The default clock of 4 is not that of the published models, so it must not stand in.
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
    let positions = prompt.with_videos([Grid::video(2, 1, 1)]).positions()?;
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
fn a_config_from_code_numbers_text() -> Result<()> {
    let numbering = RopeConfig::new(8, RopeParameters::default())?.numbering()?;
    let prompt = numbering.prompt(&row(&[5, 5]));
    assert_eq!(axes(prompt.positions()?.ids()), [[0, 1]]);
    let with_image = prompt.with_images([Grid::image(1, 2)]);
    refused(with_image.positions(), &["text model", "1 grids"]);
    Ok(())
}

#[test]
fn lengths_that_do_not_add_up() -> Result<()> {
    let numbering = numbering(json!({"model_type": "qwen2_vl", "image_token_id": 2}))?;
    let prompt = || {
        numbering
            .prompt(&row(&[1, 2, 2, 1]))
            .with_images([Grid::image(2, 4)])
    };
    let packed = |bounds: &[f32]| {
        let bounds = Tensor::new(bounds, &Device::Cpu)?;
        prompt().with_cu_seqlens(&bounds).positions()
    };
    refused(packed(&[]), &["cu_seqlens", "got [0]"]);
    refused(packed(&[1., 4.]), &["cu_seqlens", "got 1"]);
    refused(packed(&[0., 3.]), &["cu_seqlens", "4 tokens", "got 3"]);
    refused(packed(&[0., 5.]), &["cu_seqlens", "4 tokens", "got 5"]);
    refused(packed(&[0., 9., 4.]), &["cu_seqlens", "got 4 after 9"]);
    refused(packed(&[0., 0.5, 4.]), &["cu_seqlens", "got 0.5"]);
    refused(packed(&[0., f32::NAN, 4.]), &["cu_seqlens", "got NaN"]);
    refused(packed(&[0., 2., 4.]), &["[0, 1] has 1 tokens", "makes 2"]);

    let two_rows = numbering.prompt(&row(&[1; 4]).reshape((2, 2))?);
    let two_rows = two_rows.with_cu_seqlens(&Tensor::new(&[0u32, 4], &Device::Cpu)?);
    refused(two_rows.positions(), &["cu_seqlens", "got [2, 2]"]);

    let from = |ids: &[f64]| {
        let ids: Vec<_> = ids.iter().copied().map(NextId::new).collect();
        prompt().with_first_ids(ids).positions()
    };
    refused(from(&[1., 2.]), &["first_ids", "1 samples", "got 2"]);
    for id in [-1., 0.5, f64::NAN, 1e18] {
        refused(from(&[id]), &["first_ids", &format!("got {id}")]);
        refused(
            numbering.decode_ids(&[NextId::new(id)], 0..1),
            &["next_ids"],
        );
    }
    Ok(())
}

#[test]
fn videos_that_break_their_rule() -> Result<()> {
    let (word, video, audio, audio_start) = (1, 151656, 151646, 151647);
    let omni = numbering(json!({"model_type": "qwen2_5_omni"}))?;
    let prompt = |tokens: &[u32]| {
        omni.prompt(&row(tokens))
            .with_videos([Grid::video(1, 2, 2)])
    };
    let timed = |tokens: &[u32]| prompt(tokens).with_seconds_per_frame([1.]).positions();
    refused(
        prompt(&[video]).positions(),
        &["video_second_per_grid", "1 videos"],
    );
    refused(
        timed(&[word, video, audio]),
        &["[0, 1]", "audio_start_token_id"],
    );
    refused(
        timed(&[audio_start, video, audio, word, word]),
        &["two markers"],
    );
    refused(
        timed(&[word, audio_start, video, audio, word]),
        &["two markers"],
    );

    let ernie = numbering(json!({"model_type": "ernie4_5_vl_moe"}))?;
    let odd = ernie
        .prompt(&row(&[103367]))
        .with_videos([Grid::video(3, 2, 2)]);
    refused(odd.positions(), &["temporal_merge_size 2", "[3, 2, 2]"]);

    let fractional = ConfigReader::new().read_numbering(r#"{"model_type": "qwen3_omni_moe"}"#)?;
    let late = fractional.prompt(&row(&[word; 2]));
    let late = late.with_first_ids([NextId::new(16_777_215.)]);
    refused(late.positions(), &["2^24", "got 16777217"]);
    Ok(())
}

#[test]
fn input_that_a_tower_does_not_take() -> Result<()> {
    let of = |name| tower(json!({"model_type": name}));
    let (wide, tall) = (Grid::image(2, 4), Grid::image(4, 2));
    refused(
        of("dinov3_vit")?.patches([wide, tall]),
        &["one size", "[1, 4, 2]"],
    );
    refused(
        of("llama4")?.patches([wide]),
        &["[1, 32, 32]", "got [1, 2, 4]"],
    );
    refused(
        of("inkling2")?.patches([Grid::video(2, 1, 1)]),
        &["1 frame"],
    );
    refused(
        of("pixtral")?.grids(&row(&[15, 64])),
        &["16 x 16", "[15, 64]"],
    );
    refused(of("qwen2_vl")?.grids(&row(&[56, 56])), &["image_grid_thw"]);
    let xy = Tensor::new(&[[[0i64, -2]]], &Device::Cpu)?;
    refused(of("gemma4_vision")?.patches_at(&xy), &["got -2"]);
    refused(
        of("gemma4_vision")?.patches_at(&row(&[0, 0])),
        &["got [1, 2]"],
    );
    refused(of("pixtral")?.patches_at(&xy), &["pixtral", "takes grids"]);
    refused(
        of("pixtral")?.prompt(&row(&[1])).positions(),
        &["Numbering::patches"],
    );
    Ok(())
}

#[test]
fn hidden_states_move_as_their_ids_do() -> Result<()> {
    let grids = [Grid::image(10, 12)];
    let merged = tower(json!({"model_type": "qwen2_vl"}))?.patches(grids)?;
    let windowed = tower(json!({"model_type": "qwen2_5_vl"}))?.patches(grids)?;
    assert!(merged.windows().is_none());
    let windows = windowed.windows().unwrap();
    assert_eq!(windows.boundaries(), [0, 64, 96, 112, 120]);

    let states = merged.ids().squeeze(1)?.t()?;
    let arranged = windows.arrange(&states)?;
    assert_eq!(arranged.t()?.to_vec2::<i64>()?, axes(windowed.ids()));
    let of_blocks = |x: &Tensor| x.reshape(((), 8));
    let restored = windows.restore(&of_blocks(&arranged)?)?;
    assert_eq!(
        restored.to_vec2::<i64>()?,
        of_blocks(&states)?.to_vec2::<i64>()?
    );
    refused(
        windows.arrange(merged.ids()),
        &["120 patches", "[2, 1, 120]"],
    );
    Ok(())
}

#[test]
fn latents_say_where_their_parts_are_and_refuse_what_the_model_lacks() -> Result<()> {
    let of = |class| numbering(json!({"_class_name": class}));
    let image = Grid::image(2, 3);
    let parts = |class| {
        of(class)?
            .latents(&[image], 4)
            .map(|p| (p.text(), p.patches()))
    };
    assert_eq!(parts("FluxTransformer2DModel")?, (0..4, 4..10));
    assert_eq!(parts("ZImageTransformer2DModel")?, (32..64, 0..32));
    assert_eq!(parts("WanTransformer3DModel")?, (0..0, 0..6));

    let flux = of("FluxTransformer2DModel")?;
    refused(flux.latents(&[], 4), &["no grids"]);
    refused(flux.latents(&[image; 3], 4), &["one reference", "got 3"]);
    refused(flux.latents(&[Grid::video(2, 1, 1)], 4), &["1 frame"]);
    refused(flux.latents(&[image], usize::MAX), &["at most 67108864"]);
    refused(
        of("WanTransformer3DModel")?.latents(&[image; 2], 0),
        &["no reference"],
    );
    Ok(())
}

#[test]
fn every_tensor_may_be_fp8() -> Result<()> {
    let fp8 = |x: Tensor| x.to_dtype(DType::F32)?.to_dtype(DType::F8E4M3);
    let mask = fp8(row(&[0, 1, 1]))?;
    assert_eq!(from_attention_mask(&mask)?.to_vec2::<i64>()?, [[0, 0, 1]]);
    let positions = numbering(json!({"model_type": "qwen2_vl", "image_token_id": 2}))?
        .prompt(&fp8(row(&[1, 2, 2]))?)
        .with_attention_mask(&mask)
        .with_images(Grid::from_thw(&fp8(row(&[1, 2, 4]))?)?)
        .with_cu_seqlens(&fp8(row(&[0, 3]).squeeze(0)?)?)
        .positions()?;
    assert_eq!(axes(positions.ids()), [[0, 0, 0], [0, 0, 0], [0, 0, 1]]);

    let gemma = tower(json!({"model_type": "gemma4_vision"}))?;
    assert_eq!(gemma.grids(&fp8(row(&[16, 32]))?)?, [Grid::image(1, 2)]);
    let patches = gemma.patches_at(&fp8(row(&[3, 1]).unsqueeze(0)?)?)?;
    assert_eq!(axes(patches.ids()), [[1], [3]]);
    Ok(())
}

#[test]
fn ids_without_a_batch_dimension_are_told_so() -> Result<()> {
    let json = r#"{"model_type": "qwen2_vl"}"#;
    for (tower, axes) in [(Tower::Text, 3), (Tower::Vision, 2)] {
        let config = ConfigReader::new().tower(tower).read(json)?;
        let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
        let q = Tensor::zeros((1, 1, 5, config.head_dim()?), DType::F32, &Device::Cpu)?;
        let ids = Tensor::zeros((axes, 5), DType::I64, &Device::Cpu)?;
        refused(
            rope.at(&ids).and_then(|at| at.apply_one(&q)),
            &["batch dimension"],
        );
    }
    Ok(())
}
