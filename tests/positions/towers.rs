//! The options of `Patches`, on the unusual vision towers.

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};
use candle_rope::positions::{Grid, Patches};

use crate::{axes, common};

fn image(rows: usize, columns: usize) -> Patches {
    Patches::new([Grid::image(rows, columns)])
}

fn video(frames: usize, rows: usize, columns: usize) -> Patches {
    Patches::new([Grid::video(frames, rows, columns)])
}

#[test]
fn unrotated_tokens_keep_id_zero_when_patches_start_at_one() -> Result<()> {
    let ids = video(2, 1, 2)
        .with_first_id(1)
        .with_frame_prefix(1)
        .with_suffix(2)
        .ids()?;
    assert_eq!(
        axes(&ids),
        [[0, 1, 1, 0, 1, 1, 0, 0], [0, 1, 2, 0, 1, 2, 0, 0]]
    );
    Ok(())
}

#[test]
fn time_starts_at_zero_whatever_the_first_id() -> Result<()> {
    let ids = video(2, 1, 1).with_first_id(1).with_time_axis().ids()?;
    assert_eq!(axes(&ids), [[0, 1], [1, 1], [1, 1]]);
    Ok(())
}

#[test]
fn a_padded_batch_is_filled_with_minus_one() -> Result<()> {
    let ids = Patches::new([Grid::image(1, 3), Grid::image(2, 1)]).padded_ids(4)?;
    let rows = [[0, 0, 0, -1], [0, 1, -1, -1]];
    let columns = [[0, 1, 2, -1], [0, 0, -1, -1]];
    assert_eq!(ids.to_vec3::<i64>()?, [rows, columns]);
    Ok(())
}

#[test]
#[ignore = "needs ROPE_CONFORMANCE"]
fn further_towers_by_hand() -> Result<()> {
    let root = common::conformance().context("ROPE_CONFORMANCE is not set")?;
    let gemma4 = Patches::new([Grid::image(2, 5), Grid::image(3, 2)]);
    let edgetam_keys = video(3, 2, 2).with_frame_prefix(2).with_suffix(4);
    let recipes = [
        ("qwen2_vl", image(4, 6).with_merge_size(2).ids()?),
        ("paddleocr_vl", image(2, 6).ids()?),
        ("muse_spark", image(2, 6).with_first_id(1).ids()?),
        (
            "inkling2",
            image(2, 6).with_merge_size(2).with_first_id(1).ids()?,
        ),
        ("llama4", image(4, 4).with_first_id(1).with_suffix(1).ids()?),
        (
            "minimax_m3_vl",
            video(2, 2, 4).with_merge_size(2).with_time_axis().ids()?,
        ),
        ("gemma4_padded", gemma4.padded_ids(10)?),
        ("dinov3_vit", image(2, 6).with_frame_prefix(3).centres()?),
        (
            "sam3_global",
            (image(5, 5).ids()?.to_dtype(DType::F32)? * (3. / 5.))?,
        ),
        ("sam2_video_cross", video(3, 2, 3).with_suffix(4).ids()?),
        ("edgetam_video_cross", edgetam_keys.ids()?),
    ];
    let numbers = |ids: &Tensor| ids.to_dtype(DType::F64)?.to_vec3::<f64>();
    for (name, ids) in recipes {
        let path = root.join("axial").join(name).join("input.safetensors");
        let input = candle_core::safetensors::load(path, &Device::Cpu)?;
        let expected = input
            .get("k_position_ids")
            .unwrap_or(&input["position_ids"]);
        assert_eq!(numbers(&ids)?, numbers(expected)?, "{name}");
    }
    Ok(())
}
