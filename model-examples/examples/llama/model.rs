//! A model as `--model` names it: a checkpoint of transformers, or GGUF files.

use std::path::Path;

use anyhow::{Result, ensure};
use candle_core::{DType, Device};
use candle_rope::{RopeConfig, Tower};

use crate::common::chat::{Chat, read_tokenizer};
use crate::common::checkpoint::Checkpoint;
use crate::common::cli::CommonArgs;
use crate::common::decoder::Decoder;
use crate::common::decoder_config::DecoderConfig;
use crate::common::gguf_files::{is_gguf, read_rope};
use crate::common::settings::Settings;
use crate::gguf::Gguf;

const MODEL_TYPES: [&str; 6] = [
    "llama",
    "mistral",
    "ministral3",
    "qwen2",
    "qwen3",
    "smollm3",
];

pub struct Model {
    pub rope: RopeConfig,
    config: DecoderConfig,
    source: Source,
}

enum Source {
    Checkpoint(Box<Checkpoint>, Settings, DType, Device),
    Gguf(Gguf),
}

impl Model {
    /// Reads the config alone, so that bad input is refused before a long download.
    pub fn open(name: &str, args: &CommonArgs, device: &Device) -> Result<Self> {
        let (path, reader) = (Path::new(name), args.reader(Tower::Text)?);
        if is_gguf(path) {
            let dtype = args.dtype(&Device::Cpu)?;
            ensure!(
                dtype == DType::F32,
                "--dtype must be f32 for a GGUF file, got {}",
                dtype.as_str()
            );
            // The file's pairing, its scaling and its factor tensors, in one call.
            let rope = read_rope(path, &reader)?;
            let gguf = Gguf::open(path, device)?;
            return Ok(Self {
                rope,
                config: gguf.config()?,
                source: Source::Gguf(gguf),
            });
        }
        let dtype = args.dtype(device)?;
        let checkpoint = Checkpoint::open("--model", name)?;
        let (settings, rope) = Settings::of_config(&checkpoint.text("config.json")?, &reader)?;
        let model_type = settings.one_of("model_type", &MODEL_TYPES)?;
        Ok(Self {
            config: DecoderConfig::read(&settings, model_type)?,
            rope,
            source: Source::Checkpoint(Box::new(checkpoint), settings, dtype, device.clone()),
        })
    }

    pub fn decoder(&self) -> Result<Decoder> {
        Ok(match &self.source {
            Source::Checkpoint(checkpoint, _, dtype, device) => {
                Decoder::load(self.config, &checkpoint.weights(*dtype, device)?)?
            }
            Source::Gguf(gguf) => Decoder::load(self.config, gguf)?,
        })
    }

    /// The model's own tokenizer and template, or those that `--tokenizer` names.
    pub fn chat(&self, tokenizer: Option<&str>) -> Result<Chat> {
        let gguf = match &self.source {
            Source::Checkpoint(checkpoint, config, ..) => {
                ensure!(tokenizer.is_none(), "--tokenizer is only for a GGUF file");
                return Chat::load(checkpoint, config);
            }
            Source::Gguf(gguf) => gguf,
        };
        gguf.complete(match tokenizer {
            None => Chat::new(gguf.tokenizer()?),
            Some(file) if Path::new(file).is_file() => Chat::new(read_tokenizer(file.as_ref())?),
            Some(name) => Chat::load(
                &Checkpoint::open("--tokenizer", name)?,
                &Settings::default(),
            )?,
        })
    }
}
