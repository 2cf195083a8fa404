//! The table of families against transformers, on configs that state next to nothing, and on
//! configs that have been edited at random.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_rope::{Direction, LayerEmbeddings, NoteKind, RopeConfig};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{check_all, common, ensure_close, ensure_equal};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Probe {
    config: Value,
    /// By layer type, or under "" for all layers.
    #[serde(default)]
    rotations: BTreeMap<String, Rotation>,
    sizes: Option<Sizes>,
    second_frequency_of_layer: Option<Vec<Option<f64>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Rotation {
    head_dim: usize,
    channels: [usize; 2],
    pairing: String,
    /// Of the second, the middle and the last pair.
    inv_freq: [f64; 3],
    #[serde(default)]
    clockwise: bool,
    attention_factor: Option<f64>,
    /// One digit for each pair.
    axes: Option<String>,
    /// A sequence length, and the frequency of the last pair there.
    slowest_at: Option<(usize, f64)>,
}

#[derive(Deserialize)]
struct Sizes {
    max_position_embeddings: Option<usize>,
    layer_count: usize,
}

fn read_probes(path: &Path) -> Vec<Probe> {
    let lines = std::fs::read_to_string(path).unwrap();
    lines
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn check_probes(keep: impl Fn(&Probe) -> bool, check: impl Fn(&Probe, &RopeConfig) -> Result<()>) {
    let mut probes = read_probes(&common::fixtures().join("families.jsonl"));
    probes.retain(keep);
    let check = |probe: &Probe| check(probe, &RopeConfig::from_json(probe.config.to_string())?);
    check_all(&probes, |probe| probe.config.to_string(), check);
}

#[test]
fn omitted_keys_take_the_defaults_of_the_family() {
    check_probes(|probe| !probe.rotations.is_empty(), check_rotations);
}

/// `scripts/fixtures/rope_mutations.py --compare` runs this on more configs.
#[test]
fn mutated_configs_match_or_say_why() {
    let path = std::env::var_os("ROPE_MUTATIONS").map(PathBuf::from);
    let probes = read_probes(&path.unwrap_or(common::fixtures().join("mutations.jsonl")));
    let matched = std::cell::Cell::new(0);
    let check = |probe: &Probe| {
        let Ok(config) = RopeConfig::from_value(&probe.config) else {
            return Ok(());
        };
        let mut kinds = config.notes().iter().map(|note| note.kind());
        match check_rotations(probe, &config) {
            Ok(()) => matched.set(matched.get() + 1),
            Err(why) => ensure!(kinds.any(|kind| kind != NoteKind::Reminder), "{why:#}"),
        }
        Ok(())
    };
    check_all(&probes, |probe| probe.config.to_string(), check);
    let (matched, all) = (matched.get(), probes.len());
    println!("{matched} of {all} match, and the rest have a note or an error");
    assert!(4 * matched >= 3 * all, "only {matched} of {all} match");
}

#[test]
fn omitted_lengths_and_layer_counts_take_the_defaults_of_the_family() {
    let check = |probe: &Probe, config: &RopeConfig| {
        let sizes = probe.sizes.as_ref().unwrap();
        let length = config.split()[0].max_position_embeddings()?;
        ensure_equal("the length", length, sizes.max_position_embeddings)?;
        ensure_equal(
            "the layer count",
            config.layer_count(),
            Some(sizes.layer_count),
        )
    };
    check_probes(|probe| probe.sizes.is_some(), check);
}

#[test]
fn each_layer_rotates_as_in_a_running_model() {
    let check = |probe: &Probe, config: &RopeConfig| {
        let expected = probe.second_frequency_of_layer.as_ref().unwrap();
        // A short context keeps the caches small.
        let config = config.clone().with_max_position_embeddings(8)?;
        let layers = LayerEmbeddings::new(&config, &Device::Cpu)?;
        ensure_equal("the layer count", layers.iter().len(), expected.len())?;
        for (index, (ours, theirs)) in layers.iter().zip(expected).enumerate() {
            let what = format!("layer {index}");
            match (ours.map(|rope| rope.frequencies().inv_freq()[1]), *theirs) {
                (Some(ours), Some(theirs)) => ensure_close(&what, ours, theirs)?,
                (ours, theirs) => ensure_equal(&what, ours, theirs)?,
            }
        }
        Ok(())
    };
    check_probes(|probe| probe.second_frequency_of_layer.is_some(), check);
}

fn check_rotations(probe: &Probe, config: &RopeConfig) -> Result<()> {
    for (layer_type, expected) in &probe.rotations {
        let part = match layer_type.as_str() {
            "" => config.clone(),
            _ => config.for_layer_type(layer_type)?,
        };
        check_rotation(&part, expected).context(layer_type.clone())?;
    }
    Ok(())
}

fn check_rotation(config: &RopeConfig, expected: &Rotation) -> Result<()> {
    let [start, end] = expected.channels;
    ensure_equal("head_dim", config.head_dim()?, expected.head_dim)?;
    ensure_equal("the channels", config.rotary_channels()?, start..end)?;
    ensure_equal(
        "the pairing",
        json!(config.pairing()?),
        json!(expected.pairing),
    )?;
    ensure_equal(
        "clockwise",
        config.direction()? == Direction::Clockwise,
        expected.clockwise,
    )?;

    let frequencies = config.frequencies(2)?;
    let (inv_freq, pairs) = (frequencies.inv_freq(), (end - start) / 2);
    for (pair, theirs) in [1, pairs / 2, pairs - 1].into_iter().zip(expected.inv_freq) {
        ensure_close(&format!("inv_freq[{pair}]"), inv_freq[pair], theirs)?;
    }
    if let Some((seq_len, theirs)) = expected.slowest_at {
        let ours = config.frequencies(seq_len)?.inv_freq()[pairs - 1];
        ensure_close(&format!("the last frequency at {seq_len}"), ours, theirs)?;
    }
    let axes = frequencies.axes().iter().map(usize::to_string).collect();
    let axes: Option<String> = Some(axes).filter(|_| frequencies.axis_count() > 1);
    ensure_equal("the axes", &axes, &expected.axes)?;
    let factor = expected.attention_factor.unwrap_or(1.0);
    ensure_close("attention_factor", frequencies.attention_factor(), factor)
}
