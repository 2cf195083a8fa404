//! Metadata that llama.cpp's converter wrote, against what libllama's own ROPE nodes did with it.
//!
//! The fixtures hold those nodes' frequencies. Where the file has enough to give the model's own
//! rotation and llama.cpp does not, they hold those of transformers.

use std::fs::{self, File};
use std::path::PathBuf;

use anyhow::Result;
use candle_rope::{NoteKind, Pairing, RopeConfig};
use serde::Deserialize;

use crate::{assert_close, assert_refused, common, noted, of_layer};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Case {
    name: String,
    file: PathBuf,
    error_mentions: Option<String>,
    layer: Option<usize>,
    layers_alike: Option<Vec<usize>>,
    rotated: bool,
    seq_len: usize,
    head_dim: usize,
    pairing: String,
    attention_factor: f64,
    softmax_scale: Option<f64>,
    axis_of_pair: Option<Vec<usize>>,
    inv_freq: Vec<f64>,
}

#[test]
fn every_fixture_has_its_recorded_rotation() -> Result<()> {
    let folder = common::fixtures().join("gguf");
    let lines = fs::read_to_string(folder.join("cases.jsonl"))?;
    assert_eq!(lines.lines().count(), 46);
    for line in lines.lines() {
        let case: Case = serde_json::from_str(line)?;
        let config = RopeConfig::from_gguf(File::open(folder.join(&case.file))?);
        match &case.error_mentions {
            Some(text) => assert_refused(config, &[text]),
            None => check(&case, &config?)?,
        }
    }
    Ok(())
}

fn check(case: &Case, config: &RopeConfig) -> Result<()> {
    let name = &case.name;
    let departing = ["gpt_oss", "llama_yarn_stated", "phi3", "qwen3vl"];
    let departs = departing.iter().any(|start| name.starts_with(start));
    let departures = noted(config, NoteKind::Departure);
    assert_eq!(!departures.is_empty(), departs, "{name}: {departures:?}");
    let unused = noted(config, NoteKind::NoEffect);
    assert_eq!(
        unused.len(),
        usize::from(name == "llama_scaling_none"),
        "{name}: {unused:?}"
    );

    let all = (0..config.layer_count().unwrap()).collect();
    for layer in case.layers_alike.clone().unwrap_or(all) {
        let part = of_layer(config, layer);
        assert_eq!(part.is_some(), case.rotated, "{name}, layer {layer}");
        let Some(part) = part else { continue };
        let frequencies = part.frequencies(case.seq_len.max(1))?;
        assert_close(frequencies.inv_freq(), &case.inv_freq, name);
        assert_close(
            &[frequencies.attention_factor()],
            &[case.attention_factor],
            name,
        );
        assert_eq!(part.head_dim()?, case.head_dim, "{name}");
        assert_eq!(
            part.pairing()? == Pairing::HalfSplit,
            case.pairing == "half",
            "{name}"
        );
        let one_axis = vec![0; case.inv_freq.len()];
        assert_eq!(
            frequencies.axes(),
            case.axis_of_pair.as_ref().unwrap_or(&one_axis),
            "{name}"
        );
        // DeepSeek's whole head has 192 channels.
        let softmax = case
            .softmax_scale
            .map_or(1.0, |scale| scale * 192f64.sqrt());
        assert_close(&[part.softmax_scale_factor()?], &[softmax], name);
    }
    Ok(())
}
