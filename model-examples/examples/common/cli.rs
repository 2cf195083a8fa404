//! The flags that the model examples have in common.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device};
use candle_rope::{ConfigReader, RopeConfig, RotaryEmbedding, Tower};

use super::program::{DeviceFlag, tell};

#[derive(clap::Args)]
pub struct CommonArgs {
    /// Keys to lay over the checkpoint's rope_parameters, such as
    /// '{"rope_type": "yarn", "factor": 2}'
    #[arg(long, value_name = "JSON")]
    rope: Option<String>,

    /// Precision of weights and activations [default: bf16 on a GPU, f32 on the CPU]
    #[arg(long)]
    dtype: Option<Precision>,

    #[command(flatten)]
    pub device: DeviceFlag,

    /// Run the tensors of a safetensors file in place of a prompt, and save their logits
    #[arg(long, value_name = "IN", requires = "output", conflicts_with_all = ["prompt", "max_tokens"])]
    pub replay: Option<PathBuf>,

    /// Where --replay writes prompt_logits and decode_logits
    #[arg(long, value_name = "OUT", requires = "replay")]
    pub output: Option<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    F32,
    F16,
    Bf16,
}

impl CommonArgs {
    pub fn dtype(&self, device: &Device) -> Result<DType> {
        let dtype = match self.dtype {
            None => device.bf16_default_to_f32(),
            Some(Precision::F32) => DType::F32,
            Some(Precision::F16) => DType::F16,
            Some(Precision::Bf16) => DType::BF16,
        };
        ensure!(
            dtype != DType::BF16 || device.supports_bf16(),
            "--dtype must be f32 or f16 on the CPU, where Candle has no bf16 matmul, got bf16"
        );
        Ok(dtype)
    }

    /// A reader of one tower, which lays `--rope` over that of the text.
    pub fn reader(&self, tower: Tower) -> Result<ConfigReader> {
        let reader = ConfigReader::new().tower(tower);
        Ok(match (tower, &self.rope) {
            (Tower::Text, Some(json)) => reader.parameters(json.parse().context("--rope")?),
            _ => reader,
        })
    }
}

/// Builds the embedding, and shows the config's notes, as every program should.
pub fn embedding(config: &RopeConfig, device: &Device) -> Result<RotaryEmbedding> {
    for note in config.notes() {
        tell(format!("note: {note}"));
    }
    Ok(RotaryEmbedding::new(config, device)?)
}
