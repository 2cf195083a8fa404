//! Owns the cos/sin cache, and turns positions into a [`Rotation`].

mod layers;
mod lengths;
mod positions;
mod scale;
mod shared;

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::layout::ExpectedLayout;
use crate::ops::{self, Angles, Job, PositionIds, Rotary, Window};
use crate::rotation::{RowSource, channels};
use crate::{Frequencies, FrequencyKey, HeadLayout, Pairing, RopeConfig, Rotation};
pub use layers::{LayerEmbeddings, LayerRotations};
use lengths::Lengths;
use positions::Distance;
pub use positions::{CountedPositions, Delta, Positions};
use shared::{ByLength, Shared, rows_within};

/// The most that a cache takes. Rows past it are made when they are asked for.
const CACHE_BYTES: usize = 16 << 20;
/// Positions to cache for a config that gives no length.
const DEFAULT_CACHE_ROWS: usize = 8192;

/// A model's rotary position embedding, on one device, for every dtype.
///
/// There is no ceiling on position. The cos/sin cache never changes and takes at most 16 MiB; rows
/// that it lacks are computed on the device, to the same bits. Clones share the cache.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_rope::{RopeConfig, RotaryEmbedding};
///
/// let config = RopeConfig::from_json(r#"{"model_type": "qwen3", "rope_theta": 1e6}"#)?;
/// let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
///
/// let q = Tensor::ones((1, 16, 7, 128), DType::F32, &Device::Cpu)?;
/// let k = Tensor::ones((1, 8, 7, 128), DType::F32, &Device::Cpu)?;
/// let (q, k) = rope.apply(&q, &k, 0)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct RotaryEmbedding {
    shared: Arc<Shared>,
    layout: ExpectedLayout,
}

impl RotaryEmbedding {
    /// The embedding that `config` describes.
    ///
    /// Fails if the model's layers rotate differently or some do not rotate, which
    /// [`LayerEmbeddings`] serves. Also fails if the model has a scale on q that has not been
    /// [taken](RopeConfig::take_query_scale).
    pub fn new(config: &RopeConfig, device: &Device) -> Result<Self> {
        config.check_every_layer_rotates()?;
        config.check_scale_is_taken()?;
        Self::within(CACHE_BYTES, config, device)
    }

    /// The embedding of `config`, whose cache takes at most `budget` bytes, even when pinned.
    fn within(budget: usize, config: &RopeConfig, device: &Device) -> Result<Self> {
        let spec = config.spec()?;
        let frequencies = spec.frequencies(1);
        let (pairs, axes) = (frequencies.inv_freq().len(), frequencies.axis_count());
        let channels = channels(spec.head_dim, spec.rotary_start, pairs, spec.pairing, axes)?;
        let rows = spec.max_position_embeddings.unwrap_or(DEFAULT_CACHE_ROWS);
        let mut shared = Shared::new(
            channels,
            spec.sign,
            frequencies,
            rows.min(rows_within(budget, pairs)),
            device,
        )?;
        shared.by_length = spec
            .depends_on_length()
            .then(|| ByLength::new(spec, budget, None));
        Ok(Self::sharing(
            shared,
            ExpectedLayout::new(config.head_count()),
        ))
    }

