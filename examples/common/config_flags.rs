//! How `inspect` and `rotate` read a config.json.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result};
use candle_rope::{ConfigReader, Tower};

#[derive(clap::Args)]
pub struct ConfigFlags {
    /// The part of the model to read [default: text, or vision in a model without text]
    #[arg(long)]
    pub tower: Option<TowerName>,

    /// Follow the conventions of this known model_type, such as llama, whatever the file names
    #[arg(long, value_name = "MODEL_TYPE")]
    convention: Option<String>,

    /// Keys to lay over the file's rope_parameters, such as '{"rope_type": "yarn", "factor": 4}'
    #[arg(long, value_name = "JSON")]
    rope: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum TowerName {
    Text,
    Vision,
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
        if let Some(json) = &self.rope {
            reader = reader.parameters(json.parse().context("--rope")?);
        }
        Ok(reader)
    }
}

/// Reads no more than the library needs to refuse a file, in case it is the weights.
pub fn read_config(path: &Path) -> Result<Vec<u8>> {
    let mut json = Vec::new();
    File::open(path)
        .and_then(|file| {
            file.take(ConfigReader::MAX_BYTES as u64 + 1)
                .read_to_end(&mut json)
        })
        .with_context(|| format!("cannot read {}", path.display()))?;
    Ok(json)
}
