//! Where a rotation's cosines and sines come from, and how they are made for each dtype.

use std::borrow::Cow;
use std::sync::{Arc, OnceLock};

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::ops::{self, Angles, PositionIds};

/// The most cosines in a table of the caller's own. A broadcast view could claim any number.
const MAX_OWN_ANGLES: usize = 1 << 30;

/// The tables of one rotation, each `[2, batch or 1, rows, pairs]`.
#[derive(Clone, Debug)]
pub(super) struct Rows {
    /// In f32, and often the embedding's whole cache. Absent if other rows must be made.
    pub ready: Option<Tensor>,
    /// In f32 and in f64, from row 0, made when they are first asked for.
    on_demand: [OnceLock<Tensor>; 2],
    pub source: RowSource,
}

/// What the rows are made from.
#[derive(Clone, Debug)]
pub(crate) enum RowSource {
    Positions {
        angles: Arc<Angles>,
        ids: PositionIds,
        device: Device,
    },
    /// The caller's own table, or the one that undoes it once its sines are negated.
    Given { table: Tensor, is_inverted: bool },
    /// The same for angles that are being trained. An optimizer writes into a `Var` and its views,
    /// so each call makes its table anew.
    Learned {
        cos: Tensor,
        sin: Tensor,
        is_inverted: bool,
    },
}

impl Rows {
    pub fn new(ready: Option<Tensor>, source: RowSource) -> Self {
        Self {
            ready,
            on_demand: Default::default(),
            source,
        }
    }

    /// Checks the caller's cosines and sines, and copies those that are not tracked for gradients.
    pub fn given(cos: &Tensor, sin: &Tensor) -> Result<(Self, [usize; 2])> {
        let sizes = match *cos.dims() {
            [tokens, pairs] | [_, tokens, pairs] => [tokens, pairs],
            _ => bail!(
                "rope: cos must be [tokens, pairs] or [batch, tokens, pairs], got {:?}",
                cos.dims()
            ),
        };
        check_angle_count(cos)?;
        if !cos.dtype().is_float()
            || (sin.dims(), sin.dtype()) != (cos.dims(), cos.dtype())
            || !sin.device().same_device(cos.device())
        {
            bail!(
                "rope: cos and sin must be floats of one shape, dtype and device, got {:?} {:?} on \
                 {:?}, and {:?} {:?} on {:?}",
                cos.dims(),
                cos.dtype(),
                cos.device(),
                sin.dims(),
                sin.dtype(),
                sin.device()
            )
        }
        let (table, is_inverted) = (joined(cos, sin)?, false);
        if table.track_op() {
            let keep = |x: &Tensor| match x.track_op() {
                true => Ok(x.clone()),
                false => x.force_contiguous(),
            };
            let (cos, sin) = (keep(cos)?, keep(sin)?);
            return Ok((
                Self::new(
                    None,
                    RowSource::Learned {
                        cos,
                        sin,
                        is_inverted,
                    },
                ),
                sizes,
            ));
        }
        let ready = table.to_dtype(DType::F32)?;
        let source = RowSource::Given { table, is_inverted };
        Ok((Self::new(Some(ready), source), sizes))
    }

    /// Rows whose magnitudes are the reciprocals of these.
    pub fn reciprocal(&self) -> Self {
        let mut source = self.source.clone();
        match &mut source {
            RowSource::Positions { angles, .. } if !angles.is_scaled() => return self.clone(),
            RowSource::Positions { angles, .. } => *angles = angles.with_reciprocal_scales().into(),
            RowSource::Given { is_inverted, .. } | RowSource::Learned { is_inverted, .. } => {
                *is_inverted ^= true
            }
        }
        Self::new(None, source)
    }

    /// The table for inputs of `dtype`, whose first row is that of the first token.
    pub fn on_demand(&self, dtype: DType) -> Result<Cow<'_, Tensor>> {
        let dtype = ops::table_dtype(dtype);
        let kept = &self.on_demand[usize::from(dtype == DType::F64)];
        if let Some(table) = kept.get() {
            return Ok(Cow::Borrowed(table));
        }
        let own = |table: &Tensor, is_inverted: bool| match is_inverted {
            true => inverted(&table.to_dtype(dtype)?),
            false => table.to_dtype(dtype),
        };
        let table = match &self.source {
            RowSource::Positions {
                angles,
                ids,
                device,
            } => ops::table(angles, ids, dtype, device)?,
            RowSource::Given { table, is_inverted } => own(table, *is_inverted)?,
            RowSource::Learned {
                cos,
                sin,
                is_inverted,
            } => {
                return own(&joined(cos, sin)?, *is_inverted).map(Cow::Owned);
            }
        };
        ops::share_with_threads(table.device())?;
        Ok(Cow::Borrowed(kept.get_or_init(|| table)))
    }
}

/// A new table, in f32 or f64, of cosines and sines that have one shape of 2 or 3 dimensions.
fn joined(cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let ones: &[usize] = if cos.rank() == 2 { &[2, 1] } else { &[2] };
    let (shape, dtype) = ([ones, cos.dims()].concat(), ops::table_dtype(cos.dtype()));
    // An empty view may start beyond its storage, where Candle's copies panic.
    if cos.elem_count() == 0 {
        return Tensor::zeros(shape, dtype, cos.device());
    }
    // Widened first, because Candle adds gradients slowly in 16 bits.
    let table = Tensor::cat(&[cos.to_dtype(dtype)?, sin.to_dtype(dtype)?], 0)?.reshape(shape)?;
    if let Some(value) = first_not_finite(&table)? {
        bail!("rope: cos and sin must be finite, got {value}")
    }
    Ok(table)
}

/// Divides each cosine and sine by `cos² + sin²`.
fn inverted(table: &Tensor) -> Result<Tensor> {
    if table.elem_count() == 0 {
        return Ok(table.clone());
    }
    let squares = table.sqr()?;
    let inverted = table.broadcast_div(&(squares.narrow(0, 0, 1)? + squares.narrow(0, 1, 1)?)?)?;
    if first_not_finite(&inverted)?.is_some() {
        bail!("rope: `inverse` needs a positive cos² + sin² for every pair, got a cos and sin of 0")
    }
    Ok(inverted)
}

/// Looks only on the CPU, since a table on a GPU is never read back.
fn first_not_finite(table: &Tensor) -> Result<Option<f32>> {
    if !table.device().is_cpu() {
        return Ok(None);
    }
    let values = table.detach().to_dtype(DType::F32)?.flatten_all()?;
    let values = values.to_vec1::<f32>()?;
    // With no early exit, this loop vectorises.
    if values.iter().fold(true, |all, x| all & x.is_finite()) {
        return Ok(None);
    }
    Ok(values.into_iter().find(|value| !value.is_finite()))
}

/// Refuses a table of the caller's own that is too large to copy.
pub(crate) fn check_angle_count(cos: &Tensor) -> Result<()> {
    let dims = cos.dims();
    if dims.iter().copied().fold(1, usize::saturating_mul) > MAX_OWN_ANGLES {
        bail!("rope: cos must have at most {MAX_OWN_ANGLES} entries, got {dims:?}")
    }
    Ok(())
}
