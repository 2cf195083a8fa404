//! Owns the cos/sin cache, and turns positions into a [`Rotation`].

mod layers;
mod positions;
mod shared;

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::ops::{self, Angles, Ids, Job, Turn, Window};
use crate::rotation::{Source, channels};
use crate::{Frequencies, HeadLayout, Pairing, RopeConfig, Rotation};
pub use layers::LayerEmbeddings;
use positions::Distance;
pub use positions::{Delta, Positions};
use shared::{ByLength, Shared, rows_within};

/// The most that a cache takes. Rows past it are made when they are asked for.
pub(crate) const CACHE_BYTES: usize = 16 << 20;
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
    layout: HeadLayout,
}

impl RotaryEmbedding {
    /// The embedding that `config` describes.
    ///
    /// A config whose layers rotate differently is an error here. **One that leaves some layers
    /// unrotated, as SmolLM3 and Llama 4 do, is accepted**, and using this embedding in those layers
    /// is silently wrong. [`LayerEmbeddings`](crate::LayerEmbeddings) serves both kinds of model.
    pub fn new(config: &RopeConfig, device: &Device) -> Result<Self> {
        Self::within(CACHE_BYTES, config, device)
    }

    /// The embedding of `config`, whose cache takes at most `budget` bytes, even when pinned.
    pub(crate) fn within(budget: usize, config: &RopeConfig, device: &Device) -> Result<Self> {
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
            .then(|| ByLength::new(spec, budget, false));
        Ok(Self::sharing(shared))
    }

