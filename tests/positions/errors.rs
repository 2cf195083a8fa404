//! Bad input is refused, by name and with the value received.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::ConfigReader;
use candle_rope::positions::{Grid, Patches};
use serde_json::json;

use crate::{decoder, ids_of_mask, refused, row};

#[test]
fn masks() -> Result<()> {
    refused(
        ids_of_mask(&row(&[1, 2])),
        &["attention_mask", "got 2 at [0, 1]"],
    );
    refused(
        ids_of_mask(&row(&[1]).squeeze(0)?),
        &["[batch, tokens]", "got [1]"],
    );
    for value in [f32::NEG_INFINITY, f32::NAN, -1., 0.5] {
        let mask = Tensor::new(&[[value]], &Device::Cpu)?;
        refused(
            ids_of_mask(&mask),
            &["attention_mask", &format!("got {value}")],
        );
    }
    let huge = row(&[1]).broadcast_as((1 << 20, 1 << 20))?;
    refused(
        ids_of_mask(&huge),
        &["at most 67108864", "[1048576, 1048576]"],
    );
    for rows in [1 << 26, 1 << 40] {
        let empty_rows = Tensor::zeros((rows, 0), DType::U8, &Device::Cpu)?;
        refused(
            ids_of_mask(&empty_rows),
            &["at most 1048576 rows", &format!("[{rows}, 0]")],
        );
    }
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
    let many = row(&[1, 2, 2]).broadcast_as((1 << 24, 3))?;
    refused(Grid::from_thw(&many), &["at most 1048576 rows"]);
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
    let qwen2 = |tokens: &[u32], images: &[Grid]| {
        decoder("qwen2_vl", 2)
            .prompt(&row(tokens))
            .with_images(images)
            .positions()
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
}

#[test]
fn video_laid_out_for_another_model() {
    let positions = |model, tokens| {
        let prompt = decoder(model, 2).prompt(&row(tokens));
        prompt.with_videos([Grid::video(2, 2, 2)]).positions()
    };
    refused(
        positions("qwen3_vl", &[2, 2]),
        &["has 2 tokens", "makes 1", "qwen3_vl"],
    );
    refused(
        positions("qwen2_vl", &[2, 0, 2]),
        &["has 1 tokens", "makes 2", "qwen2_vl"],
    );
}

#[test]
fn video_timing() {
    let timed = |tokens_per_second: f64, seconds: &[f32]| {
        let config = json!({"model_type": "qwen2_5_vl", "video_token_id": 2,
            "vision_config": {"tokens_per_second": tokens_per_second}});
        (ConfigReader::new().read_numbering(config.to_string())?)
            .prompt(&row(&[2, 2]))
            .with_videos([Grid::video(2, 2, 2)])
            .with_seconds_per_frame(seconds)
            .positions()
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
    let prompt = decoder("qwen2_vl", 2).prompt(&row(&[0, 0]));
    let positions = prompt.positions()?;
    refused(
        positions.decode_ids(0..1 << 30),
        &["steps", "at most 67108864"],
    );
    refused(
        positions.decode_ids(usize::MAX - 1..usize::MAX),
        &["steps", "4294967295"],
    );
    let empty_samples = Tensor::new(0u32, &Device::Cpu)?.broadcast_as(1 << 26)?;
    let packed = prompt.clone().with_cu_seqlens(&empty_samples);
    refused(
        packed.positions(),
        &["cu_seqlens", "at most 1048576 samples"],
    );
    let masked = prompt.with_attention_mask(&row(&[1]));
    refused(masked.positions(), &["attention_mask", "[1, 2]", "[1, 1]"]);
    Ok(())
}