    /// An embedding from your own frequencies and axes, for a scheme that this crate lacks.
    ///
    /// The first two channels for each frequency rotate, and the rest of `head_dim` pass through.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_rope::{Frequencies, Pairing, RotaryEmbedding};
    /// let frequencies = Frequencies::new(vec![1.0, 0.1, 1.0, 0.1])?.with_axes(vec![0, 0, 1, 1])?;
    /// let rope = RotaryEmbedding::from_frequencies(frequencies, 8, Pairing::HalfSplit, &Device::Cpu)?;
    /// let rotation = rope.at(&Tensor::new(&[[[0u32, 0, 1, 1]], [[0, 1, 0, 1]]], &Device::Cpu)?)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn from_frequencies(
        frequencies: Frequencies,
        head_dim: usize,
        pairing: Pairing,
        device: &Device,
    ) -> Result<Self> {
        let (pairs, axes) = (frequencies.inv_freq().len(), frequencies.axis_count());
        let channels = channels(head_dim, 0, pairs, pairing, axes)?;
        let rows = DEFAULT_CACHE_ROWS.min(rows_within(CACHE_BYTES, pairs));
        let shared = Shared::new(channels, 1.0, frequencies, rows, device)?;
        Ok(Self::sharing(shared, ExpectedLayout::new(None)))
    }

    /// The same embedding, for tensors whose dimensions come in this order.
    #[must_use]
    pub fn with_layout(mut self, layout: HeadLayout) -> Self {
        self.layout.state(layout);
        self
    }

    /// An embedding that uses the frequencies of `seq_len` tokens at every length.
    ///
    /// Where frequencies depend on length, this keeps cached keys valid with no length in each call,
    /// at the price of scaling short sequences too. Other rope types are unchanged. It builds a new
    /// cache, so for one request use [`Positions::with_seq_len`]. Pinning again replaces the length.
    pub fn pinned(&self, seq_len: usize) -> Result<Self> {
        if seq_len == 0 {
            bail!("rope: the length to pin must be at least 1, got 0")
        }
        let Shared {
            channels,
            sign,
            by_length,
            ..
        } = &*self.shared;
        let Some(ByLength { spec, budget, .. }) = by_length else {
            return Ok(self.clone());
        };
        let mut shared = Shared::new(
            *channels,
            *sign,
            spec.frequencies(seq_len),
            seq_len.min(rows_within(*budget, channels.pairs)),
            self.device(),
        )?;
        shared.by_length = Some(ByLength::new(spec, *budget, Some(seq_len)));
        Ok(Self::sharing(shared, self.layout))
    }

    /// Rotates q and k into new tensors: [`at`](Self::at), then [`Rotation::apply`].
    ///
    /// Here `positions` may also be a bare offset, the position of the first token. An offset fits
    /// any number of tokens, so a q that looks like `[batch, tokens, heads, head_dim]` is then
    /// refused, unless its [layout](Self::with_layout) is stated.
    pub fn apply<'a>(
        &self,
        q: &Tensor,
        k: &Tensor,
        positions: impl Into<Positions<'a>>,
    ) -> Result<(Tensor, Tensor)> {
        self.apply_at(q, k, positions.into())
    }

    fn apply_at(&self, q: &Tensor, k: &Tensor, positions: Positions) -> Result<(Tensor, Tensor)> {
        let job = Job::rotated("q", q);
        if positions.is_bare_offset() {
            self.layout.check_for_offset(q.dims())?;
        }
        let [batch, tokens] = ops::counts(&job, self.layout.get())?;
        let positions = positions.counting(tokens)?;
        let ids = self.read(&positions)?;
        // Before the rows are made, which for a wrong count could take gigabytes.
        if let Some(counts) = ids.counts() {
            ids.check_batch(&self.shared.angles, batch)?;
            ops::check_positions(&job, self.layout.get(), counts)?;
        }
        // A range in the cache needs no `Rotation`, whose making shows in the time of one token.
        let shared = &*self.shared;
        if let (&PositionIds::Range { start, tokens }, Lengths::Unstated) =
            (&ids, positions.lengths)
            && let rows = (start as usize..start as usize + tokens)
            && rows.end <= shared.cached_rows()
            && shared.unpinned().is_none()
        {
            let jobs = [job, Job::rotated("k", k)];
            let rotate = |table: &Tensor, rows| {
                let rotary = self.rotary(rows, self.attention_factor());
                Ok(ops::rotate(&rotary, table, jobs)?.into())
            };
            return match q.dtype() {
                DType::F64 => rotate(&shared.f64_rows(rows)?, 0..tokens),
                _ => rotate(&shared.cache, rows),
            };
        }
        self.rotation(ids, positions.lengths)?.apply(q, k)
    }

    /// The rotation of tokens at these [`Positions`], to apply in every layer of a forward pass.
    ///
    /// A range inside the cache costs nothing, and anything else is one small kernel. The ids are
    /// read now, so they may change afterwards.
    pub fn at<'a>(&self, positions: impl CountedPositions<'a>) -> Result<Rotation> {
        let positions = positions.into();
        self.rotation(self.read(&positions)?, positions.lengths)
    }

    /// The rotation that moves keys, already rotated, by `delta` positions.
    ///
    /// It does not apply the attention factor again. Keys do not say which frequencies they have, so
    /// where those depend on length, [state it](Delta::with_seq_len) or [pin it](Self::pinned).
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{RopeConfig, RotaryEmbedding};
    /// # let config = RopeConfig::from_json(r#"{"head_dim": 64}"#)?;
    /// # let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
    /// # let k = Tensor::ones((1, 2, 5, 64), DType::F32, &Device::Cpu)?;
    /// let at_100 = rope.at(100..105)?.apply_one(&k)?;
    /// let moved = rope.shift(-40)?.apply_one(&at_100)?;
    ///
    /// let at_60 = rope.at(60..65)?.apply_one(&k)?;
    /// assert!((moved - at_60)?.abs()?.max_all()?.to_scalar::<f32>()? < 1e-6);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn shift<'a>(&self, delta: impl Into<Delta<'a>>) -> Result<Rotation> {
        let Delta { distance, lengths } = delta.into();
        let (ids, moves_all_alike) = match distance {
            Distance::Tensor(deltas) => {
                let ids = self.read(&deltas.into())?;
                (ids, matches!(deltas.dims(), [_, 1, 1]))
            }
            Distance::Uniform(start) if self.frequencies().accepts_one_axis() => {
                (PositionIds::Range { start, tokens: 1 }, true)
            }
            Distance::Uniform(delta) => bail!(
                "rope: one number would move every axis of this axial embedding, so `shift` needs \
                 a tensor of shape [{}, 1, 1] with a delta for each axis, got {delta}",
                self.frequencies().axis_count()
            ),
        };
        let beyond_cache = match (self.shared.unpinned(), lengths) {
            (None, _) => None,
            (Some(by_length), Lengths::One(length)) => by_length.beyond_cache(vec![(1, length)]),
            (Some(_), _) => bail!(
                "rope: this model's frequencies depend on the sequence length, so `shift` needs the \
                 length that the keys were rotated for: pass `Delta::from(delta).with_seq_len(length)`, \
                 or use an embedding from `pinned`"
            ),
        };
        let angles = beyond_cache.map_or_else(|| self.shared.angles.clone(), |(angles, _)| angles);
        let rotation = self.compute(angles, ids, 1.0)?;
        Ok(match moves_all_alike {
            true => rotation.broadcast(),
            false => rotation,
        })
    }

    /// Names the frequencies that a sequence of this length gets. Cached keys may be shared only
    /// by requests whose keys are equal, so a prefix cache has to hash it with the tokens.
    pub fn frequency_key(&self, seq_len: usize) -> FrequencyKey {
        let by_length = self.shared.by_length.as_ref();
        FrequencyKey(by_length.map_or(0, |x| x.spec.regime(x.pinned.unwrap_or(seq_len))))
    }

    /// Whether sequences of these two lengths have different [keys](Self::frequency_key).
    pub fn frequencies_differ(&self, seq_len: usize, other_seq_len: usize) -> bool {
        self.frequency_key(seq_len) != self.frequency_key(other_seq_len)
    }

    /// The frequencies of a short sequence, or of the pinned length. Only under `dynamic`,
    /// `longrope` and `stepped_ntk` do other lengths have others.
    pub fn frequencies(&self) -> &Frequencies {
        &self.shared.frequencies
    }

    /// What the rotated channels are multiplied by, at the same lengths as
    /// [`frequencies`](Self::frequencies).
    pub fn attention_factor(&self) -> f64 {
        self.frequencies().attention_factor()
    }

    /// The size of the last dimension of q and k.
    pub fn head_dim(&self) -> usize {
        self.shared.channels.head_dim
    }

    /// The device that q and k must be on.
    pub fn device(&self) -> &Device {
        self.shared.cache.device()
    }

    fn sharing(shared: Shared, layout: ExpectedLayout) -> Self {
        let shared = Arc::new(shared);
        Self { shared, layout }
    }

    #[inline]
    fn read(&self, positions: &Positions) -> Result<PositionIds> {
        let (got, wanted) = (positions.axes(), self.frequencies().axis_count());
        if got != wanted && !(got == 1 && self.frequencies().accepts_one_axis()) {
            let hint = match got {
                1 => "; ids of [axes, tokens] need a batch dimension, which `unsqueeze(1)` adds",
                _ => "",
            };
            bail!(
                "rope: position ids must be [axes, batch, tokens] with axes = {wanted} for this \
                 embedding, got positions with axes = {got}{hint}"
            )
        }
        positions.read()
    }

    #[inline]
    fn rotation(&self, ids: PositionIds, lengths: Lengths) -> Result<Rotation> {
        let shared = &*self.shared;
        lengths.check_coverage(&ids)?;
        if let Some(by_length) = shared.unpinned()
            && let requests = lengths.requests(&ids, &by_length.spec)?
            && let Some((angles, factor)) = by_length.beyond_cache(requests)
        {
            return self.compute(angles, ids, factor);
        }
        match ids {
            PositionIds::Range { start, tokens }
                if start as usize + tokens <= shared.cached_rows() =>
            {
                Ok(self.cached(start as usize, tokens, self.attention_factor()))
            }
            _ => self.compute(shared.angles.clone(), ids, self.attention_factor()),
        }
    }

    /// What a layer without RoPE has in place of a rotation.
    fn unrotated(&self) -> Rotation {
        self.cached(0, 1, 1.0).unrotated()
    }

    #[inline]
    fn cached(&self, first: usize, tokens: usize, factor: f64) -> Rotation {
        let Shared { angles, cache, .. } = &*self.shared;
        let start = first as i64;
        let ids = PositionIds::Range { start, tokens };
        self.with_rows(
            cache.clone(),
            first..first + tokens,
            angles.clone(),
            ids,
            factor,
        )
    }

    fn compute(&self, angles: Arc<Angles>, ids: PositionIds, factor: f64) -> Result<Rotation> {
        let ids = ids.upload(self.device())?;
        let table = ops::table(&angles, &ids, DType::F32, self.device())?;
        let rows = 0..table.dims()[2];
        Ok(self.with_rows(table, rows, angles, ids, factor))
    }

    #[inline]
    fn with_rows(
        &self,
        table: Tensor,
        rows: Range<usize>,
        angles: Arc<Angles>,
        ids: PositionIds,
        factor: f64,
    ) -> Rotation {
        let device = self.device().clone();
        let source = RowSource::Positions {
            angles,
            ids,
            device,
        };
        Rotation::new(self.rotary(rows, factor), table, source)
    }

    #[inline]
    fn rotary(&self, rows: Range<usize>, factor: f64) -> Rotary {
        Rotary {
            channels: self.shared.channels,
            layout: self.layout.get(),
            window: Window::Tokens {
                first: rows.start,
                count: rows.len(),
            },
            cos_scale: factor,
            sin_scale: factor * self.shared.sign,
        }
    }
}
