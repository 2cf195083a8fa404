//! Loads rotation cases from the fixtures and from a conformance folder into one form.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use candle_core::{DType, Device, Tensor, safetensors};
use serde::Deserialize;
use serde_json::Value;

use crate::common;

/// transformers is the reference of the first six.
const FOLDERS: [&str; 14] = [
    "rope_types",
    "departures",
    "models",
    "published",
    "mrope",
    "axial",
    "wild",
    "published_wild",
    "dialects",
    "published_dialects",
    "published_more",
    "defaults",
    "query_scale",
    "recent",
];

pub type Tensors = HashMap<String, Tensor>;

pub struct Case {
    pub name: String,
    pub config: Vec<u8>,
    pub facts: Facts,
    /// Whether transformers drops a value that the config states, if it is the reference.
    pub is_departure: Option<bool>,
    pub input: Tensors,
    pub expected: Tensors,
}

impl Case {
    /// Two checkpoints share this tower's config, so the caller has to say that its pairs are adjacent.
    pub fn needs_interleaving_stated(&self) -> bool {
        self.name == "axial_mistral_large4"
    }
}

#[derive(Deserialize)]
pub struct Facts {
    pub tower: String,
    pub layer_type: Option<String>,
    /// The index of the layer, in a case of the scale on q.
    pub layer: Option<usize>,
    pub error_mentions: Option<String>,
    /// Whether an error passes too.
    #[serde(default)]
    pub may_refuse: bool,
    pub head_dim: Option<usize>,
    #[serde(default)]
    pub atol: f64,
    pub inv_freq: Option<Vec<f64>>,
    pub axis_of_pair: Option<Vec<usize>>,
    pub attention_factor: Option<f64>,
    pub softmax_scale_factor: Option<f64>,
    /// The layers that rotate this way.
    pub layers: Option<Vec<usize>>,
    output_pairing: Option<String>,
}

/// Every case, or those whose names hold the text of `ROPE_CASES`.
pub fn all() -> Vec<Case> {
    let mut cases = fixtures().unwrap();
    if let Some(root) = common::conformance() {
        for folder in FOLDERS {
            for entry in fs::read_dir(root.join(folder)).unwrap() {
                let path = entry.unwrap().path();
                // The tests of GGUF files take those.
                if !path.join("model.gguf").exists() {
                    cases.push(from_folder(folder, &path).unwrap());
                }
            }
        }
    }
    let wanted = std::env::var("ROPE_CASES").unwrap_or_default();
    cases.retain(|case| case.name.contains(&wanted));
    cases
}

fn fixtures() -> Result<Vec<Case>> {
    let stored = safetensors::load(
        common::fixtures().join("rotations.safetensors"),
        &Device::Cpu,
    )?;
    let mut cases = Vec::new();
    for line in fs::read_to_string(common::fixtures().join("rotations.jsonl"))?.lines() {
        let case: Value = serde_json::from_str(line)?;
        let name = case["name"].as_str().unwrap();
        let (mut input, mut expected) = (Tensors::new(), Tensors::new());
        for (key, x) in &stored {
            match key.strip_prefix(name).and_then(|key| key.strip_prefix('/')) {
                None => None,
                Some(key @ ("q" | "k")) => input.insert(
                    key.into(),
                    x.to_dtype(DType::F32)?.affine(1.0 / 64.0, -2.0)?,
                ),
                Some(key) => match key.strip_prefix("expected_") {
                    Some(key) => expected.insert(key.into(), x.clone()),
                    None => input.insert(key.into(), x.clone()),
                },
            };
        }
        // transformers multiplies position by frequency in f32, and the inputs reach 2.
        let atol = 1e-5 + 1e-6 * case["last_position"].as_f64().unwrap_or(0.0);
        let inv_freq = input.remove("inv_freq").map(|x| x.to_vec1());
        let attention_factor = input.remove("attention_factor").map(|x| x.to_scalar());
        let is_text = case["tower"] == "text" && case.get("error_mentions").is_none();
        assert_eq!(
            inv_freq.is_some() && attention_factor.is_some(),
            is_text,
            "{name}"
        );
        cases.push(Case {
            name: name.into(),
            config: case["config"].to_string().into(),
            facts: Facts {
                atol,
                inv_freq: inv_freq.transpose()?,
                attention_factor: attention_factor.transpose()?,
                ..Facts::deserialize(&case)?
            },
            is_departure: Some(case.get("same_as").is_some()),
            input,
            expected,
        });
    }
    Ok(cases)
}

fn from_folder(group: &str, folder: &Path) -> Result<Case> {
    let name = folder.file_name().unwrap().to_string_lossy();
    let mut case = Case {
        name: format!("{group}/{name}"),
        config: fs::read(folder.join("config.json"))?,
        facts: serde_json::from_slice(&fs::read(folder.join("case.json"))?)?,
        is_departure: FOLDERS[..6]
            .contains(&group)
            .then_some(group == "departures"),
        input: Tensors::new(),
        expected: Tensors::new(),
    };
    // These two give a pair's channels different angles, and are refused by design.
    if let Some(model_type) = ["hunyuan_vl", "vjepa2"]
        .iter()
        .find(|n| name.starts_with(*n))
    {
        case.facts.error_mentions = Some(model_type.to_string());
    }
    if group.ends_with("wild") {
        case.facts.softmax_scale_factor.get_or_insert(1.0);
    }
    if case.facts.error_mentions.is_none() && folder.join("expected.safetensors").exists() {
        case.input = safetensors::load(folder.join("input.safetensors"), &Device::Cpu)?;
        case.expected = safetensors::load(folder.join("expected.safetensors"), &Device::Cpu)?;
    }
    if case.facts.output_pairing.is_some() {
        for x in case.expected.values_mut() {
            *x = interleave_halves(x)?;
        }
    }
    Ok(case)
}

/// Puts the output of a model that de-interleaves it back in the input's channel order.
fn interleave_halves(x: &Tensor) -> candle_core::Result<Tensor> {
    Tensor::stack(&x.chunk(2, 3)?, 4)?.flatten_from(3)
}
