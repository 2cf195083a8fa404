//! The ways to say where tokens are, and how far to move them.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::ops::Ids;
use crate::positions::host::{MAX_TOKENS, token_count};

/// Where the tokens of one forward pass are.
///
/// Methods take `impl Into<Positions>`, so most code never names this type:
///
/// | Argument | Position of token `t` in batch row `b` |
/// |---|---|
/// | `offset: usize` | `offset + t`; only where q gives the number of tokens |
/// | `start..end` | `start + t` |
/// | [`Positions::per_row`] | `offsets[b] + t` |
/// | `&ids` of shape `[tokens]` or `[1, tokens]` | `ids[t]` |
/// | `&ids` of shape `[batch, tokens]` | `ids[b][t]` |
/// | `&ids` of shape `[axes, batch or 1, tokens]` | `ids[axis][b][t]` |
///
/// Ids are u32, i32, i64 or f32, on the CPU or on the embedding's device, and may be negative. One
/// call takes ids for at most 2<sup>26</sup> tokens. Under MRoPE, positions with one axis mean the
/// same id on every axis. Axial RoPE needs all its axes.
///
/// ```
/// # use candle_core::{Device, Tensor};
/// # use candle_rope::{Positions, RopeConfig, RotaryEmbedding};
/// # let config = RopeConfig::from_json(r#"{"head_dim": 64}"#)?;
/// # let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
/// let prompt = rope.at(0..12)?;
/// let two_requests_decoding = rope.at(Positions::per_row(&[12, 340], 1))?;
/// let packed = rope.at(&Tensor::new(&[0u32, 1, 2, 340], &Device::Cpu)?)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Positions<'a> {
    form: Form<'a>,
    seq_len: Option<usize>,
}

#[derive(Clone, Debug)]
enum Form<'a> {
    Offset(usize),
    Range(Range<usize>),
    PerRow { offsets: &'a [usize], tokens: usize },
    Ids(&'a Tensor),
}

impl From<usize> for Positions<'_> {
    fn from(offset: usize) -> Self {
        Self::new(Form::Offset(offset))
    }
}

impl From<Range<usize>> for Positions<'_> {
    fn from(range: Range<usize>) -> Self {
        Self::new(Form::Range(range))
    }
}

impl<'a> From<&'a Tensor> for Positions<'a> {
    fn from(ids: &'a Tensor) -> Self {
        Self::new(Form::Ids(ids))
    }
}

impl<'a> Positions<'a> {
    fn new(form: Form<'a>) -> Self {
        Self {
            form,
            seq_len: None,
        }
    }

    /// `tokens` consecutive positions in each batch row, from that row's own offset.
    pub fn per_row(offsets: &'a [usize], tokens: usize) -> Self {
        Self::new(Form::PerRow { offsets, tokens })
    }

    /// States the sequence length that `dynamic` and `longrope` choose their frequencies by.
    ///
    /// It defaults to the largest position plus one. Ids on a GPU are never read back, so with
    /// those it must be stated, unless the embedding is [pinned](crate::RotaryEmbedding::pinned).
    #[must_use]
    pub fn with_seq_len(mut self, seq_len: usize) -> Self {
        self.seq_len = Some(seq_len);
        self
    }

    /// Completes a bare offset with the number of tokens.
    pub(crate) fn counting(mut self, tokens: usize) -> Result<Self> {
        if let Form::Offset(offset) = self.form {
            self.form = Form::Range(offset..end_of(offset, tokens)?);
        }
        Ok(self)
    }

    /// The number of axes, which is 1 for all but ids of rank 3.
    pub(crate) fn axes(&self) -> usize {
        match self.form {
            Form::Ids(ids) if ids.rank() == 3 => ids.dims()[0],
            _ => 1,
        }
    }

