//! `qwen2_vl` on tiny random-weight models, against transformers.

use anyhow::{Context, Result};
use candle_core::{Device, Tensor};
use serde_json::json;

use crate::support::{Model, REPLAY, case_roots, distance, fixture, read_tensors};

const TWO_IMAGES: &[&str] = &["--image", "image_0.png", "--image", "image_1.png"];

/// One 8-bit level after normalising, in the channel with the smallest deviation.
const ONE_LEVEL: f32 = 1. / 255. / 0.2613 + 1e-6;

#[test]
fn replay_meets_every_case() -> Result<()> {
    for case in case_roots().map(|root| root.join("qwen2_vl")) {
        Model::of_case("qwen2_vl", &case)?
            .check_replay(&[])
            .with_context(|| format!("{case:?}"))?;
    }
    Ok(())
}

#[test]
fn loads_the_sharded_and_tied_files_of_transformers_5() -> Result<()> {
    let model = Model::of_case("qwen2_vl", &fixture("qwen2_vl_resaved"))?;
    model.check_replay(&[])?;
    model.copy(&fixture("qwen2_vl/image_0.png"))?;
    model.copy(&fixture("qwen2_vl/image_1.png"))?;
    check_pixel_values(&model)
}

#[test]
fn rope_flag_reaches_the_decoder_and_leaves_the_vision_tower() -> Result<()> {
    let model = Model::tiny("qwen2_vl")?;
    model.set("config.json", &json!({ "rope_theta": 5000 }))?;
    assert!(model.replay_error(&[])? > 0.1);
    model.check_replay(&["--rope", r#"{"rope_theta": 100}"#])
}

#[test]
fn preprocessing_reproduces_pixel_values() -> Result<()> {
    for case in case_roots().map(|root| root.join("qwen2_vl")) {
        check_pixel_values(&Model::of_case("qwen2_vl", &case)?)?;
    }
    Ok(())
}

/// The first image keeps its size and makes 24 patches. The second is resized.
fn check_pixel_values(model: &Model) -> Result<()> {
    let found = &model.replay(TWO_IMAGES)?["pixel_values"];
    let expected = &read_tensors(model.path("input.safetensors"))?["pixel_values"];
    let unresized = distance(&found.narrow(0, 0, 24)?, &expected.narrow(0, 0, 24)?)?;
    assert!(unresized <= 1e-6, "{unresized}");
    let resized = distance(found, expected)?;
    assert!(resized <= ONE_LEVEL, "{resized}");
    Ok(())
}

#[test]
fn preprocessing_shrinks_grows_flattens_and_turns_images() -> Result<()> {
    let model = Model::tiny("qwen2_vl")?;
    let recorded = read_tensors(model.path("pixel_values.safetensors"))?;
    // JPEG leaves the rounding of its transforms to each decoder.
    let levels = [
        ("large.png", 1.),
        ("small.png", 1.),
        ("transparent.png", 0.),
        ("sideways.jpg", 3.),
    ];
    for (image, levels) in levels {
        let expected = &recorded[image];
        let image_token = 44u32;
        let ids = Tensor::full(image_token, (1, expected.dim(0)? / 4), &Device::Cpu)?;
        model.edit_tensors("input.safetensors", |input| {
            drop(input.insert("input_ids".into(), ids))
        })?;
        let error = distance(
            &model.replay(&["--image", image])?["pixel_values"],
            expected,
        )?;
        assert!(error <= levels * ONE_LEVEL + 1e-6, "{image}: {error}");
    }
    Ok(())
}

#[test]
fn answers_from_image_files_and_a_prompt() -> Result<()> {
    let model = Model::tiny("qwen2_vl")?;
    model.check_chat(TWO_IMAGES)?;

    // The published model keeps its template in a file of the processor.
    let template = std::fs::read_to_string(model.path("chat_template.jinja"))?;
    model.remove("chat_template.jinja")?;
    model.write(
        "chat_template.json",
        json!({ "chat_template": template }).to_string(),
    )?;
    model.check_chat(TWO_IMAGES)
}

/// The frames are numbered from 6 to 12, so the order of their names is not theirs.
fn with_video() -> Result<Model> {
    let model = Model::of_case("qwen2_vl", &fixture("qwen2_vl_video"))?;
    std::fs::create_dir(model.path("video"))?;
    model.write("video/.DS_Store", "")?;
    model.write("video/Thumbs.db", "")?;
    for name in (6..=12).map(|number| format!("frame_{number}.png")) {
        std::fs::rename(model.path(&name), model.path("video").join(name))?;
    }
    Ok(model)
}

#[test]
fn a_video_gives_the_pixels_the_logits_and_the_answer_of_transformers() -> Result<()> {
    let (model, flags) = (
        with_video()?,
        ["--image", "image_0.png", "--video", "video"],
    );
    model.check_replay(&[])?;
    model.check_replay(&flags[2..])?;
    let found = &model.replay(&flags)?["pixel_values_videos"];
    let expected = &read_tensors(model.path("input.safetensors"))?["pixel_values_videos"];
    assert!(distance(found, expected)? <= 1e-6);
    model.check_chat(&flags)
}

#[test]
fn refuses_bad_videos() -> Result<()> {
    let (model, flags) = (with_video()?, ["--video", "video"]);
    model.assert_refuses(&["--video", "image_0.png"], &["--video", "image_0.png"]);
    std::fs::create_dir(model.path("empty"))?;
    model.assert_refuses(&["--video", "empty"], &["--video", "empty folder"]);
    model.write("video/frame_5.png", "text")?;
    model.assert_refuses(&flags, &["frame_5.png"]);
    model.remove("video/frame_5.png")?;
    image::RgbImage::new(16, 9).save(model.path("video/frame_13.png"))?;
    model.assert_refuses(&flags, &["frame_13.png", "(16, 8), got (16, 9)"]);
    model.set(
        "video_preprocessor_config.json",
        &json!({ "do_sample_frames": true }),
    )?;
    model.assert_refuses(&flags, &["do_sample_frames"]);
    Ok(())
}

#[test]
fn a_jpeg_may_have_bytes_after_its_end_but_may_not_stop_early() -> Result<()> {
    let model = Model::tiny("qwen2_vl")?;
    let jpeg = std::fs::read(model.path("sideways.jpg"))?;
    model.write("long.jpg", [&jpeg[..], b"a motion photo's video"].concat())?;
    model.prompt_len("", &["--image", "long.jpg"])?;

    // A comment that holds the markers which a thumbnail would have.
    let comment = [0xFF, 0xFE, 0, 6, 0xFF, 0xDA, 0xFF, 0xD9];
    let cut = &jpeg[2..jpeg.len() - 60];
    model.write("cut.jpg", [&jpeg[..2], &comment, cut].concat())?;
    model.assert_refuses(&["--image", "cut.jpg"], &["cut.jpg", "truncated"]);
    Ok(())
}

#[test]
fn a_placeholder_in_the_prompt_is_text() -> Result<()> {
    let model = Model::tiny("qwen2_vl")?;
    for images in [TWO_IMAGES, &[]] {
        let plain = model.prompt_len("abcdefghijklm", images)?;
        assert_eq!(model.prompt_len("<|image_pad|>", images)?, plain);
    }
    Ok(())
}

#[test]
fn max_pixels_limits_the_tokens_of_an_image() -> Result<()> {
    let model = Model::tiny("qwen2_vl")?;
    let len =
        |max_pixels| model.prompt_len("", &["--image", "large.png", "--max-pixels", max_pixels]);
    // 32 x 24 pixels are 12 tokens, and 16 x 8 are 2.
    assert_eq!(len("1024")? - len("256")?, 10);
    Ok(())
}

#[test]
fn refuses_bad_images() -> Result<()> {
    let model = Model::tiny("qwen2_vl")?;
    model.assert_refuses(&["--image", "absent.png"], &["--image", "absent.png"]);
    model.assert_refuses(&["--image", "config.json"], &["--image", "config.json"]);
    model.write("cut.png", &std::fs::read(model.path("large.png"))?[..200])?;
    model.assert_refuses(&["--image", "cut.png"], &["cut.png"]);
    image::RgbImage::new(201, 1).save(model.path("thin.png"))?;
    model.assert_refuses(&["--image", "thin.png"], &["aspect ratio", "201 x 1"]);

    let absurd = json!({ "min_pixels": 1u64 << 40, "max_pixels": 1u64 << 41 });
    model.set("preprocessor_config.json", &absurd)?;
    model.assert_refuses(TWO_IMAGES, &["at most 67108864 pixels"]);
    model.set("preprocessor_config.json", &json!({ "merge_size": 3 }))?;
    model.assert_refuses(TWO_IMAGES, &["merge_size", "got 3"]);
    Ok(())
}

#[test]
fn refuses_inputs_that_disagree() -> Result<()> {
    let cases = [
        (
            [[1i64, 4, 6], [1, 8, 4]],
            ["18 image placeholder tokens", "make 14"],
        ),
        (
            [[1, 4, 6], [1, 8, 5]],
            ["spatial_merge_size 2", "[1, 8, 5]"],
        ),
    ];
    for (grids, mentions) in cases {
        let model = Model::tiny("qwen2_vl")?;
        let grids = Tensor::new(&grids, &Device::Cpu)?;
        model.edit_tensors("input.safetensors", |input| {
            input.insert("image_grid_thw".into(), grids);
        })?;
        model.assert_refuses(REPLAY, &mentions);
    }

    let model = Model::tiny("qwen2_vl")?;
    model.edit_tensors("input.safetensors", |input| {
        input.insert(
            "pixel_values".into(),
            input["pixel_values"].narrow(0, 0, 50).unwrap(),
        );
    })?;
    model.assert_refuses(REPLAY, &["pixel_values", "[72, 96]", "[50, 96]"]);

    model.write("chat_template.jinja", "no pictures")?;
    model.assert_refuses(TWO_IMAGES, &["chat template", "2 images", "0 times"]);
    Ok(())
}

#[test]
fn refuses_configs_that_it_cannot_run() -> Result<()> {
    let vision = |keys| json!({ "vision_config": keys });
    let cases = [
        (
            json!({ "model_type": "qwen2_5_vl" }),
            ["model_type", "qwen2_5_vl"],
        ),
        (
            json!({ "use_sliding_window": true, "sliding_window": 4, "max_window_layers": 0 }),
            ["sliding_window", "4 tokens"],
        ),
        (
            vision(json!({ "hidden_size": 48 })),
            ["vision_config.hidden_size", "got 48"],
        ),
        (
            vision(json!({ "num_heads": 7 })),
            ["vision_config.num_heads", "got 7"],
        ),
        (
            vision(json!({ "temporal_patch_size": 999 })),
            ["temporal_patch_size", "got 999"],
        ),
    ];
    for (keys, mentions) in cases {
        let model = Model::tiny("qwen2_vl")?;
        model.set("config.json", &keys)?;
        model.assert_refuses(REPLAY, &mentions);
    }
    Ok(())
}
