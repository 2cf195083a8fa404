//! A safetensors file as Python saved it.

use std::path::Path;

use anyhow::{Context, Result};
use candle_core::safetensors::{BufferedSafetensors, Load};
use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;

/// Converts only the tensors that are asked for, so the others may have any dtype.
pub struct TensorFile(BufferedSafetensors);

impl TensorFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self(BufferedSafetensors::new(std::fs::read(path)?)?))
    }

    pub fn is_empty(&self) -> bool {
        self.0.tensors().is_empty()
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.get(name).is_ok()
    }

    /// The tensor on the CPU. Candle lacks bool, i8 and u64, which become other integers.
    pub fn get(&self, name: &str) -> Result<Option<Tensor>> {
        let Ok(view) = self.0.get(name) else {
            return Ok(None);
        };
        let (bytes, shape, cpu) = (view.data(), view.shape(), &Device::Cpu);
        let read = || -> Result<Tensor> {
            Ok(match view.dtype() {
                Dtype::BOOL => Tensor::from_raw_buffer(bytes, DType::U8, shape, cpu)?,
                Dtype::I8 => {
                    let values = bytes.iter().map(|&byte| i32::from(byte as i8));
                    Tensor::from_vec(values.collect(), shape, cpu)?
                }
                Dtype::U64 => {
                    let signed = |&bytes| i64::try_from(u64::from_le_bytes(bytes));
                    let values = bytes.as_chunks().0.iter().map(signed);
                    Tensor::from_vec(values.collect::<Result<_, _>>()?, shape, cpu)?
                }
                // Candle's cast from this straight to f64 never returns.
                Dtype::F8_E4M3 => view.load(cpu)?.to_dtype(DType::F32)?,
                _ => view.load(cpu)?,
            })
        };
        let tensor = read().with_context(|| format!("cannot read the tensor {name}"))?;
        Ok(Some(tensor))
    }
}
