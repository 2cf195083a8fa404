//! Models and formats that transformers lacks, against what their own code computes.
//!
//! Each line of `own_code.jsonl` was measured by turning unit vectors in the code that its `evidence`
//! names.

use anyhow::{Result, ensure};
use candle_rope::{ConfigReader, RopeConfig, Tower};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{check_all, common, ensure_close, ensure_equal};

#[derive(Deserialize)]
struct Case {
    name: String,
    config: Value,
    tower: Option<String>,
    #[serde(flatten)]
    answer: Answer,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Answer {
    Refused { error_mentions: String },
    Rotated(Rotation),
}

#[derive(Deserialize)]
struct Rotation {
    layer_type: Option<String>,
    layers: Option<Vec<usize>>,
    seq_len: usize,
    head_dim: usize,
    #[serde(default)]
    rotary_start: usize,
    pairing: String,
    inv_freq: Vec<f64>,
    axis_of_pair: Option<Vec<usize>>,
    attention_factor: f64,
    softmax_scale_factor: f64,
}

#[test]
fn each_model_rotates_as_in_its_own_code() {
    check_fixture("own_code.jsonl");
}

#[test]
fn files_that_transformers_misreads_rotate_as_they_were_trained() {
    check_fixture("defaults.jsonl");
}

fn read(case: &Case) -> candle_rope::Result<RopeConfig> {
    match case.tower.as_deref() {
        Some("vision") => ConfigReader::new()
            .tower(Tower::Vision)
            .read_value(&case.config),
        _ => RopeConfig::from_value(&case.config),
    }
}

fn check_fixture(name: &str) {
    let lines = std::fs::read_to_string(common::fixtures().join(name)).unwrap();
    let cases = lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap());
    let cases: Vec<Case> = cases.collect();
    let check = |case: &Case| match (&case.answer, read(case)) {
        (Answer::Rotated(expected), config) => check_rotation(config?, expected),
        (Answer::Refused { error_mentions }, outcome) => {
            let is_refused = outcome.is_err_and(|e| e.to_string().contains(error_mentions));
            ensure!(is_refused, "it is not refused as {error_mentions}");
            Ok(())
        }
    };
    check_all(&cases, |case| case.name.clone(), check);
}

fn check_rotation(mut config: RopeConfig, expected: &Rotation) -> Result<()> {
    if let Some(layer_type) = &expected.layer_type {
        config = config.for_layer_type(layer_type)?;
    }
    if let Some(layers) = &expected.layers {
        ensure_equal("the layers", &config.rotated_layers(), layers)?;
    }
    let (start, pairs) = (expected.rotary_start, expected.inv_freq.len());
    ensure_equal("head_dim", config.head_dim()?, expected.head_dim)?;
    ensure_equal(
        "the channels",
        config.rotary_channels()?,
        start..start + 2 * pairs,
    )?;
    ensure_equal(
        "the pairing",
        json!(config.pairing()?),
        json!(expected.pairing),
    )?;
    let ours = config.frequencies(expected.seq_len)?;
    for (pair, (&ours, &theirs)) in ours.inv_freq().iter().zip(&expected.inv_freq).enumerate() {
        ensure_close(&format!("inv_freq[{pair}]"), ours, theirs)?;
    }
    let axes = expected.axis_of_pair.clone().unwrap_or(vec![0; pairs]);
    ensure_equal("the axes", ours.axes(), &axes)?;
    ensure_close(
        "attention_factor",
        ours.attention_factor(),
        expected.attention_factor,
    )?;
    let softmax = config.softmax_scale_factor()?;
    ensure_close("the softmax factor", softmax, expected.softmax_scale_factor)
}
