//! The recipes of docs/positions.md for diffusion transformers, against diffusers 0.43.0.

use anyhow::Result;
use candle_core::Device;
use candle_rope::positions::{Grid, Patches};
use candle_rope::{RopeConfig, RotaryEmbedding};
use serde::Deserialize;
use serde_json::json;

use crate::{axes, common};

#[derive(Deserialize)]
struct Case {
    class_name: String,
    text_tokens: usize,
    grid: [usize; 3],
    sequence_order: Vec<String>,
    /// `None` where text is not rotated, which an id of 0 gives.
    text_ids: Option<Vec<Vec<i64>>>,
    image_ids: Vec<Vec<i64>>,
}

#[test]
fn recipes_give_the_ids_of_diffusers() -> Result<()> {
    let lines = std::fs::read_to_string(common::fixtures().join("diffusion_ids.jsonl"))?;
    assert_eq!(lines.lines().count(), 5);
    for line in lines.lines() {
        let case: Case = serde_json::from_str(line)?;
        let [frames, rows, columns] = case.grid;
        let image = Patches::new([Grid::image(rows, columns)]).with_time_axis();
        let video = Patches::new([Grid::video(frames, rows, columns)]).with_time_axis();
        let ids = match case.class_name.as_str() {
            "WanTransformer3DModel" => video.ids()?,
            "HunyuanVideoTransformer3DModel" => video.with_suffix(case.text_tokens).ids()?,
            _ => image.with_frame_prefix(case.text_tokens).ids()?,
        };

        let text_ids = case.text_ids.unwrap_or(vec![vec![0; case.text_tokens]; 3]);
        let part = |name: &String| {
            if name == "text" {
                &text_ids
            } else {
                &case.image_ids
            }
        };
        let parts: Vec<_> = case.sequence_order.iter().map(part).collect();
        let along = |axis: usize| parts.iter().flat_map(|ids| ids[axis].clone()).collect();
        let expected: Vec<Vec<i64>> = (0..3).map(along).collect();
        assert_eq!(axes(&ids), expected, "{}", case.class_name);

        let config = RopeConfig::from_value(&json!({"_class_name": case.class_name}))?;
        RotaryEmbedding::new(&config, &Device::Cpu)?.at(&ids)?;
    }
    Ok(())
}
