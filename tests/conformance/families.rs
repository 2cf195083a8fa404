//! The table of families against transformers, on configs that state next to nothing, and on
//! configs that have been edited at random.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::Device;
use candle_rope::{ConfigReader, Direction, LayerEmbeddings, Note, NoteKind, Pairing, RopeConfig};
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

/// Makes each choice that a file leaves open as transformers makes it.
fn read_as_transformers(file: &Value) -> candle_rope::Result<RopeConfig> {
    let (mut file, reader) = (file.clone(), ConfigReader::new());
    let model_type = file["model_type"].as_str().unwrap_or_default().to_owned();
    let mut reader = match model_type.as_str() {
        "csm" | "csm_depth_decoder_model" => reader.pairing(Pairing::HalfSplit),
        "mistral4" => reader.softmax_scale_factor(1.0),
        "mistral_large4" | "mistral_large4_text" => {
            let channels = file.get("text_config").unwrap_or(&file)["qk_rope_head_dim"]
                .as_u64()
                .unwrap_or(64);
            reader.learned_alpha(&vec![0.0; channels as usize / 2])
        }
        "step3p5" | "step3p7" => {
            let tower = match model_type.as_str() {
                "step3p7" => &mut file["text_config"],
                _ => &mut file,
            };
            if tower["rope_theta"].is_null() && tower["rope_parameters"].is_null() {
                tower["rope_theta"] = json!(1e4);
            }
            reader
        }
        _ => reader,
    };
    // transformers reads no key that the crate leaves unread, so each can be waved through.
    loop {
        let outcome = reader.read_value(&file);
        let message = outcome
            .as_ref()
            .err()
            .map(ToString::to_string)
            .unwrap_or_default();
        let advice = message.strip_suffix("\" to ConfigReader::ignore_key");
        match advice.and_then(|advice| advice.rsplit('"').next()) {
            Some(key) => reader = reader.ignore_key(key),
            _ => return outcome,
        }
    }
}

fn check_probes(keep: impl Fn(&Probe) -> bool, check: impl Fn(&Probe, &RopeConfig) -> Result<()>) {
    let mut probes = read_probes(&common::fixtures().join("families.jsonl"));
    probes.retain(keep);
    let check = |probe: &Probe| check(probe, &read_as_transformers(&probe.config)?);
    check_all(&probes, |probe| probe.config.to_string(), check);
}

#[test]
fn omitted_keys_take_the_defaults_of_the_family() {
    check_probes(|probe| !probe.rotations.is_empty(), check_rotations);
}

/// Why the crate refuses a config that transformers runs. Any other refusal fails the test.
const REFUSALS: &[&str] = &[
    // transformers drops these scalings in silence.
    "no rope_type says how it scales",
    "has no entry for the layer type",
    // It never looks at the object that is incomplete or bad.
    ", which is missing",
    "must be a finite number above 0",
    "must be a partial_rotary_factor of at most 1",
    "in this model's file",
    // It ignores the width that these lists would have to fit.
    "must be sections that add up",
    "must have an entry for each of the",
    // It takes two sections, with which no model runs.
    "must be three numbers of pairs",
];

/// `scripts/fixtures/rope_mutations.py --compare` runs this on more configs.
#[test]
fn mutated_configs_match_or_say_why() {
    let path = std::env::var_os("ROPE_MUTATIONS").map(PathBuf::from);
    let probes = read_probes(&path.unwrap_or(common::fixtures().join("mutations.jsonl")));
    let check = |probe: &Probe| match read_as_transformers(&probe.config) {
        Ok(config) if is_broken_upstream(probe, &config) => Ok(()),
        Ok(_) => (probe.rotations.keys())
            .try_for_each(|name| check_apart_from_departures(probe, name, &probe.config)),
        Err(error) => {
            let is_listed = REFUSALS.iter().any(|why| error.to_string().contains(why));
            ensure!(is_listed, error);
            Ok(())
        }
    };
    check_all(&probes, |probe| probe.config.to_string(), check);
}

/// Two edits after which transformers' rotation fits no trained model.
fn is_broken_upstream(probe: &Probe, config: &RopeConfig) -> bool {
    match config.model_type() {
        // Its rotary module reads `head_dim`, and its attention does not.
        Some("gpt_neox") => config.notes().iter().any(|note| note.key() == "head_dim"),
        // An entry for the full layers makes it lose the base of the sliding ones.
        Some("dots3_note_text") => probe.config["rope_scaling"]["full_attention"].is_object(),
        _ => false,
    }
}

/// A departure excuses only the difference that its key makes. Without some of the keys that
/// transformers is said to ignore, a layer type has to rotate as it does there.
fn check_apart_from_departures(probe: &Probe, layer_type: &str, file: &Value) -> Result<()> {
    let config = read_as_transformers(file)?;
    let outcome = check_layer_type(probe, layer_type, &config);
    let mut departures = config
        .notes()
        .iter()
        .filter(|note| note.kind() == NoteKind::Departure);
    let explains = |note: &Note| {
        let mut edits = [None, Some("default")]
            .into_iter()
            .map(|rope_type| without(file, note.key(), rope_type));
        edits.any(|edited| {
            edited != *file && check_apart_from_departures(probe, layer_type, &edited).is_ok()
        })
    };
    outcome.or_else(|error| match departures.any(explains) {
        true => Ok(()),
        false => Err(error),
    })
}

/// The file as it would be if the key at this path had no effect. A rope type is removed, or else
/// replaced by this one.
fn without(file: &Value, path: &str, rope_type: Option<&str>) -> Value {
    let mut file = file.clone();
    let (outer, key) = path.rsplit_once('.').unwrap_or(("", path));
    let object = outer
        .split_terminator('.')
        .fold(&mut file, |object, key| &mut object[key]);
    match object.get(key) {
        // transformers reads a null switch as false.
        Some(Value::Null) => object[key] = json!(false),
        Some(_) if matches!(key, "type" | "rope_type") && rope_type.is_some() => {
            object[key] = json!(rope_type)
        }
        // The tower is missing, and the size of a head makes the crate read the keys beside it.
        None => drop(
            object
                .as_object_mut()
                .and_then(|object| object.remove("head_dim")),
        ),
        _ => drop(object.as_object_mut().and_then(|object| object.remove(key))),
    }
    file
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
        let (config, _) = config
            .clone()
            .with_max_position_embeddings(8)?
            .take_query_scale()?;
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
    let mut layer_types = probe.rotations.keys();
    layer_types.try_for_each(|name| check_layer_type(probe, name, config))
}

fn check_layer_type(probe: &Probe, layer_type: &str, config: &RopeConfig) -> Result<()> {
    let part = match layer_type {
        "" => config.clone(),
        _ => config.for_layer_type(layer_type)?,
    };
    check_rotation(&part, &probe.rotations[layer_type]).context(layer_type.to_owned())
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
