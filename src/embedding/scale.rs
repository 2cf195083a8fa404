//! Applies the scale on q to tensors.

use candle_core::{DType, Device, Result, Tensor, bail};

use super::CountedPositions;
use crate::ops::{self, Job, PositionIds};
use crate::positions::host::{MAX_TOKENS, token_count};
use crate::query_scale::{Growth, LayerScale};
use crate::{HeadLayout, QueryScale};

impl QueryScale {
    /// The same scale, for a q whose dimensions come in this order.
    #[must_use]
    pub fn with_layout(mut self, layout: HeadLayout) -> Self {
        self.layout = layout;
        self
    }

    /// Multiplies the whole of q, after any norm, by the scale of each of its tokens in this layer.
    ///
    /// `positions` are those of the rotation. The product is computed in f32 or f64, and has the
    /// dtype of q. Where the scale is 1, this returns q itself.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{LayerEmbeddings, RopeConfig};
    /// let config = RopeConfig::from_json(r#"{"model_type": "ministral3"}"#)?;
    /// let (config, scale) = config.take_query_scale()?;
    /// let rotations = LayerEmbeddings::new(&config, &Device::Cpu)?.at(20_000..20_007)?;
    /// # let (layer, q) = (0, Tensor::ones((1, 4, 7, 128), DType::F32, &Device::Cpu)?);
    /// # let k = q.clone();
    ///
    /// let (q, k) = rotations[layer].apply(&q, &k)?;
    /// let q = scale.apply(&q, layer, 20_000..20_007)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn apply<'a>(
        &self,
        q: &Tensor,
        layer: usize,
        positions: impl CountedPositions<'a>,
    ) -> Result<Tensor> {
        let scale = self.of_layer(layer);
        if scale.constant() == Some(1.0) {
            return Ok(q.clone());
        }
        if !matches!(
            q.dtype(),
            DType::F32 | DType::BF16 | DType::F16 | DType::F64
        ) {
            bail!("rope: q must be f32, bf16, f16 or f64, got {:?}", q.dtype())
        }
        if self.rotary_slice.is_some() && q.dims().last() == self.rotary_slice.as_ref() {
            bail!(
                "rope: the scale on q is for the whole of each head, got only the rotated slice, \
                 {:?}; join it to the unrotated channels first, or multiply the softmax scale by \
                 `scale.constant()`",
                q.dims()
            )
        }
        let widened = || q.to_dtype(ops::table_dtype(q.dtype()));
        if let Some(factor) = scale.constant() {
            return match q.elem_count() {
                0 => Ok(q.clone()),
                _ => (widened()? * factor)?.to_dtype(q.dtype()),
            };
        }
        let (ids, [batch, tokens]) = read(positions)?;
        ops::check_positions(&Job::rotated("q", q), self.layout, [batch, tokens])?;
        if q.elem_count() == 0 {
            return Ok(q.clone());
        }
        let values = values(scale, &ids, [batch, tokens], q.device())?;
        // Most calls stay below the length at which the scale starts to grow.
        if values.device().is_cpu() && values.to_vec2::<f64>()?.concat().iter().all(|&x| x == 1.0) {
            return Ok(q.clone());
        }
        let values = upload(&values, ops::table_dtype(q.dtype()), q.device())?;
        let values = match (self.layout, q.rank()) {
            (HeadLayout::HeadsFirst, _) => values.reshape((batch, 1, tokens, 1))?,
            (HeadLayout::TokensFirst, 3) => values.reshape((tokens, 1, 1))?,
            (HeadLayout::TokensFirst, _) => values.reshape((batch, tokens, 1, 1))?,
        };
        widened()?.broadcast_mul(&values)?.to_dtype(q.dtype())
    }

    /// The scale of each token in this layer, for a kernel of your own. It is f32 `[batch, tokens]`,
    /// with one row if all rows have the same positions.
    pub fn values<'a>(
        &self,
        layer: usize,
        positions: impl CountedPositions<'a>,
        device: &Device,
    ) -> Result<Tensor> {
        let (scale, (ids, counts)) = (self.of_layer(layer), read(positions)?);
        match scale.constant() {
            _ if counts.contains(&0) => Tensor::zeros(&counts, DType::F32, &Device::Cpu),
            Some(factor) => Tensor::ones(&counts, DType::F32, device)? * factor,
            None => upload(&values(scale, &ids, counts, device)?, DType::F32, device),
        }
    }
}