    /// An embedding from your own frequencies and axes, for a scheme that this crate lacks.
    ///
    /// The first two channels for each frequency turn, and the rest of `head_dim` pass through.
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
        Shared::new(channels, 1.0, frequencies, rows, device).map(Self::sharing)
    }

    /// The same embedding, for tensors whose dimensions come in this order.
    #[must_use]
    pub fn with_layout(mut self, layout: HeadLayout) -> Self {
        self.layout = layout;
        self
    }

    /// An embedding that uses the frequencies of `seq_len` tokens at every length.
    ///
    /// Under `dynamic` and `longrope`, this keeps cached keys valid and the requests of a batch
    /// independent, at the price of scaling short sequences too. Other types are unchanged.
    /// Pinning again replaces the length.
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
        shared.by_length = Some(ByLength::new(spec, *budget, true));
        Ok(Self::sharing(shared).with_layout(self.layout))
    }

    /// Rotates q and k into new tensors: [`at`](Self::at), then [`Rotation::apply`].
    ///
    /// Here `positions` may also be a bare offset, the position of the first token.
    pub fn apply<'a>(
        &self,
        q: &Tensor,
        k: &Tensor,
        positions: impl Into<Positions<'a>>,
    ) -> Result<(Tensor, Tensor)> {
        let job = Job::rotated("q", q);
        let [batch, tokens] = ops::counts(&job, self.layout)?;
        let positions = positions.into().counting(tokens)?;
        let ids = self.check(&positions)?;
        // Before the rows are made, which for a wrong count could take gigabytes.
        if let Some(counts) = ids.counts() {
            ids.check_batch(&self.shared.angles, batch)?;
            ops::check_positions(&job, self.layout, counts)?;
        }
        self.rotation(&positions, ids)?.apply(q, k)
    }

    /// The rotation of tokens at these [`Positions`], to apply in every layer of a forward pass.
    ///
    /// A range inside the cache costs nothing. Anything else is one small kernel, which reads the
    /// ids now. Only f64 inputs read them again, on first use, so keep them unchanged until then.
    pub fn at<'a>(&self, positions: impl Into<Positions<'a>>) -> Result<Rotation> {
        let positions = positions.into();
        self.rotation(&positions, self.check(&positions)?)
    }

    /// The rotation that moves keys, already rotated, by `delta` positions.
    ///
    /// It does not apply the attention factor again. `dynamic` and `longrope` must be
    /// [pinned](Self::pinned), since keys do not say which frequencies they were rotated with.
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
        if self.shared.unpinned().is_some() {
            bail!(
                "rope: `shift` needs fixed frequencies, but under rope_type dynamic or longrope \
                 they depend on the sequence length; use an embedding from `pinned`"
            )
        }
        let angles = self.shared.angles.clone();
        match delta.into().0 {
            Distance::PerToken(deltas) => self.compute(angles, self.check(&deltas.into())?, 1.0),
            Distance::Uniform(start) => {
                let ids = Ids::Range { start, tokens: 1 };
                self.compute(angles, ids, 1.0).map(Rotation::broadcast)
            }
        }
    }

    /// Whether sequences of these two lengths rotate differently, so that keys cached at one are
    /// stale at the other. Only `dynamic` and `longrope` ever do, and not when pinned.
    pub fn frequencies_differ(&self, seq_len: usize, other_seq_len: usize) -> bool {
        let spec = self.shared.unpinned().map(|by_length| &by_length.spec);
        spec.is_some_and(|spec| spec.regime(seq_len) != spec.regime(other_seq_len))
    }

    /// The frequencies that the cache holds: under `dynamic` and `longrope`, those of a short
    /// sequence, or of the pinned length.
    pub fn frequencies(&self) -> &Frequencies {
        &self.shared.frequencies
    }

    /// What the rotated channels are multiplied by, at the same lengths as
    /// [`frequencies`](Self::frequencies).
    pub fn attention_factor(&self) -> f64 {
        self.frequencies().attention_factor()
    }

    /// The cached `cos(position * frequency)`, as f32 `[positions, pairs]`. Axial RoPE has no use
    /// for a cache, and holds position 0 alone.
    ///
    /// **These are not the angles for a kernel of your own.** They lack the attention factor, which
    /// YaRN and LongRoPE have, and the sign, and under `dynamic` and `longrope` they suit only a
    /// short sequence. [`Rotation::cos_sin`] has all of that.
    ///
    /// This is a view of the cache that rotations read, so nothing may write into it.
    pub fn cos(&self) -> &Tensor {
        &self.shared.cos
    }

    /// The cached sines, laid out as [`cos`](Self::cos) is.
    ///
    /// **They lack the attention factor, and are not negated for a model that turns the other way.**
    /// A kernel of your own needs [`Rotation::cos_sin`].
    pub fn sin(&self) -> &Tensor {
        &self.shared.sin
    }

    /// The size of the last dimension of q and k.
    pub fn head_dim(&self) -> usize {
        self.shared.channels.head_dim
    }

    /// The device that q and k must be on.
    pub fn device(&self) -> &Device {
        self.shared.cache.device()
    }

    fn sharing(shared: Shared) -> Self {
        Self {
            shared: Arc::new(shared),
            layout: HeadLayout::default(),
        }
    }

    fn check(&self, positions: &Positions) -> Result<Ids> {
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
        positions.to_ids(self.device())
    }

    fn rotation(&self, positions: &Positions, ids: Ids) -> Result<Rotation> {
        let shared = &*self.shared;
        if let Some(by_length) = shared.unpinned()
            && let Some((angles, factor)) = by_length.beyond_cache(positions.seq_len()?)
        {
            return self.compute(angles, ids, factor);
        }
        let (angles, factor) = (shared.angles.clone(), self.attention_factor());
        match ids {
            Ids::Range { start, tokens } if start as usize + tokens <= shared.cos.dims()[0] => {
                let window = Window::Tokens {
                    first: start as usize,
                    count: tokens,
                };
                let source = Source {
                    angles,
                    ids,
                    other_cache: None,
                };
                let turn = self.turn(window, factor);
                Ok(Rotation::new(turn, shared.cache.clone(), Some(source)))
            }
            _ => self.compute(angles, ids, factor),
        }
    }

    fn compute(&self, angles: Arc<Angles>, ids: Ids, factor: f64) -> Result<Rotation> {
        let table = ops::table(&angles, &ids, DType::F32, self.device())?;
        let window = Window::Tokens {
            first: 0,
            count: table.dims()[2],
        };
        let source = Source {
            angles,
            ids,
            other_cache: Some(self.shared.cache.clone()),
        };
        Ok(Rotation::new(
            self.turn(window, factor),
            table,
            Some(source),
        ))
    }

    fn turn(&self, window: Window, factor: f64) -> Turn {
        Turn {
            channels: self.shared.channels,
            layout: self.layout,
            window,
            cos_scale: factor,
            sin_scale: factor * self.shared.sign,
        }
    }
}
