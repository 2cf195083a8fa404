//! The flags that the model examples have in common.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_rope::{ConfigReader, RopeConfig, Tower};

use super::program::{DeviceFlag, Hint, tell};

pub const HINTS: [Hint; 4] = [
    ("ConfigReader::ignore_key", "--ignore-key"),
    ("ConfigReader::parameters", "--rope"),
    (
        "with_original_max_position_embeddings",
        "original_max_position_embeddings in --rope",
    ),
    super::gguf_files::HINT,
];

#[derive(clap::Args)]
pub struct CommonArgs {
    /// Keys to lay over the checkpoint's rope_parameters, such as
    /// '{"rope_type": "yarn", "factor": 2}'
    #[arg(long, value_name = "JSON")]
    rope: Option<String>,

    /// Let this key of the config go unread, by its name or dotted path; repeat it for several
    #[arg(long = "ignore-key", value_name = "KEY")]
    ignored_keys: Vec<String>,

    /// Precision of weights and activations [default: bf16 on a GPU that has it, or else f32]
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
        Ok(match self.dtype {
            None if computes_in_bf16(device) => DType::BF16,
            // Models that were trained in bf16 can overflow f16.
            None | Some(Precision::F32) => DType::F32,
            Some(Precision::F16) => DType::F16,
            Some(Precision::Bf16) => {
                ensure!(
                    computes_in_bf16(device),
                    "--dtype must be f32 or f16 where Candle cannot run a model in bf16, as on the \
                     CPU and below sm_80, got bf16"
                );
                DType::BF16
            }
        })
    }

    /// A reader of one tower, which lays `--rope` over that of the text.
    pub fn reader(&self, tower: Tower) -> Result<ConfigReader> {
        let reader = ConfigReader::new().tower(tower);
        let reader = self
            .ignored_keys
            .iter()
            .fold(reader, ConfigReader::ignore_key);
        Ok(match (tower, &self.rope) {
            (Tower::Text, Some(json)) => reader.parameters(json.parse().context("--rope")?),
            _ => reader,
        })
    }
}

/// `supports_bf16` is true of every GPU, but Candle leaves out those kernels when it is built for
/// one below sm_80, so this runs one.
fn computes_in_bf16(device: &Device) -> bool {
    let square = || Tensor::zeros(1, DType::BF16, device)?.sqr();
    device.supports_bf16() && square().is_ok()
}

/// Shows what the config's reader has to say, such as which stated values had no effect.
pub fn show_notes(config: &RopeConfig) {
    for note in config.notes() {
        tell(format!("note: {note}"));
    }
}
