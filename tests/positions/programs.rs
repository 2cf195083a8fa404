//! What `rotate` does about ids, besides the numbers that `cases` checks.

use anyhow::Result;
use candle_core::{Device, Tensor};
use serde_json::json;

use crate::cases::{Tensors, rotate};
use crate::{axes, row};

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
