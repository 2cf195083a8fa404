//! Diffusion transformers: the calls for their ids, and the files that are refused.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use candle_rope::positions::{Grid, Numbering};
use candle_rope::{
    ConfigReader, ErrorKind, Pairing, RopeConfig, RopeParameters, RotaryEmbedding, Rotation,
};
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
            Ok(last_two_frames.to_dtype(DType::F64)?.to_vec3::<f64>()?)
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
        refused(
            with("rope_interpolation_scale", json!(2)),
            &["rope_interpolation_scale"],
        );
    }
}

#[test]
fn an_axis_of_width_0_keeps_its_ids_and_each_axis_needs_an_alpha() -> Result<()> {
    let q = Tensor::ones((1, 1, 1, 8), DType::F32, &Device::Cpu)?;
    for (blocks, idle_id) in [([0, 4, 4], [9u32, 0, 0]), ([4, 4, 0], [0, 0, 9])] {
        let config = RopeConfig::new(8, RopeParameters::axial_blocks(&blocks))?;
        let ids = Tensor::new(&idle_id, &Device::Cpu)?.reshape((3, 1, 1))?;
        let rotated = RotaryEmbedding::new(&config, &Device::Cpu)?
            .at(&ids)?
            .apply_one(&q)?;
        assert_eq!(rotated.flatten_all()?.to_vec1::<f32>()?, [1.; 8]);
    }
    let per_axis = ConfigReader::new().pairing(Pairing::HalfSplitPerAxis);
    let bria = r#"{"_class_name": "BriaTransformer2DModel", "attention_head_dim": 24, "axes_dims_rope": [0, 12, 12]}"#;
    refused(per_axis.read(bria), &["axes_dims_rope", "equal width"]);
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

/// These are their makers' own classes, which diffusers lacks.
#[test]
fn a_model_under_another_class_name_rotates_as_its_original() -> Result<()> {
    for (class, original) in [
        (
            "HunyuanVideoTransformer3DModelPacked",
            "HunyuanVideoFramepackTransformer3DModel",
        ),
        (
            "LongCatVideoAvatarTransformer3DModel",
            "WanTransformer3DModel",
        ),
    ] {
        let own = json!({"_class_name": class, "hidden_size": 256, "num_heads": 2, "attention_head_dim": 128});
        let own = RopeConfig::from_value(&own)?;
        let original = RopeConfig::from_value(&json!({"_class_name": original}))?;
        assert_eq!(own.frequencies(1)?, original.frequencies(1)?);
        assert_eq!(own.pairing()?, original.pairing()?);
    }
    Ok(())
}

#[test]
fn the_pairs_of_hunyuan_image_3_alternate_between_row_and_column() -> Result<()> {
    let read = |rope_type, alpha| {
        RopeConfig::from_value(
            &json!({"model_type": "hunyuan_image_3_moe", "attention_head_dim": 8,
            "rope_theta": 16, "rope_type": rope_type,
            "rope_scaling": {"type": "custom", "alpha": alpha, "factor": 1, "beta_fast": 32}}),
        )
    };
    let config = read("2d", 1)?;
    assert_eq!(config.pairing()?, Pairing::HalfSplit);
    assert_eq!(config.frequencies(1)?.axes(), [0, 1, 0, 1]);
    assert_eq!(config.frequencies(1)?.inv_freq(), [1., 0.5, 0.25, 0.125]);
    refused(read("3d", 1), &["rope_type", "3d"]);
    refused(read("2d", 50), &["rope_scaling.alpha", "50"]);
    Ok(())
}

#[test]
fn cosmos_3_reads_the_keys_of_its_language_model_unless_they_conflict() -> Result<()> {
    let mut config = json!({"_class_name": "Cosmos3OmniTransformer", "model_type": "qwen3_vl_text",
        "head_dim": 8, "num_hidden_layers": 2, "position_embedding_type": "unified_3d_mrope",
        "rope_scaling": {"rope_type": "default", "mrope_interleaved": true, "mrope_section": [3, 0, 1]}});
    let read = RopeConfig::from_value(&config)?;
    assert_eq!(read.frequencies(1)?.axes(), [0, 0, 2, 0]);
    assert_eq!(read.notes(), []);
    config["rope_axes_dim"] = json!([2, 1, 1]);
    refused(
        RopeConfig::from_value(&config),
        &["rope_axes_dim", "mrope_section"],
    );
    Ok(())
}

#[test]
fn the_sliding_and_full_layers_of_ace_step_rotate_alike() -> Result<()> {
    let config = RopeConfig::from_value(&json!({"_class_name": "AceStepTransformer1DModel",
        "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}))?;
    let plain = RopeConfig::from_value(&json!({"_class_name": "AceStepTransformer1DModel"}))?;
    assert_eq!(config.frequencies(1)?, plain.frequencies(1)?);
    Ok(())
}

/// LTX's heads have angles of their own. The expected values rotate one head at a time.
#[test]
fn the_advice_for_heads_that_differ_gives_each_head_its_angles() -> Result<()> {
    let advice = |class| RopeConfig::from_value(&json!({"_class_name": class}));
    refused(
        advice("LTXVideoTransformer3DModel"),
        &["from_cos_sin", "one wide head"],
    );
    refused(
        advice("LTX2VideoTransformer3DModel"),
        &["each head a row of the batch"],
    );

    let (tokens, heads, pairs) = (3, 32, 64);
    let ramp = |len: usize| Tensor::arange(0f32, len as f32, &Device::Cpu);
    let angles = ramp(tokens * heads * pairs)?.reshape((tokens, heads, pairs))?;
    let q = ramp(2 * angles.elem_count())?
        .sin()?
        .reshape((tokens, heads, 2 * pairs))?;
    let rotate = |q: &Tensor, angles: &Tensor, pairing| {
        Rotation::from_cos_sin(&angles.cos()?, &angles.sin()?, q.dim(3)?, pairing)?.apply_one(q)
    };
    let wide_q = q.reshape((1, 1, tokens, ()))?;
    let wide =
        rotate(&wide_q, &angles.flatten_from(1)?, Pairing::Interleaved)?.reshape(q.shape())?;
    let rows = q.transpose(0, 1)?.unsqueeze(1)?;
    let rows = rotate(&rows, &angles.transpose(0, 1)?, Pairing::HalfSplit)?;
    let rows = rows.squeeze(1)?.transpose(0, 1)?;
    for (found, pairing) in [(wide, Pairing::Interleaved), (rows, Pairing::HalfSplit)] {
        for head in 0..heads {
            let of_head = |x: &Tensor| x.get_on_dim(1, head);
            let alone = of_head(&q)?.reshape((1, 1, tokens, ()))?;
            let expected = rotate(&alone, &of_head(&angles)?, pairing)?.reshape((tokens, ()))?;
            assert_eq!(
                of_head(&found)?.to_vec2::<f32>()?,
                expected.to_vec2::<f32>()?
            );
        }
    }
    Ok(())
}