    /// Checks the positions, and puts them where `device` can read them.
    pub(crate) fn to_ids(&self, device: &Device) -> Result<Ids> {
        match self.form {
            Form::Offset(offset) => bail!(
                "rope: `at` needs the number of tokens, so pass `offset..offset + tokens`, got \
                 {offset}"
            ),
            Form::Range(Range { start, end }) => {
                let Some(tokens) = end.checked_sub(start) else {
                    bail!("rope: a range of positions must not run backwards, got {start}..{end}")
                };
                end_of(start, tokens)?;
                Ok(Ids::Range {
                    start: start as i64,
                    tokens,
                })
            }
            Form::PerRow { offsets, tokens } => {
                let checked = |&offset: &usize| end_of(offset, tokens).map(|_| offset as i64);
                let starts = offsets.iter().map(checked).collect::<Result<Vec<_>>>()?;
                let offsets = upload(
                    &Tensor::from_vec(starts, offsets.len(), &Device::Cpu)?,
                    device,
                )?;
                Ok(Ids::Offsets { offsets, tokens })
            }
            Form::Ids(ids) if ids.track_op() => bail!(
                "rope: position ids get no gradient, so they must not be a Var or be computed from \
                 one; detach them"
            ),
            // A broadcast view can claim any size, and reading it would take that much memory.
            Form::Ids(ids)
                if token_count(&ids.dims()[usize::from(ids.rank() == 3)..]).is_none() =>
            {
                bail!(
                    "rope: position ids must be for at most {MAX_TOKENS} tokens, got {:?}",
                    ids.dims()
                )
            }
            Form::Ids(ids) if ids.device().is_cpu() => {
                if ids.dtype() == DType::F32 {
                    let values = ids.flatten_all()?.to_vec1::<f32>()?;
                    let limit = i64::MAX as f32;
                    if let Some(id) = values.iter().find(|id| id.is_nan() || id.abs() >= limit) {
                        bail!("rope: position ids must be finite and within 2^63, got {id}")
                    }
                }
                Ok(Ids::Tensor(upload(ids, device)?))
            }
            Form::Ids(ids) => Ok(Ids::Tensor(ids.clone())),
        }
    }

    /// The stated length, or else the largest position plus one. Call [`Self::to_ids`] first.
    pub(crate) fn seq_len(&self) -> Result<usize> {
        if let Some(stated) = self.seq_len {
            return Ok(stated);
        }
        Ok(match &self.form {
            Form::Offset(end) | Form::Range(Range { end, .. }) => *end,
            Form::PerRow { offsets, tokens } => offsets.iter().max().map_or(0, |max| max + tokens),
            Form::Ids(ids) if ids.device().is_cpu() => {
                let values = ids.to_dtype(DType::I64)?.flatten_all()?.to_vec1::<i64>()?;
                let largest = values.into_iter().max().unwrap_or(0).max(0);
                usize::try_from(largest).map_or(usize::MAX, |largest| largest.saturating_add(1))
            }
            Form::Ids(ids) => bail!(
                "rope: this rope_type's frequencies depend on the sequence length, and position \
                 ids on {:?} are never read back; state it with `Positions::with_seq_len` or \
                 `RotaryEmbedding::pinned`",
                ids.device().location()
            ),
        })
    }
}

/// Empty ids stay where they are: no kernel reads them, and Metal has no buffer of zero bytes.
fn upload(ids: &Tensor, device: &Device) -> Result<Tensor> {
    match ids.elem_count() {
        0 => Ok(ids.clone()),
        _ => crate::ops::check_upload(device).and_then(|()| ids.to_device(device)),
    }
}

fn end_of(offset: usize, tokens: usize) -> Result<usize> {
    match offset.checked_add(tokens) {
        Some(end) if i64::try_from(end).is_ok() => Ok(end),
        _ => bail!("rope: positions must fit in an i64, got {tokens} tokens from offset {offset}"),
    }
}

/// How far [`RotaryEmbedding::shift`](crate::RotaryEmbedding::shift) moves each token.
///
/// Made from an `i64`, which moves every token alike, or from a `&Tensor` with a distance for each
/// token, in any of the shapes that [`Positions`] takes for ids.
#[derive(Clone, Debug)]
pub struct Delta<'a>(pub(crate) Distance<'a>);

#[derive(Clone, Debug)]
pub(crate) enum Distance<'a> {
    Uniform(i64),
    PerToken(&'a Tensor),
}

impl From<i64> for Delta<'_> {
    fn from(delta: i64) -> Self {
        Self(Distance::Uniform(delta))
    }
}

impl<'a> From<&'a Tensor> for Delta<'a> {
    fn from(deltas: &'a Tensor) -> Self {
        Self(Distance::PerToken(deltas))
    }
}
