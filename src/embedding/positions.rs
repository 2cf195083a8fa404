//! The ways to say where tokens are, and how far to move them.

use std::ops::Range;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::lengths::Lengths;
use crate::ops::PositionIds;
use crate::positions::host::{MAX_TOKENS, token_count};

/// Where the tokens of one forward pass are.
///
/// Methods take any of these forms, so most code never names this type:
///
/// | Argument | Position of token `t` in batch row `b` |
/// |---|---|
/// | `offset: usize` | `offset + t`; only in calls that take q, which gives the number of tokens |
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
    argument: Argument<'a>,
    pub(super) lengths: Lengths<'a>,
}

#[derive(Clone, Debug)]
enum Argument<'a> {
    Offset(usize),
    Range(Range<usize>),
    PerRow { offsets: &'a [usize], tokens: usize },
    Tensor(&'a Tensor),
}

impl From<usize> for Positions<'_> {
    fn from(offset: usize) -> Self {
        Self::new(Argument::Offset(offset))
    }
}

impl From<Range<usize>> for Positions<'_> {
    fn from(range: Range<usize>) -> Self {
        Self::new(Argument::Range(range))
    }
}

impl<'a> From<&'a Tensor> for Positions<'a> {
    fn from(ids: &'a Tensor) -> Self {
        Self::new(Argument::Tensor(ids))
    }
}

/// [`Positions`] that say how many tokens they are for, which is every form but a bare offset.
///
/// ```compile_fail,E0277
/// # fn pass(rope: &candle_rope::RotaryEmbedding) {
/// rope.at(5usize); // One token is `5..6`.
/// # }
/// ```
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not say which tokens to rotate",
    note = "pass `offset..offset + tokens`, a `&Tensor` of ids, or `Positions`"
)]
pub trait CountedPositions<'a>: Into<Positions<'a>> {}

impl CountedPositions<'_> for Range<usize> {}
impl<'a> CountedPositions<'a> for &'a Tensor {}
impl<'a> CountedPositions<'a> for Positions<'a> {}

impl<'a> Positions<'a> {
    fn new(argument: Argument<'a>) -> Self {
        Self {
            argument,
            lengths: Lengths::Unstated,
        }
    }

    /// `tokens` consecutive positions in each batch row, from that row's own offset.
    pub fn per_row(offsets: &'a [usize], tokens: usize) -> Self {
        Self::new(Argument::PerRow { offsets, tokens })
    }

    /// States the length of the whole sequence, which chooses the frequencies under `dynamic`,
    /// `longrope` and `stepped_ntk`. Other rope types ignore it.
    ///
    /// State a request's final length from its first token on, and its cached keys stay valid.
    /// Without it, the length of a row is its largest position plus one, and a call that would mix
    /// the frequencies of two lengths in one sequence is an error. Ids on a GPU are never read
    /// back, so they always need a stated length or a [pinned](crate::RotaryEmbedding::pinned) one.
    #[must_use]
    pub fn with_seq_len(mut self, seq_len: usize) -> Self {
        self.lengths = Lengths::One(seq_len);
        self
    }

