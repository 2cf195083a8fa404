//! Ids recorded from transformers' own functions.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use candle_rope::positions::{Grid, ModelFamily, MultimodalPrompt, Patches, Placeholders};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{axes, common};

#[test]
fn fixtures() -> Result<()> {
    check_folder(&common::fixtures())
}

#[test]
#[ignore = "needs ROPE_CONFORMANCE"]
fn further_cases() -> Result<()> {
    check_folder(&common::conformance().context("ROPE_CONFORMANCE is not set")?)
}

fn check_folder(root: &Path) -> Result<()> {
    let mut checked = 0;
    for entry in root.join("positions").read_dir()? {
        let path = entry?.path();
        let case = serde_json::from_slice(&std::fs::read(&path)?)?;
        check(&case).with_context(|| format!("{path:?}"))?;
        checked += 1;
    }
    ensure!(checked > 0, "no cases in {root:?}");
    Ok(())
}

fn check(case: &Value) -> Result<()> {
    let (config, input, expected) = (&case["config"], &case["input"], &case["expected"]);
    let found = match read::<String>(&case["kind"])?.as_str() {
        "rope_index" => rope_index(&read::<String>(&case["model_type"])?, config, input)?,
        "vision_patches" => vision_patches(config, input)?,
        "pixtral_patches" => {
            let patch_size = read(&config["patch_size"])?;
            let grids = read::<Vec<(usize, usize)>>(&input["image_sizes"])?
                .into_iter()
                .map(|(height, width)| Grid::from_pixels(height, width, patch_size))
                .collect::<candle_core::Result<Vec<_>>>()?;
            json!({ "position_ids": axes(&Patches::new(grids).ids()?) })
        }
        "patch_centres" => {
            let centres = Patches::new(grids(&input["grid_thw"])?).centres()?;
            let expected: Vec<Vec<f32>> = read(&expected["position_ids"])?;
            ensure!(
                centres.squeeze(1)?.to_vec2::<f32>()? == expected,
                "found {centres}"
            );
            return Ok(());
        }
        other => bail!("unknown kind {other}"),
    };
    ensure!(found == *expected, "expected {expected}\nfound    {found}");
    Ok(())
}

fn rope_index(model_type: &str, config: &Value, input: &Value) -> Result<Value> {
    let token = |name: &str| read::<u32>(&config[format!("{name}_token_id")]);
    let mut placeholders = Placeholders::new(token("image")?, token("video")?);
    let family = match model_type {
        "qwen2_vl" => ModelFamily::Qwen2Vl,
        "qwen2_5_vl" => ModelFamily::Qwen2_5Vl {
            tokens_per_second: read(&config["tokens_per_second"])?,
        },
        "qwen3_vl" => ModelFamily::Qwen3Vl,
        "glm4v" => {
            placeholders =
                placeholders.with_video_markers(token("video_start")?, token("video_end")?);
            ModelFamily::Glm4v
        }
        other => bail!("unknown model_type {other}"),
    };
    let types = placeholders.token_types(&matrix(&input["input_ids"])?)?;
    ensure!(
        json!(types.to_vec2::<u32>()?) == input["mm_token_type_ids"],
        "token types {types}"
    );

    let mut prompt = MultimodalPrompt::new(&types)
        .with_attention_mask(&matrix(&input["attention_mask"])?)
        .with_images(grids(&input["image_grid_thw"])?)
        .with_videos(grids(&input["video_grid_thw"])?);
    if let Some(seconds) = read::<Option<Vec<f32>>>(&input["second_per_grid_ts"])? {
        prompt = prompt.with_seconds_per_frame(seconds);
    }
    let positions = prompt.positions(family, read(&config["spatial_merge_size"])?)?;
    Ok(json!({
        "position_ids": positions.ids().to_vec3::<i64>()?,
        "rope_deltas": positions.deltas(),
        "decode_position_ids": positions.decode_ids(0..3)?.to_vec3::<i64>()?,
    }))
}

fn vision_patches(config: &Value, input: &Value) -> Result<Value> {
    let mut patches = Patches::new(grids(&input["grid_thw"])?)
        .with_merge_size(read(&config["spatial_merge_size"])?);
    if config["include_temporal"] == true {
        patches = patches.with_time_axis();
    }
    let mut found = json!({ "position_ids": axes(&patches.ids()?) });
    if let Some(window_size) = read(&config["window_size"])? {
        let windows = patches.windows(window_size, read(&config["patch_size"])?)?;
        found["window_index"] = json!(windows.block_order().to_vec1::<u32>()?);
        found["cu_window_seqlens"] = json!(windows.boundaries());
    }
    Ok(found)
}

fn read<T: DeserializeOwned>(value: &Value) -> Result<T> {
    Ok(T::deserialize(value)?)
}

fn matrix(value: &Value) -> Result<Tensor> {
    Ok(Tensor::new(read::<Vec<Vec<i64>>>(value)?, &Device::Cpu)?)
}

fn grids(value: &Value) -> Result<Vec<Grid>> {
    let sizes = read::<Vec<[i64; 3]>>(value)?;
    let tensor = Tensor::from_slice(sizes.as_flattened(), (sizes.len(), 3), &Device::Cpu)?;
    Ok(Grid::from_thw(&tensor)?)
}
