//! Unusual input that is valid.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::positions::{Grid, Patches};

use crate::{axes, decoder, ids_of_mask, refused, row};

#[test]
fn masks_may_have_any_dtype_any_strides_and_holes() -> Result<()> {
    let mask = Tensor::new(
        &[[0u8, 1, 0], [1, 0, 0], [1, 1, 0], [1, 1, 0]],
        &Device::Cpu,
    )?;
    for dtype in [DType::U8, DType::U32, DType::I64, DType::BF16, DType::F32] {
        let ids = ids_of_mask(&mask.to_dtype(dtype)?.t()?)?;
        assert_eq!(
            ids.to_vec2::<i64>()?,
            [[0, 0, 1, 2], [0, 0, 1, 2], [0, 0, 0, 0]]
        );
    }
    Ok(())
}

#[test]
fn a_row_of_only_padding_decodes_from_zero() -> Result<()> {
    // The masked placeholders of the first row need no grid.
    let tokens = Tensor::new(&[[1u8; 4], [1; 4]], &Device::Cpu)?;
    let positions = decoder("qwen2_vl", 1)
        .prompt(&tokens)
        .with_attention_mask(&Tensor::new(&[[0u8; 4], [1; 4]], &Device::Cpu)?)
        .with_images([Grid::image(2, 2)])
        .positions()?;
    assert_eq!(
        positions.ids().to_vec3::<i64>()?[2],
        [[0, 0, 0, 0], [0, 1, 0, 1]]
    );
    assert_eq!(
        positions.decode_ids(1..3)?.to_vec3::<i64>()?,
        [[[1, 2], [3, 4]]; 3]
    );
    Ok(())
}

#[test]
fn an_image_that_ends_a_row_does_not_join_the_one_that_starts_the_next() -> Result<()> {
    let tokens = Tensor::new(&[[0u8, 1, 1], [1, 1, 0]], &Device::Cpu)?;
    let positions = decoder("qwen3_vl", 1)
        .prompt(&tokens)
        .with_images([Grid::image(1, 2), Grid::image(2, 1)])
        .positions()?;
    assert_eq!(positions.ids().to_vec3::<i64>()?[1], [[0, 1, 1], [0, 1, 2]]);
    Ok(())
}

#[test]
fn a_qwen2_5_vl_video_needs_its_seconds_unless_it_has_one_frame() -> Result<()> {
    let numbering = decoder("qwen2_5_vl", 1);
    let video = |grid| numbering.prompt(&row(&[2, 2, 2, 0])).with_videos([grid]);
    let frames = video(Grid::video(3, 1, 1));
    refused(
        frames.positions(),
        &["second_per_grid_ts", "with_seconds_per_frame"],
    );
    let timed = frames.with_seconds_per_frame([0.5]).positions()?;
    assert_eq!(axes(timed.ids())[0], [0, 2, 4, 5]);
    assert_eq!(
        axes(video(Grid::video(1, 1, 3)).positions()?.ids())[0],
        [0, 0, 0, 3]
    );
    Ok(())
}

#[test]
fn empty_input_gives_empty_ids() -> Result<()> {
    for (batch, tokens) in [(0, 0), (2, 0), (0, 3)] {
        let empty = Tensor::zeros((batch, tokens), DType::U8, &Device::Cpu)?;
        assert_eq!(ids_of_mask(&empty)?.dims(), [batch, tokens]);
        let positions = decoder("glm4v", 2).prompt(&empty).positions()?;
        assert_eq!(positions.ids().dims(), [3, batch, tokens]);
        assert_eq!(positions.decode_ids(0..2)?.dims(), [3, batch, 2]);
        assert_eq!(positions.decode_ids(2..2)?.dims(), [3, batch, 0]);
    }
    let chunk = Tensor::zeros((0, 8), DType::F32, &Device::Cpu)?.narrow(1, 4, 4)?;
    assert_eq!(ids_of_mask(&chunk)?.dims(), [0, 4]);
    let none = Patches::new([]);
    assert_eq!(none.ids()?.dims(), [2, 1, 0]);
    assert_eq!(none.padded_ids(5)?.dims(), [2, 0, 5]);
    assert_eq!(none.windows(112, 14)?.boundaries(), [0]);
    Ok(())
}

#[test]
fn a_window_may_be_larger_than_any_image() -> Result<()> {
    let windows = Patches::new([Grid::video(2, 3, 2)]).windows(usize::MAX, 1)?;
    assert_eq!(windows.boundaries(), [0, 6, 12]);
    Ok(())
}

/// A builder that rescanned the prompt for each frame would take hours here.
#[test]
fn a_hundred_thousand_frames_are_quick() -> Result<()> {
    let frames = 100_000;
    let positions = decoder("qwen3_vl", 2)
        .prompt(&row(&[0, 2, 2].repeat(frames)))
        .with_videos([Grid::video(frames, 2, 4)])
        .positions()?;
    assert_eq!(axes(&positions.decode_ids(0..1)?)[0], [3 * frames as i64]);
    Ok(())
}