    /// [`with_seq_len`](Self::with_seq_len) for a batch of several requests.
    ///
    /// Each pair is the number of tokens that a request has in this call, and its length. The pairs
    /// come in the order of `[batch, tokens]`, and their tokens must add up to those of the ids.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_rope::{Positions, RopeConfig, RotaryEmbedding};
    /// # let config = RopeConfig::from_json(r#"{"head_dim": 64}"#)?;
    /// # let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
    /// // Three tokens of a request that will have 3,000, and the last of one that has 5,000.
    /// let ids = Tensor::new(&[0u32, 1, 2, 4999], &Device::Cpu)?;
    /// let rotation = rope.at(Positions::from(&ids).with_seq_lens(&[(3, 3000), (1, 5000)]))?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn with_seq_lens(mut self, requests: &'a [(usize, usize)]) -> Self {
        self.lengths = Lengths::PerRequest(requests);
        self
    }

    pub(super) fn is_bare_offset(&self) -> bool {
        matches!(self.argument, Argument::Offset(_))
    }

    /// Completes a bare offset with the number of tokens.
    #[inline]
    pub(super) fn counting(mut self, tokens: usize) -> Result<Self> {
        if let Argument::Offset(offset) = self.argument {
            self.argument = Argument::Range(offset..end_of(offset, tokens)?);
        }
        Ok(self)
    }

    /// The number of axes, which is 1 for all but ids of rank 3.
    pub(super) fn axes(&self) -> usize {
        match self.argument {
            Argument::Tensor(ids) if ids.rank() == 3 => ids.dims()[0],
            _ => 1,
        }
    }

    /// Checks the positions, and copies any ids, so that the caller may change its own afterwards.
    #[inline]
    pub(super) fn read(&self) -> Result<PositionIds> {
        match self.argument {
            Argument::Offset(offset) => bail!(
                "rope: `at` needs the number of tokens, so pass `offset..offset + tokens`, got \
                 {offset}"
            ),
            Argument::Range(Range { start, end }) => {
                let Some(tokens) = end.checked_sub(start) else {
                    bail!("rope: a range of positions must not run backwards, got {start}..{end}")
                };
                end_of(start, tokens)?;
                Ok(PositionIds::Range {
                    start: start as i64,
                    tokens,
                })
            }
            Argument::PerRow { offsets, tokens } => {
                let checked = |&offset: &usize| end_of(offset, tokens).map(|_| offset as i64);
                let starts = offsets.iter().map(checked).collect::<Result<Vec<_>>>()?;
                let offsets = Tensor::from_vec(starts, offsets.len(), &Device::Cpu)?;
                Ok(PositionIds::Offsets { offsets, tokens })
            }
            Argument::Tensor(ids) if ids.track_op() => bail!(
                "rope: position ids get no gradient, so they must not be a Var or be computed from \
                 one; detach them"
            ),
            // A broadcast view can claim any size, and reading it would take that much memory.
            Argument::Tensor(ids)
                if token_count(&ids.dims()[usize::from(ids.rank() == 3)..]).is_none() =>
            {
                bail!(
                    "rope: position ids must be for at most {MAX_TOKENS} tokens, got {:?}",
                    ids.dims()
                )
            }
            // An empty view may start beyond its storage, where Candle's copies panic.
            Argument::Tensor(ids) if ids.elem_count() == 0 => {
                Tensor::zeros(ids.shape(), ids.dtype(), &Device::Cpu).map(PositionIds::Tensor)
            }
            Argument::Tensor(ids) if ids.device().is_cpu() => {
                let copy = without_repeats(ids)?.force_contiguous()?;
                if ids.dtype() == DType::F32 {
                    let values = copy.flatten_all()?.to_vec1::<f32>()?;
                    let limit = i64::MAX as f32;
                    if let Some(id) = values.iter().find(|id| id.is_nan() || id.abs() >= limit) {
                        bail!("rope: position ids must be finite and within 2^63, got {id}")
                    }
                }
                copy.broadcast_as(ids.shape()).map(PositionIds::Tensor)
            }
            // Metal's copy shares its memory, but only f64 reads the ids later, and Metal has none.
            Argument::Tensor(ids) => ids.copy().map(PositionIds::Tensor),
        }
    }
}

/// A view with one index along each dimension that is broadcast.
pub(super) fn without_repeats(ids: &Tensor) -> Result<Tensor> {
    let mut repeated = (0..ids.rank()).filter(|&dim| ids.stride()[dim] == 0);
    repeated.try_fold(ids.clone(), |view, dim| view.narrow(dim, 0, 1))
}

fn end_of(offset: usize, tokens: usize) -> Result<usize> {
    match offset.checked_add(tokens) {
        Some(end) if i64::try_from(end).is_ok() => Ok(end),
        _ => bail!("rope: positions must fit in an i64, got {tokens} tokens from offset {offset}"),
    }
}

/// How far [`RotaryEmbedding::shift`](crate::RotaryEmbedding::shift) moves each token.
///
/// | Argument | Moves |
/// |---|---|
/// | `delta: i64` | every token alike, on every axis; not for axial RoPE |
/// | `&deltas` of shape `[axes, 1, 1]` | every token alike, by one distance for each axis |
/// | `&deltas` in another shape of ids | each token by its own distance |
#[derive(Clone, Debug)]
pub struct Delta<'a> {
    pub(super) distance: Distance<'a>,
    pub(super) lengths: Lengths<'a>,
}

#[derive(Clone, Debug)]
pub(super) enum Distance<'a> {
    Uniform(i64),
    Tensor(&'a Tensor),
}

impl<'a> Delta<'a> {
    fn new(distance: Distance<'a>) -> Self {
        Self {
            distance,
            lengths: Lengths::Unstated,
        }
    }

    /// States the length that the keys were rotated for, as [`Positions::with_seq_len`] did then.
    #[must_use]
    pub fn with_seq_len(mut self, seq_len: usize) -> Self {
        self.lengths = Lengths::One(seq_len);
        self
    }
}

impl From<i64> for Delta<'_> {
    fn from(delta: i64) -> Self {
        Self::new(Distance::Uniform(delta))
    }
}

impl<'a> From<&'a Tensor> for Delta<'a> {
    fn from(deltas: &'a Tensor) -> Self {
        Self::new(Distance::Tensor(deltas))
    }
}
