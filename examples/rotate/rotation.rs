//! What one layer does to q and k.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_rope::{LayerEmbeddings, Positions, QueryScale, RopeConfig, RotaryEmbedding, Tower};

use crate::ids::Tensors;

/// Position ids, and their name in the input.
pub type NamedIds = (&'static str, Tensor);

pub struct Layer {
    index: usize,
    /// `None` in a layer that is not rotated.
    rope: Option<RotaryEmbedding>,
    /// `None` where there is none to report.
    scale: Option<QueryScale>,
}

impl Layer {
    /// The layer that is `named`, or else the first that is rotated, if all of those are alike.
    pub fn new(config: &RopeConfig, named: Option<usize>, device: &Device) -> Result<Self> {
        let (config, scale) = config.clone().take_query_scale()?;
        let (index, rope) = match named {
            Some(index) => (
                index,
                LayerEmbeddings::new(&config, device)?.get(index)?.cloned(),
            ),
            None => {
                // This fails unless there is exactly one rotation.
                config.rope_type()?;
                let rotated = &config.split()[0];
                let index = rotated.rotated_layers().first().copied().unwrap_or(0);
                (index, Some(RotaryEmbedding::new(rotated, device)?))
            }
        };
        let is_wanted = named.is_some() || scale.constant() != Some(1.0);
        let scale = (config.tower() == Tower::Text && is_wanted).then_some(scale);
        Ok(Self { index, rope, scale })
    }

    /// The scale on q of each token, as f32 `[batch, tokens]`.
    pub fn query_scale(&self, ids: &Tensor) -> Result<Option<Tensor>> {
        let Some(scale) = &self.scale else {
            return Ok(None);
        };
        Ok(Some(scale.values(
            self.index,
            &supported(ids)?,
            &Device::Cpu,
        )?))
    }

    /// Rotates each named tensor by its ids.
    pub fn rotate(&self, operands: &[(&str, Tensor, &NamedIds)]) -> Result<Tensors> {
        let Some(rope) = &self.rope else {
            let unchanged = operands
                .iter()
                .map(|(name, x, _)| (name.to_string(), x.clone()));
            return Ok(unchanged.collect());
        };
        // One length for both, or q and k could get different frequencies.
        let mut seq_len = 1;
        for (name, x, ids) in operands {
            check_size(x, ids, rope.head_dim()).context(name.to_string())?;
            seq_len = seq_len.max(length_of(&ids.1).context(ids.0)?);
        }
        let mut rotated = Tensors::new();
        for (name, x, (ids_name, ids)) in operands {
            let ids = supported(ids)?;
            let rotation = rope.at(Positions::from(&ids).with_seq_len(seq_len));
            let x = rotation
                .context(*ids_name)?
                .apply_one(&x.to_device(rope.device())?);
            rotated.insert(name.to_string(), x.context(name.to_string())?);
        }
        Ok(rotated)
    }
}

/// The library finds a mismatch only after `at` has made a row of cos and sin for each id. This
/// keeps those rows from outgrowing `x`.
fn check_size(x: &Tensor, (ids_name, ids): &NamedIds, head_dim: usize) -> Result<()> {
    let tokens: usize = ids.dims().iter().rev().take(2).product();
    ensure!(
        x.elem_count() / head_dim >= tokens,
        "it must be [batch, heads, tokens, {head_dim}], with the tokens of {ids_name} {:?}, got {:?}",
        ids.dims(),
        x.dims()
    );
    Ok(())
}

/// Python code keeps ids in many integer types, all of which fit an `i64`.
fn supported(ids: &Tensor) -> candle_core::Result<Tensor> {
    match ids.dtype() {
        dtype if dtype.is_int() => ids.to_dtype(DType::I64),
        _ => Ok(ids.clone()),
    }
}

/// One more than the largest id of any axis and row, as transformers counts.
fn length_of(ids: &Tensor) -> Result<usize> {
    let ids = ids.flatten_all()?.to_dtype(DType::F64)?.to_vec1()?;
    Ok((ids.into_iter().fold(0.0, f64::max) + 1.0) as usize)
}
