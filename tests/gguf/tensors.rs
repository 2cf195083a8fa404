//! GGUF files with Candle: beside its own reader, in `rotate`, and on the q and k of the cases in
//! `ROPE_CONFORMANCE`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result};
use candle_core::quantized::gguf_file::Content;
use candle_core::{DType, Device, Tensor, safetensors};
use candle_rope::{LayerEmbeddings, Positions, RopeConfig};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::writer::Gguf;
use crate::{assert_refused, common};

/// Runs a command line in `folder`, and checks its success and all that it prints.
#[track_caller]
fn assert_says(folder: &TempDir, command_line: &str, succeeds: bool, mentions: &[&str]) {
    let mut words = command_line.split(' ');
    let mut command = common::example(words.next().unwrap());
    let run = command.args(words).current_dir(folder).output().unwrap();
    let text = String::from_utf8([run.stdout, run.stderr].concat()).unwrap();
    assert_eq!(run.status.success(), succeeds, "{text}");
    for mention in mentions {
        assert!(text.contains(mention), "{mention:?} is not in:\n{text}");
    }
}

#[test]
fn rotate_picks_a_layer() -> Result<()> {
    let (folder, cpu) = (TempDir::new()?, &Device::Cpu);
    let gguf = Gguf::new("smollm3", json!({}));
    fs::write(folder.path().join("a.gguf"), gguf.bytes())?;
    let (x, ids) = (
        Tensor::ones((1, 2, 3, 8), DType::F32, cpu)?,
        Tensor::new(&[[4i64, 5, 6]], cpu)?,
    );
    let input = HashMap::from([("q", x.clone()), ("k", x.clone()), ("position_ids", ids)]);
    safetensors::save(&input, folder.path().join("in"))?;
    let rotated = LayerEmbeddings::new(&gguf.read()?, cpu)?.at(4..7)?[2].apply_one(&x)?;

    let rotate =
        |layer| format!("rotate --cpu --config a.gguf --input in --output out --layer {layer}");
    for (layer, expected) in [(2, rotated), (3, x)] {
        assert_says(&folder, &rotate(layer), true, &[]);
        let output = safetensors::load(folder.path().join("out"), cpu)?;
        assert_eq!(distance(&output["k"], &expected)?, 0.0);
    }
    assert_says(&folder, &rotate(12), false, &["below 12, got 12"]);
    Ok(())
}

#[test]
#[ignore = "needs ROPE_CONFORMANCE"]
fn the_library_and_rotate_meet_every_further_case() -> Result<()> {
    let root = common::conformance().expect("ROPE_CONFORMANCE is not set");
    for group in ["gguf", "gguf_wild", "recent"] {
        let folders = root.join(group).read_dir()?.map(|entry| Ok(entry?.path()));
        let mut folders = folders.collect::<Result<Vec<_>>>()?;
        folders.retain(|folder| group != "recent" || folder.join("model.gguf").exists());
        assert!(!folders.is_empty());
        for folder in folders {
            check_tensors(&folder).with_context(|| format!("{folder:?}"))?;
        }
    }
    Ok(())
}

fn check_tensors(folder: &Path) -> Result<()> {
    let case: Value = serde_json::from_slice(&fs::read(folder.join("case.json"))?)?;
    let (model, input) = (folder.join("model.gguf"), folder.join("input.safetensors"));
    let config = RopeConfig::from_gguf(File::open(&model)?);
    let scratch = tempfile::tempdir()?;
    let output = scratch.path().join("out");
    let mut rotate = common::example("rotate");
    rotate.arg("--config").arg(model).arg("--input").arg(&input);
    rotate.arg("--output").arg(&output);
    let layer = case["layer"].as_u64();
    rotate.args(layer.map(|layer| format!("--layer={layer}")));
    let stderr = String::from_utf8(rotate.output()?.stderr)?;
    if let Some(text) = case["error_mentions"].as_str() {
        assert_refused(config, &[text]);
        assert!(
            stderr.starts_with("error: ") && stderr.contains(text),
            "{stderr}"
        );
        return Ok(());
    }

    let load = |path: &Path| safetensors::load(path, &Device::Cpu);
    let answer = case["right_answer"]
        .as_str()
        .unwrap_or("expected.safetensors");
    let (input, expected) = (load(&input)?, load(&folder.join(answer))?);
    let by_rotate = load(&output).expect(&stderr);
    let (config, _) = config?.take_query_scale()?;
    // The ids of a case are in no order, so they do not show its length.
    let ids = &input["position_ids"];
    let seq_len = ids.to_dtype(DType::F64)?.max_all()?.to_scalar::<f64>()? as usize + 1;
    let rotations = LayerEmbeddings::new(&config, &Device::Cpu)?
        .at(Positions::from(ids).with_seq_len(seq_len))?;
    for name in ["q", "k"] {
        let by_library = rotations[layer.unwrap_or(0) as usize].apply_one(&input[name])?;
        for found in [&by_library, &by_rotate[name]] {
            let error = distance(found, &expected[name])?;
            assert!(
                error <= case["atol"].as_f64().unwrap(),
                "{folder:?}: {name} is off by {error}"
            );
        }
    }
    Ok(())
}

fn distance(a: &Tensor, b: &Tensor) -> Result<f64> {
    let differences = (a - b)?.abs()?.flatten_all()?.to_vec1::<f32>()?;
    Ok(differences
        .into_iter()
        .max_by(f32::total_cmp)
        .unwrap()
        .into())
}

#[test]
fn candle_loads_the_same_file_before_or_after() -> Result<()> {
    let mut file = File::open(common::fixtures().join("gguf/llama3_1.gguf"))?;
    let before = RopeConfig::from_gguf(&mut file)?;
    let content = Content::read(&mut file)?;
    let after = RopeConfig::from_gguf(&mut file)?;
    assert_eq!(before.frequencies(1)?, after.frequencies(1)?);
    content.tensor(&mut file, "rope_freqs.weight", &Device::Cpu)?;
    Ok(())
}
