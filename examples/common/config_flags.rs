//! How `inspect` and `rotate` read a config.json or a GGUF file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_rope::{ConfigReader, Pairing, RopeConfig, Tower};

use super::gguf_files::{self, is_gguf, read_rope};
use super::program::Hint;

pub const HINTS: [Hint; 14] = [
    ("ConfigReader::convention", "--convention"),
    ("ConfigReader::head_dim", "--head-dim"),
    ("ConfigReader::ignore_key", "--ignore-key"),
    ("ConfigReader::learned_alpha", "--learned-alpha"),
    ("ConfigReader::pairing", "--pairing"),
    ("ConfigReader::parameters", "--rope"),
    (
        "ConfigReader::softmax_scale_factor",
        "--softmax-scale-factor",
    ),
    ("ConfigReader::tower", "--tower"),
    ("RopeConfig::with_pairing", "--pairing"),
    (
        "RopeParameters::with_attention_factor",
        "attention_factor in --rope",
    ),
    ("RopeParameters::with_theta", "rope_theta in --rope"),
    (
        "RopeParameters::with_partial_rotary_factor",
        "partial_rotary_factor in --rope",
    ),
    (
        "RopeParameters::with_original_max_position_embeddings",
        "original_max_position_embeddings in --rope",
    ),
    gguf_files::HINT,
];

#[derive(clap::Args)]
pub struct ConfigFlags {
    /// The part of the model to read [default: text, or vision in a model without text]
    #[arg(long)]
    pub tower: Option<TowerName>,

    /// Follow the conventions of this known model_type or GGUF architecture, whatever the file names
    #[arg(long, value_name = "MODEL_TYPE")]
    convention: Option<String>,

    /// Which two channels turn together, whatever the model's convention
    #[arg(long)]
    pairing: Option<PairingName>,

    /// The size of a head, for a file that does not give it
    #[arg(long, value_name = "N")]
    head_dim: Option<usize>,

    /// Let this key of the file go unread, by its name or dotted path; repeat it for several
    #[arg(long = "ignore-key", value_name = "KEY")]
    pub ignored_keys: Vec<String>,

    /// The factor on the softmax scale, for a model on which engines disagree
    #[arg(long, value_name = "X")]
    softmax_scale_factor: Option<f64>,

    /// The weight alpha of a model that learns its frequencies, as a JSON list
    #[arg(long, value_name = "JSON")]
    learned_alpha: Option<String>,

    /// Keys to lay over the file's rope_parameters, such as '{"rope_type": "yarn", "factor": 4}'
    #[arg(long, value_name = "JSON")]
    rope: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum TowerName {
    Text,
    Vision,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PairingName {
    HalfSplit,
    Interleaved,
}

impl ConfigFlags {
    pub fn reader(&self) -> Result<ConfigReader> {
        let mut reader = match self.tower {
            None => ConfigReader::new(),
            Some(TowerName::Text) => ConfigReader::new().tower(Tower::Text),
            Some(TowerName::Vision) => ConfigReader::new().tower(Tower::Vision),
        };
        if let Some(model_type) = &self.convention {
            reader = reader.convention(model_type);
        }
        reader = match self.pairing {
            None => reader,
            Some(PairingName::HalfSplit) => reader.pairing(Pairing::HalfSplit),
            Some(PairingName::Interleaved) => reader.pairing(Pairing::Interleaved),
        };
        if let Some(head_dim) = self.head_dim {
            reader = reader.head_dim(head_dim);
        }
        reader = self
            .ignored_keys
            .iter()
            .fold(reader, ConfigReader::ignore_key);
        if let Some(factor) = self.softmax_scale_factor {
            reader = reader.softmax_scale_factor(factor);
        }
        if let Some(json) = &self.learned_alpha {
            let alpha: Vec<f64> = serde_json::from_str(json).context("--learned-alpha")?;
            reader = reader.learned_alpha(&alpha);
        }
        if let Some(json) = &self.rope {
            reader = reader.parameters(json.parse().context("--rope")?);
        }
        Ok(reader)
    }
}

pub enum ConfigFile {
    Json(Vec<u8>),
    Gguf(PathBuf),
}

impl ConfigFile {
    pub fn open(path: &Path) -> Result<Self> {
        if is_gguf(path) {
            return Ok(Self::Gguf(path.to_owned()));
        }
        // No more than the library needs to refuse a file, in case it is the weights.
        let (mut json, limit) = (Vec::new(), ConfigReader::MAX_BYTES as u64 + 1);
        File::open(path)
            .and_then(|file| file.take(limit).read_to_end(&mut json))
            .with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self::Json(json))
    }

    pub fn read(&self, reader: &ConfigReader) -> Result<RopeConfig> {
        match self {
            Self::Json(json) => Ok(reader.read(json)?),
            Self::Gguf(path) => read_rope(path, reader),
        }
    }
}
