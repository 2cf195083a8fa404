//! `--replay`: stored inputs in, logits out, to compare a port with its original.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

use super::decoder::{Decoder, Rope};
use super::sequence::{Prompt, Sequence};
use super::tensor_file::TensorFile;

pub type Tensors = HashMap<String, Tensor>;

pub struct Replay {
    tensors: TensorFile,
}

impl Replay {
    pub fn read(path: &Path) -> Result<Self> {
        let tensors =
            TensorFile::read(path).with_context(|| format!("cannot read --replay {path:?}"))?;
        if let Some(mask) = tensors.get("attention_mask")? {
            let mask = mask.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
            let padding = mask.iter().filter(|&&kept| kept != 1.).count();
            ensure!(
                padding == 0,
                "attention_mask must be all ones, got {padding} other values"
            );
        }
        Ok(Self { tensors })
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.has(name)
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.tensors
            .get(name)?
            .with_context(|| format!("the --replay file has no tensor {name}"))
    }

    /// Reads token ids of shape `[1, tokens]`.
    pub fn tokens(&self, name: &str) -> Result<Vec<u32>> {
        let ids = self.tensor(name)?;
        ensure!(
            matches!(ids.dims(), [1, _]) && ids.dtype().is_int(),
            "{name} must be integers of shape [1, tokens], got {:?} {:?}",
            ids.dtype(),
            ids.dims()
        );
        let token = |id| {
            u32::try_from(id)
                .ok()
                .with_context(|| format!("{name} must hold token ids, got {id}"))
        };
        ids.squeeze(0)?
            .to_dtype(DType::I64)?
            .to_vec1::<i64>()?
            .into_iter()
            .map(token)
            .collect()
    }

    /// Runs `prompt`, then any `decode_ids` one at a time through the cache.
    pub fn run(&self, decoder: &Decoder, rope: &Rope, prompt: &Prompt) -> Result<Tensors> {
        let decode_ids = match self.has("decode_ids") {
            true => self.tokens("decode_ids")?,
            false => Vec::new(),
        };
        let mut logits = Vec::new();
        let mut sequence = Sequence::prefill(decoder, rope, prompt, decode_ids.len(), |hidden| {
            logits.push(decoder.logits(&hidden)?.to_device(&Device::Cpu)?);
            Ok(())
        })?;
        for &token in &decode_ids {
            logits.push(sequence.step(token)?.to_device(&Device::Cpu)?);
        }
        let (logits, prompt_len) = (Tensor::cat(&logits, 1)?, prompt.embeddings.dim(1)?);
        Ok(Tensors::from([
            ("prompt_logits".into(), logits.narrow(1, 0, prompt_len)?),
            (
                "decode_logits".into(),
                logits.narrow(1, prompt_len, decode_ids.len())?,
            ),
        ]))
    }
}

pub fn save(tensors: &Tensors, path: &Path) -> Result<()> {
    candle_core::safetensors::save(tensors, path)
        .with_context(|| format!("cannot write --output {path:?}"))
}