fn read<'a>(positions: impl CountedPositions<'a>) -> Result<(PositionIds, [usize; 2])> {
    let ids = positions.into().read()?;
    match ids.counts() {
        Some(counts) if token_count(&counts).is_some() => Ok((ids, counts)),
        _ => bail!(
            "rope: the scale on q needs positions of [tokens] or [batch, tokens], for at most \
             {MAX_TOKENS} tokens, got {ids:?}"
        ),
    }
}

/// The scale of each token: in f64 on the host, unless the ids are on a GPU.
fn values(
    scale: LayerScale,
    ids: &PositionIds,
    counts: [usize; 2],
    device: &Device,
) -> Result<Tensor> {
    let from = |start: i64| (0..counts[1]).map(move |token| start as f64 + token as f64);
    let positions: Vec<f64> = match ids {
        PositionIds::Range { start, .. } => from(*start).collect(),
        PositionIds::Offsets { offsets, .. } => {
            offsets.to_vec1()?.into_iter().flat_map(from).collect()
        }
        PositionIds::Tensor(ids) if ids.rank() == 3 && ids.dims()[0] != 1 => bail!(
            "rope: the scale on q needs one position for each token, got ids of {:?}",
            ids.dims()
        ),
        PositionIds::Tensor(ids) if ids.device().is_cpu() => {
            ids.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?
        }
        PositionIds::Tensor(ids) if ids.dtype() == DType::I32 => bail!(
            "rope: the scale on q needs ids on a GPU to be u32, i64 or f32, since Candle has no \
             cast of i32 there, got I32"
        ),
        PositionIds::Tensor(ids) if ids.device().same_device(device) => {
            return on_device(scale, &ids.reshape(&counts)?.to_dtype(DType::F32)?);
        }
        PositionIds::Tensor(ids) => bail!(
            "rope: position ids must be on the CPU or on {device:?}, got {:?}",
            ids.device()
        ),
    };
    let values = positions.into_iter().map(|position| scale.at(position));
    Tensor::from_vec(values.collect(), &counts, &Device::Cpu)
}

/// [`LayerScale::at`] in tensor ops, none of which reads from the host or waits for the device.
fn on_device(scale: LayerScale, positions: &Tensor) -> Result<Tensor> {
    let (positions, ones) = (positions.relu()?, positions.ones_like()?);
    let grown = match scale.growth {
        None => ones,
        Some(Growth::Steps {
            beta,
            period,
            offset,
        }) => {
            // A product with the reciprocal could fall just short of a whole number of periods.
            let periods = ((positions + offset as f64)? / (ones * period as f64)?)?.floor()?;
            (periods + 1.0)?.log()?.affine(beta, 1.0)?
        }
        Some(Growth::Power { exponent, period }) => {
            (((positions + 1.0)? / period as f64)? + 1.0)?.powf(exponent)?
        }
        Some(Growth::Logarithm { trained_len }) => {
            ((positions + 1.0)?.log()? / (trained_len as f64).ln())?.maximum(&ones)?
        }
    };
    grown * scale.factor
}

fn upload(values: &Tensor, dtype: DType, device: &Device) -> Result<Tensor> {
    if values.device().is_cpu() {
        ops::check_upload(device)?;
    }
    values.to_dtype(dtype)?.to_device(device)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tensor_ops_give_the_scale_of_the_host() -> Result<()> {
        let steps = |period, offset| Growth::Steps {
            beta: 0.1,
            period,
            offset,
        };
        let positions = [
            -3f32, 0., 2999., 3000., 8190., 8191., 8192., 123_000., 9_999_999.,
        ];
        let power = Growth::Power {
            exponent: 0.1,
            period: 3000,
        };
        let logarithm = Growth::Logarithm { trained_len: 3000 };
        for growth in [steps(8192, 1), steps(3000, 0), power, logarithm] {
            let (factor, growth) = (1.5, Some(growth));
            let scale = LayerScale { factor, growth };
            let got = on_device(scale, &Tensor::new(&positions, &Device::Cpu)?)?;
            for (got, position) in got.to_vec1::<f32>()?.into_iter().zip(positions) {
                let error = f64::from(got) - scale.at(position.into());
                assert!(error.abs() < 1e-6, "{growth:?} at {position}");
            }
        }
        Ok(())
    }
}
