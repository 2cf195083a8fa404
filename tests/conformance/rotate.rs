//! `rotate` on files as people save them, and on bad ones. `rotations` checks its numbers.

use std::fs;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::cases::Tensors;
use crate::common;

/// A tensor's name, dtype, shape and bytes. Candle could not write some of the dtypes.
type Stored = (&'static str, Dtype, Vec<usize>, Vec<u8>);

fn ones(name: &'static str, shape: &[usize]) -> Stored {
    let bytes = 1f32.to_le_bytes().repeat(shape.iter().product());
    (name, Dtype::F32, shape.into(), bytes)
}

fn integers(name: &'static str, shape: &[usize], values: &[i64]) -> Stored {
    let bytes = values.iter().flat_map(|value| value.to_le_bytes());
    (name, Dtype::I64, shape.into(), bytes.collect())
}

/// What `rotate` writes and what it prints, or its one line of error.
fn rotate(config: &Value, input: &[Stored], flags: &[&str]) -> Result<(Tensors, String)> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("config.json"), config.to_string())?;
    let views = input.iter().map(|(name, dtype, shape, bytes)| {
        (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("in"))?;
    let run = common::example("rotate")
        .args("--cpu --config config.json --input in --output out".split(' '))
        .args(flags)
        .current_dir(&folder)
        .output()?;
    let stderr = String::from_utf8(run.stderr)?;
    if !run.status.success() {
        assert_eq!((run.status.code(), stderr.lines().count()), (Some(1), 1));
    }
    ensure!(run.status.success(), stderr);
    let output = candle_core::safetensors::load(folder.path().join("out"), &Device::Cpu)?;
    Ok((output, stderr))
}

#[track_caller]
fn assert_refused(outcome: Result<(Tensors, String)>, words: &[&str]) {
    let error = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
}

fn model(model_type: &str) -> Value {
    json!({"model_type": model_type, "hidden_size": 128, "num_attention_heads": 4, "head_dim": 32})
}

/// q and k for these positions.
fn tokens_at(positions: &[i64]) -> Vec<Stored> {
    let tokens = positions.len();
    vec![
        integers("position_ids", &[1, tokens], positions),
        ones("q", &[1, 2, tokens, 32]),
        ones("k", &[1, 1, tokens, 32]),
    ]
}

fn values(output: &Tensors, name: &str) -> Result<Vec<f32>> {
    Ok(output[name].flatten_all()?.to_vec1()?)
}

#[test]
fn it_shows_notes_and_names_the_tensor_at_fault() -> Result<()> {
    let mut config = model("llama");
    config["rope_scaling"] = json!({"rope_type": "linear", "factor": 2, "beta_fast": 16});
    let mut input = tokens_at(&[0, 1, 2]);
    let (_, stderr) = rotate(&config, &input, &[])?;
    assert!(stderr.contains("note: rope_scaling.beta_fast"), "{stderr}");
    input.pop();
    assert_refused(rotate(&config, &input, &[]), &["no tensor named k"]);
    input.push(ones("k", &[1, 4, 3, 16]));
    assert_refused(rotate(&config, &input, &[]), &["k: ", "32"]);
    Ok(())
}

#[test]
fn it_takes_the_scale_and_a_rotated_layer_by_itself() -> Result<()> {
    let (config, input) = (model("llama4_text"), tokens_at(&[8190, 8191]));
    let (unnamed, _) = rotate(&config, &input, &[])?;
    let (rotated, _) = rotate(&config, &input, &["--layer=2"])?;
    assert_eq!(values(&unnamed, "q")?, values(&rotated, "q")?);
    assert_ne!(values(&rotated, "q")?, [1.; 128]);
    assert_eq!(values(&unnamed, "query_scale")?, [1., 1.]);

    let (unrotated, _) = rotate(&config, &input, &["--layer=3"])?;
    assert_eq!(values(&unrotated, "q")?, [1.; 128]);
    let grown = (1. + 0.1 * 2f64.ln()) as f32;
    assert_eq!(unrotated["query_scale"].to_vec2::<f32>()?, [[1., grown]]);

    let (plain, _) = rotate(&model("llama"), &input, &["--layer=0"])?;
    assert_eq!(plain["query_scale"].to_vec2::<f32>()?, [[1., 1.]]);
    assert_refused(rotate(&model("gemma3_text"), &input, &[]), &["--layer"]);
    Ok(())
}

#[test]
fn the_flag_that_an_error_names_settles_it() -> Result<()> {
    let mut misspelt = model("llama");
    misspelt["rope_thetta"] = json!(5);
    let latent = json!({"model_type": "mistral4", "qk_rope_head_dim": 32});
    let alpha = json!(vec![-0.5; 16]).to_string();
    let input = tokens_at(&[0, 1]);
    let follow = |config: &Value, flags: [&str; 2]| {
        assert_refused(rotate(config, &input, &[]), &flags[..1]);
        rotate(config, &input, &flags).map(|(output, _)| output)
    };
    let (plain, _) = rotate(&model("llama"), &input, &[])?;
    let waved = follow(&misspelt, ["--ignore-key", "rope_thetta"])?;
    assert_eq!(values(&waved, "q")?, values(&plain, "q")?);
    let scaled = follow(&latent, ["--softmax-scale-factor", "2"])?;
    assert_eq!(values(&scaled, "query_scale")?, [2., 2.]);
    let learned = json!({"model_type": "mistral_large4_text", "qk_rope_head_dim": 32});
    follow(&learned, ["--learned-alpha", &alpha])?;
    Ok(())
}

#[test]
fn a_video_may_have_a_first_frame_and_a_frame_rate() -> Result<()> {
    let times = |class: &str, timing: &[Stored]| -> Result<Vec<f32>> {
        let input = [&[integers("video_grid_thw", &[1, 3], &[2, 1, 1])], timing].concat();
        let (output, _) = rotate(&json!({"_class_name": class}), &input, &[])?;
        let times = output["position_ids"].get(0)?.to_dtype(DType::F32)?;
        Ok(times.flatten_all()?.to_vec1()?)
    };
    let later = [integers("first_frame", &[1], &[21])];
    assert_eq!(times("WanTransformer3DModel", &later)?, [21., 22.]);
    let error = times("CosmosTransformer3DModel", &[])
        .unwrap_err()
        .to_string();
    assert!(error.contains("a tensor named fps"), "{error}");
    let rate = [integers("fps", &[1], &[12])];
    assert_eq!(times("CosmosTransformer3DModel", &rate)?, [0., 2.]);
    Ok(())
}

#[test]
fn it_states_the_length_of_tokens_that_continue_a_cache() -> Result<()> {
    let mut config = model("llama");
    config["max_position_embeddings"] = json!(8);
    config["rope_scaling"] = json!({"rope_type": "dynamic", "factor": 2});
    let (whole, _) = rotate(&config, &tokens_at(&[0, 20]), &[])?;
    let (last, _) = rotate(&config, &tokens_at(&[20]), &[])?;
    assert_eq!(values(&whole, "k")?[32..], values(&last, "k")?);
    Ok(())
}

#[test]
fn a_mask_may_be_bool_and_an_unused_tensor_anything() -> Result<()> {
    let ids_with = |mask: Stored| -> Result<Vec<i64>> {
        let unused = ("scales", Dtype::F8_E5M2, vec![1], vec![0]);
        let input = [integers("input_ids", &[1, 4], &[7; 4]), mask, unused];
        let (output, _) = rotate(&model("llama"), &input, &[])?;
        Ok(output["position_ids"].flatten_all()?.to_vec1()?)
    };
    let (name, _, shape, wide) = integers("attention_mask", &[1, 4], &[0, 0, 1, 1]);
    let expected = ids_with((name, Dtype::I64, shape.clone(), wide.clone()))?;
    assert_eq!(expected[2..], [0, 1]);
    assert_eq!(ids_with((name, Dtype::U64, shape.clone(), wide))?, expected);
    for dtype in [Dtype::BOOL, Dtype::I8] {
        let mask = (name, dtype, shape.clone(), vec![0, 0, 1, 1]);
        assert_eq!(ids_with(mask)?, expected);
    }
    let error = ids_with((name, Dtype::F8_E5M2, shape, vec![0; 4])).unwrap_err();
    assert!(error.to_string().contains("attention_mask"), "{error}");
    Ok(())
}

#[test]
fn the_frames_of_a_gemma_4_video_are_a_batch_of_images() -> Result<()> {
    let xy = [0, 0, 1, 0, 0, 1, -1, -1];
    let input = [integers("video_position_ids", &[1, 2, 2, 2], &xy)];
    let config = json!({"model_type": "gemma4", "vision_config": {}});
    let (output, _) = rotate(&config, &input, &["--tower=vision"])?;
    let (rows, columns) = ([[0, 0], [1, -1]], [[0, 1], [0, -1]]);
    assert_eq!(output["position_ids"].to_vec3::<i64>()?, [rows, columns]);
    Ok(())
}

/// Rows of cos and sin for these ids would take 16 GiB.
#[test]
fn a_q_that_is_too_small_is_refused_before_any_rows_are_made() {
    const TOKENS: usize = 1 << 22;
    let mut config = model("llama");
    config["head_dim"] = json!(1024);
    for shape in [[1, 1, 1, 1024], [1, 0, TOKENS, 1024], [1, 1, TOKENS, 0]] {
        let ids = ("position_ids", Dtype::U8, vec![1, TOKENS], vec![0; TOKENS]);
        let input = [ids, ones("q", &shape), ones("k", &shape)];
        let words = ["q: it must be", "position_ids [1, 4194304]"];
        assert_refused(rotate(&config, &input, &[]), &words);
    }
}
