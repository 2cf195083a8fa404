//! Ids recorded from transformers' own functions.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{Device, Tensor};
use candle_rope::ConfigReader;
use candle_rope::positions::{Grid, NextId, Patches};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::from_file::tower;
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
            let pixtral =
                tower(json!({"model_type": "pixtral", "patch_size": config["patch_size"]}))?;
            let grids = pixtral.grids(&matrix(&input["image_sizes"])?)?;
            json!({ "position_ids": axes(pixtral.patches(grids)?.ids()) })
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
    let mut file = config.clone();
    (file["model_type"], file["vision_config"]) = (model_type.into(), config.clone());
    let mask = matrix(&input["attention_mask"])?;
    let mut prompt = (ConfigReader::new().read_numbering(file.to_string())?)
        .prompt(&matrix(&input["input_ids"])?)
        .with_attention_mask(&mask)
        .with_images(grids(&input["image_grid_thw"])?)
        .with_videos(grids(&input["video_grid_thw"])?);
    if let Some(seconds) = read::<Option<Vec<f32>>>(&input["second_per_grid_ts"])? {
        prompt = prompt.with_seconds_per_frame(seconds);
    }
    let positions = prompt.positions()?;
    let rows = positions.next_ids().iter().zip(mask.sum(1)?.to_vec1()?);
    let delta = |(next, length): (&NextId, i64)| next.get() as i64 - length;
    Ok(json!({
        "position_ids": positions.ids().to_vec3::<i64>()?,
        "rope_deltas": rows.map(delta).collect::<Vec<_>>(),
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
