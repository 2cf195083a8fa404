//! Diffusion transformers, against what attention sees in diffusers' own forward pass.

use anyhow::Result;
use candle_rope::positions::{Grid, Numbering};
use candle_rope::{ErrorKind, RopeConfig};
use serde_json::json;

use crate::from_file::numbering;
use crate::{axes, refused};

fn of(class: &str) -> Numbering {
    numbering(json!({"_class_name": class})).unwrap()
}

#[test]
fn latents_say_where_their_parts_are_and_refuse_what_the_model_lacks() -> Result<()> {
    let image = Grid::image(2, 3);
    let parts = |class| (of(class).latents(&[image], 4)).map(|p| (p.text(), p.patches()));
    assert_eq!(parts("FluxTransformer2DModel")?, (0..4, 4..10));
    assert_eq!(parts("ZImageTransformer2DModel")?, (32..64, 0..32));
    assert_eq!(parts("WanTransformer3DModel")?, (0..0, 0..6));

    let flux = of("FluxTransformer2DModel");
    refused(flux.latents(&[], 4), &["no grids"]);
    refused(flux.latents(&[image; 3], 4), &["one reference", "got 3"]);
    refused(flux.latents(&[Grid::video(2, 1, 1)], 4), &["1 frame"]);
    refused(flux.latents(&[image], usize::MAX), &["at most 67108864"]);
    refused(
        of("WanTransformer3DModel").latents(&[image; 2], 0),
        &["no reference"],
    );
    Ok(())
}

#[test]
fn a_chunk_has_the_ids_that_its_frames_have_in_the_whole_video() -> Result<()> {
    for class in [
        "WanTransformer3DModel",
        "HunyuanVideoTransformer3DModel",
        "EasyAnimateTransformer3DModel",
        "CosmosTransformer3DModel",
    ] {
        let numbering = of(class).with_fps(16.)?;
        let patches = |numbering: &Numbering, frames| -> Result<_> {
            let latents = numbering.latents(&[Grid::video(frames, 2, 3)], 4)?;
            let last_two_frames = latents.ids().narrow(2, latents.patches().end - 12, 12)?;
            Ok(last_two_frames
                .to_dtype(candle_core::DType::F64)?
                .to_vec3::<f64>()?)
        };
        assert_eq!(
            patches(&numbering.with_first_frame(5)?, 2)?,
            patches(&numbering, 7)?,
            "{class}"
        );
    }
    refused(
        of("FluxTransformer2DModel").with_first_frame(1),
        &["no video", "got"],
    );
    refused(
        of("WanTransformer3DModel").with_first_frame(usize::MAX),
        &["at most 1048576"],
    );
    refused(
        crate::decoder("llama", 1).with_first_frame(1),
        &["Numbering::prompt"],
    );
    Ok(())
}

#[test]
fn time_that_the_file_does_not_give_is_asked_for() -> Result<()> {
    let video = [Grid::video(3, 1, 1)];
    let framepack = of("HunyuanVideoFramepackTransformer3DModel");
    refused(framepack.latents(&video, 0), &["with_first_frame"]);
    let chunk = framepack.with_first_frame(20)?.latents(&video, 0)?;
    assert_eq!(axes(chunk.ids())[0], [20, 21, 22]);

    let cosmos = of("CosmosTransformer3DModel");
    refused(cosmos.latents(&video, 0), &["with_fps", "24 if"]);
    for (fps, times) in [(24., [0., 1., 2.]), (16., [0., 1.5, 3.])] {
        let latents = cosmos.with_fps(fps)?.latents(&video, 0)?;
        assert_eq!(latents.ids().to_vec3::<f32>()?[0][0], times);
    }
    assert_eq!(
        axes(cosmos.latents(&[Grid::image(1, 2)], 0)?.ids())[2],
        [0, 1]
    );
    for fps in [0., -1., f32::NAN] {
        refused(cosmos.with_fps(fps), &["fps", &format!("got {fps:?}")]);
    }
    Ok(())
}

#[test]
fn a_scaling_that_only_a_fork_applies_is_refused() {
    for class in [
        "FluxTransformer2DModel",
        "QwenImageTransformer2DModel",
        "BriaTransformer2DModel",
    ] {
        let with =
            |key: &str, value| RopeConfig::from_value(&json!({"_class_name": class, key: value}));
        for (key, value) in [
            ("method", json!("yarn")),
            ("ntk_factor", json!(3)),
            ("dype", json!(true)),
        ] {
            let error = with(key, value).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains(key), "{error}");
        }
        with("method", json!("base")).unwrap();
    }
}

#[test]
fn an_axis_of_width_0_keeps_its_ids_and_each_axis_needs_an_alpha() -> Result<()> {
    for blocks in [[0, 64, 64], [64, 64, 0]] {
        let config = json!({"_class_name": "BriaTransformer2DModel", "axes_dims_rope": blocks});
        assert_eq!(
            RopeConfig::from_value(&config)?
                .frequencies(1)?
                .axis_count(),
            3
        );
    }
    for scale in [
        json!([1, 4]),
        json!([1, 0, 4]),
        json!(4),
        json!([1e-300, 1, 1]),
    ] {
        let config = json!({"_class_name": "CosmosTransformer3DModel", "rope_scale": scale});
        refused(RopeConfig::from_value(&config), &["rope_scale"]);
    }
    Ok(())
}
