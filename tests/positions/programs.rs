//! What `rotate` and `inspect` do about ids, besides the numbers that `cases` checks.

use std::process::Stdio;

use anyhow::Result;
use candle_core::{Device, Tensor};
use serde_json::{Value, json};

use crate::cases::{Tensors, rotate};
use crate::{axes, common, row};

fn list(values: &[u32]) -> Tensor {
    Tensor::new(values, &Device::Cpu).unwrap()
}

fn tensors<const N: usize>(named: [(&str, Tensor); N]) -> Tensors {
    named.map(|(name, x)| (name.to_owned(), x)).into()
}

#[test]
fn rotate_numbers_packed_text_whose_layers_differ() -> Result<()> {
    let input = tensors([
        ("input_ids", row(&[9; 3])),
        ("cu_seqlens", list(&[0, 2, 3])),
        ("first_ids", list(&[5, 0])),
    ]);
    let output = rotate(&json!({"model_type": "gemma3_text"}), &input, &[])?;
    assert_eq!(axes(&output["position_ids"]), [[5, 6, 0]]);
    let decoded = output["decode_position_ids"].to_vec3::<i64>()?;
    assert_eq!(decoded, [[[7, 8, 9], [1, 2, 3]]]);
    Ok(())
}

#[test]
fn rotate_says_what_is_missing_and_takes_stated_keys() -> Result<()> {
    let error = |config, input: &Tensors| rotate(&config, input, &[]).unwrap_err().to_string();
    let grid = tensors([("image_grid_thw", row(&[1, 2, 4]))]);
    assert!(error(json!({"model_type": "qwen2_vl"}), &grid).contains("input_ids"));
    assert!(error(json!({"_class_name": "FluxTransformer2DModel"}), &grid).contains("text_tokens"));
    rotate(&json!({"_class_name": "WanTransformer3DModel"}), &grid, &[])?;

    let config = json!({"model_type": "qwen2_vl", "spatial_merge_size": 1});
    let mut input = grid;
    input.insert("input_ids".into(), row(&[151655; 2]));
    assert!(error(config.clone(), &input).contains("--numbering"));
    let flags = ["--numbering", r#"{"spatial_merge_size": 2}"#];
    let output = rotate(&config, &input, &flags)?;
    assert_eq!(axes(&output["position_ids"]), [[0, 0], [0, 0], [0, 1]]);
    Ok(())
}

fn inspect(config: &Value, flags: &[&str]) -> Result<String> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, config.to_string())?;
    let run = common::example("inspect")
        .arg(file.path())
        .args(flags)
        .output()?;
    assert!(run.status.success());
    Ok(String::from_utf8(run.stdout)?)
}

#[test]
fn inspect_shows_each_value_of_the_rule_or_why_there_is_none() -> Result<()> {
    let config = json!({"model_type": "qwen2_5_vl", "vision_config": {"tokens_per_second": 2}});
    let shown = inspect(&config, &[])?;
    let has_line = |words: [&str; 2]| shown.lines().any(|l| words.iter().all(|w| l.contains(w)));
    assert!(has_line(["2", "file: vision_config.tokens_per_second"]));
    assert!(has_line(["window_size", "model default"]));
    let report: Value = inspect(&config, &["--json"])?.parse()?;
    assert_eq!(report["towers"][1]["position_ids"]["input"], "patches");

    let shown = inspect(&json!({"model_type": "minicpmv4_7"}), &[])?;
    assert!(shown.contains("no position ids: the position ids of minicpmv4_7"));
    Ok(())
}

#[test]
fn both_end_quietly_when_nobody_reads() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let with_note = json!({"model_type": "llama", "rope_thetta": 1});
    std::fs::write(folder.path().join("config.json"), with_note.to_string())?;
    row(&[1]).save_safetensors("input_ids", folder.path().join("in"))?;
    let closed = || std::io::pipe().map(|(_, writer)| writer);

    let mut inspect = common::example("inspect");
    inspect.arg("config.json").current_dir(&folder);
    let run = inspect.stdout(closed()?).stderr(Stdio::piped()).output()?;
    assert_eq!((run.status.code(), run.stderr), (Some(0), Vec::new()));

    let mut rotate = common::example("rotate");
    rotate.args("--config config.json --input in --output out".split(' '));
    rotate
        .current_dir(&folder)
        .stdout(closed()?)
        .stderr(closed()?);
    assert!(rotate.status()?.success());
    Ok(())
}
