//! Bad input is refused, by name and with the value received.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::positions::{
    Grid, ModelFamily, MultimodalPrompt, Patches, Placeholders, from_attention_mask,
};

use crate::{refused, row};

#[test]
fn masks() -> Result<()> {
    refused(
        from_attention_mask(&row(&[1, 2])),
        &["attention_mask", "got 2 at [0, 1]"],
    );
    refused(
        from_attention_mask(&row(&[1]).squeeze(0)?),
        &["[batch, tokens]", "got [1]"],
    );
    for value in [f32::NEG_INFINITY, f32::NAN, -1., 0.5] {
        let mask = Tensor::new(&[[value]], &Device::Cpu)?;
        refused(
            from_attention_mask(&mask),
            &["attention_mask", &format!("got {value}")],
        );
    }
    let huge = row(&[1]).broadcast_as((1 << 20, 1 << 20))?;
    refused(
        from_attention_mask(&huge),
        &["at most 67108864", "[1048576, 1048576]"],
    );
    let empty_rows = Tensor::zeros((1 << 40, 0), DType::U8, &Device::Cpu)?;
    refused(from_attention_mask(&empty_rows), &["at most 67108864"]);
    Ok(())
}

#[test]
fn grids() -> Result<()> {
    let ids = |grid, merge_size| Patches::new([grid]).with_merge_size(merge_size).ids();
    refused(
        ids(Grid::image(4, 5), 2),
        &["multiples of spatial_merge_size 2", "[1, 4, 5]"],
    );
    refused(ids(Grid::image(4, 4), 0), &["spatial_merge_size", "got 0"]);
    refused(ids(Grid::video(0, 4, 4), 1), &["from 1 to", "[0, 4, 4]"]);
    refused(
        ids(Grid::image(usize::MAX, usize::MAX), 1),
        &["67108864 patches"],
    );
    refused(
        ids(Grid::image(100_000, 100_000), 1),
        &["67108864 patches", "100000"],
    );
    refused(
        Grid::from_pixels(32, 8, 16),
        &["patch_size", "32 x 8", "got 16"],
    );
    refused(Grid::from_pixels(32, 32, 0), &["patch_size", "got 0"]);
    refused(Grid::from_thw(&row(&[4, 4])), &["[grids, 3]", "got [1, 2]"]);
    let negative = Tensor::new(&[[1i64, -4, 4]], &Device::Cpu)?;
    refused(Grid::from_thw(&negative), &["grid_thw", "got -4"]);
    Ok(())
}

#[test]
fn patch_options() {
    let patches = || Patches::new([Grid::video(2, 4, 4)]).with_merge_size(2);
    refused(
        Patches::new([Grid::image(8192, 8192); 2]).ids(),
        &["got 134217728"],
    );
    refused(
        patches().with_frame_prefix(usize::MAX).ids(),
        &["at most 67108864"],
    );
    refused(
        patches().with_suffix(usize::MAX).centres(),
        &["at most 67108864"],
    );
    refused(patches().with_first_id(1).centres(), &["first_id", "got 1"]);
    refused(patches().padded_ids(31), &["at least 32", "got 31"]);
    refused(patches().padded_ids(usize::MAX), &["at most 67108864"]);
    refused(patches().windows(27, 14), &["window_size", "got 27"]);
    refused(patches().windows(112, 0), &["patch_size 0"]);
    refused(
        patches().windows(112, usize::MAX),
        &["window_size", "got 112"],
    );
    refused(patches().with_suffix(1).windows(112, 14), &["suffix of 1"]);
}

#[test]
fn placeholders_that_miss_their_grids() {
    let qwen2 = |types: &[u32], images: &[Grid]| {
        MultimodalPrompt::new(&row(types))
            .with_images(images)
            .positions(ModelFamily::Qwen2Vl, 2)
    };
    let (one, three) = (Grid::image(2, 2), Grid::image(2, 6));
    refused(
        qwen2(&[1, 1], &[three]),
        &["2 image placeholder tokens", "make 3"],
    );
    refused(
        qwen2(&[1, 1], &[]),
        &["2 image placeholder tokens", "make 0"],
    );
    refused(
        qwen2(&[0], &[one]),
        &["0 image placeholder tokens", "make 1"],
    );
    refused(qwen2(&[2], &[]), &["1 video placeholder tokens", "make 0"]);
    refused(
        qwen2(&[0, 1, 1, 1, 0, 1], &[one, three]),
        &["[0, 1] has 3 tokens", "makes 1"],
    );
    refused(qwen2(&[0, 3], &[]), &["token_types", "0 to 2", "got 3"]);
    refused(
        Placeholders::new(5, 5).token_types(&row(&[5])),
        &["must differ", "got 5"],
    );
}

#[test]
fn video_laid_out_for_another_family() {
    let prompt = |types| MultimodalPrompt::new(&row(types)).with_videos([Grid::video(2, 2, 2)]);
    let joined = prompt(&[2, 2]).positions(ModelFamily::Qwen3Vl, 2);
    refused(joined, &["has 2 tokens", "makes 1", "Qwen3Vl"]);
    let separated = prompt(&[2, 0, 2]).positions(ModelFamily::Qwen2Vl, 2);
    refused(separated, &["has 1 tokens", "makes 2", "Qwen2Vl"]);
}

#[test]
fn video_timing() {
    let timed = |tokens_per_second, seconds: &[f32]| {
        MultimodalPrompt::new(&row(&[2, 2]))
            .with_videos([Grid::video(2, 1, 1)])
            .with_seconds_per_frame(seconds)
            .positions(ModelFamily::Qwen2_5Vl { tokens_per_second }, 1)
    };
    refused(
        timed(2., &[1., 1.]),
        &["seconds_per_frame", "1 videos", "got 2"],
    );
    refused(timed(2., &[f32::NAN]), &["seconds_per_frame", "got NaN"]);
    refused(timed(2., &[-1.]), &["seconds_per_frame", "got -1"]);
    refused(timed(0., &[1.]), &["tokens_per_second", "got 0"]);
    refused(timed(1e30, &[1e30]), &["at most 4294967295", "1e30"]);
}

#[test]
fn prompt_shapes_and_steps() -> Result<()> {
    let prompt = MultimodalPrompt::new(&row(&[0, 0]));
    let positions = prompt.positions(ModelFamily::Qwen2Vl, 2)?;
    refused(
        positions.decode_ids(0..1 << 30),
        &["steps", "at most 67108864"],
    );
    refused(
        positions.decode_ids(usize::MAX - 1..usize::MAX),
        &["steps", "4294967295"],
    );
    let masked = prompt.with_attention_mask(&row(&[1]));
    refused(
        masked.positions(ModelFamily::Qwen2Vl, 2),
        &["attention_mask", "[1, 2]", "[1, 1]"],
    );
    Ok(())
}
