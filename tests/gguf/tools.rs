//! `inspect` and `rotate` on GGUF files and on folders.

use std::collections::HashMap;
use std::fs;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, safetensors};
use candle_rope::RotaryEmbedding;
use serde_json::json;
use tempfile::TempDir;

use crate::cases::distance;
use crate::common;
use crate::writer::Gguf;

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
fn inspect_takes_a_gguf_file_under_any_name_or_a_folder() -> Result<()> {
    let folder = TempDir::new()?;
    let write = |name, bytes: &[u8]| fs::write(folder.path().join(name), bytes);
    write(
        "blob",
        &Gguf::new("smollm3", json!({"rope.freq_base": 16.0})).bytes(),
    )?;
    let shown = [
        "file: smollm3.rope.freq_base",
        "layers 3, 7, 11 are not rotated",
    ];
    assert_says(&folder, "inspect blob", true, &shown);
    write("page.gguf", b"<html>")?;
    assert_says(
        &folder,
        "inspect page.gguf",
        false,
        &["must start with \"GGUF\""],
    );
    write("mine.gguf", &Gguf::new("mine", json!({})).bytes())?;
    assert_says(&folder, "inspect mine.gguf", false, &["--pairing"]);
    assert_says(
        &folder,
        "inspect mine.gguf --pairing interleaved",
        true,
        &["interleaved"],
    );

    assert_says(&folder, "inspect .", false, &["has no config.json"]);
    write("config.json", br#"{"model_type": "qwen3"}"#)?;
    assert_says(&folder, "inspect .", true, &["text tower (qwen3)"]);
    assert_says(&folder, "inspect absent", false, &["hub id", "absent"]);
    Ok(())
}

#[test]
fn inspect_finds_the_other_parts_of_a_split_model() -> Result<()> {
    let folder = TempDir::new()?;
    let path = |number| {
        folder
            .path()
            .join(format!("a-b-0000{number}-of-00002.gguf"))
    };
    fs::write(path(1), Gguf::new("llama", json!({})).part(1, 2).bytes())?;
    let missing = ["-00002-of-00002.gguf", "keep all parts in one folder"];
    assert_says(&folder, "inspect a-b-00001-of-00002.gguf", false, &missing);
    let second = Gguf::default().with_factors("rope_freqs", &[2.; 4]);
    fs::write(path(2), second.part(2, 2).bytes())?;
    for number in [1, 2] {
        let command = format!("inspect a-b-0000{number}-of-00002.gguf");
        assert_says(&folder, &command, true, &["file: rope_freqs.weight"]);
    }
    Ok(())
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
    let rotated = RotaryEmbedding::new(&gguf.read()?, cpu)?
        .at(4..7)?
        .apply_one(&x)?;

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
