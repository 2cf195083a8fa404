//! Owns the cos/sin cache, and turns positions into a [`Rotation`].

use std::sync::{Arc, Mutex, PoisonError};

use candle_core::{DType, Device, Result, Tensor, bail};

use crate::frequencies::Spec;
use crate::ops::{self, Angles, Channels, Ids, Turn, Window};
use crate::place::Distance;
use crate::rotation::channels;
use crate::{Delta, Frequencies, HeadLayout, Pairing, Positions, RopeConfig, Rotation};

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

#[derive(Debug)]
struct Shared {
    channels: Channels,
    sign: f64,
    frequencies: Frequencies,
    angles: Arc<Angles>,
    /// `[2, 1, rows, pairs]`, of which `cos` and `sin` are views.
    cache: Tensor,
    cos: Tensor,
    sin: Tensor,
    by_length: Option<ByLength>,
}

/// What `dynamic` and `longrope` need past the lengths that the cache is right for.
#[derive(Debug)]
struct ByLength {
    spec: Spec,
    /// In bytes, for the cache of a pinned length.
    budget: usize,
    /// The last regime with its angles and attention factor, since every layer asks for the same.
    /// It saves time and changes no result.
    memo: Mutex<Option<(usize, Arc<Angles>, f64)>>,
}

impl RotaryEmbedding {
    /// The embedding that `config` describes.
    ///
    /// A config whose layers rotate differently is an error here, and goes to
    /// [`LayerEmbeddings`](crate::LayerEmbeddings).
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
        shared.by_length = spec.depends_on_length().then(|| ByLength {
            spec: spec.clone(),
            budget,
            memo: Mutex::new(None),
        });
        Ok(shared.into_embedding())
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
        Ok(Shared::new(channels, 1.0, frequencies, rows, device)?.into_embedding())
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
        let shared = Shared::new(
            *channels,
            *sign,
            spec.frequencies(seq_len),
            seq_len.min(rows_within(*budget, channels.pairs)),
            self.device(),
        )?;
        Ok(shared.into_embedding().with_layout(self.layout))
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
        let tokens = ops::token_count("q", q, self.layout)?;
        self.at(positions.into().counting(tokens)?)?.apply(q, k)
    }

    /// The rotation of tokens at these [`Positions`], to apply in every layer of a forward pass.
    ///
    /// A range inside the cache costs nothing. Anything else is one small kernel, which reads the
    /// ids now. Only f64 inputs read them again, on first use, so keep them unchanged until then.
    pub fn at<'a>(&self, positions: impl Into<Positions<'a>>) -> Result<Rotation> {
        let (shared, positions) = (&*self.shared, positions.into());
        let ids = self.check(&positions)?;
        if let Some(by_length) = &shared.by_length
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
                let turn = self.turn(window, factor);
                Ok(Rotation::new(
                    turn,
                    shared.cache.clone(),
                    Some((angles, ids)),
                ))
            }
            _ => self.compute(angles, ids, factor),
        }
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
        if self.shared.by_length.is_some() {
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
                let table = ops::rows(&angles, &ids, DType::F32, self.device())?;
                Ok(Rotation::new(
                    self.turn(Window::Broadcast, 1.0),
                    table,
                    Some((angles, ids)),
                ))
            }
        }
    }

    /// Whether sequences of these two lengths rotate differently, so that keys cached at one are
    /// stale at the other. Only `dynamic` and `longrope` ever do, and not when pinned.
    pub fn frequencies_differ(&self, seq_len: usize, other_seq_len: usize) -> bool {
        let spec = self
            .shared
            .by_length
            .as_ref()
            .map(|by_length| &by_length.spec);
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

    /// The cached `cos(position * frequency)`, as f32 `[positions, pairs]`, without the attention
    /// factor. Axial RoPE has no use for a cache, and holds position 0 alone.
    pub fn cos(&self) -> &Tensor {
        &self.shared.cos
    }

    /// The cached sines, laid out as [`cos`](Self::cos) is. They are not negated for a model that
    /// turns the other way.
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

    fn check(&self, positions: &Positions) -> Result<Ids> {
        let (got, wanted) = (positions.axes(), self.frequencies().axis_count());
        if got != wanted && !(got == 1 && self.frequencies().accepts_one_axis()) {
            bail!(
                "rope: position ids must be [axes, batch, tokens] with axes = {wanted} for this \
                 embedding, got positions with axes = {got}"
            )
        }
        positions.to_ids(self.device())
    }

    fn compute(&self, angles: Arc<Angles>, ids: Ids, factor: f64) -> Result<Rotation> {
        let table = ops::rows(&angles, &ids, DType::F32, self.device())?;
        let window = Window::Tokens {
            first: 0,
            count: table.dims()[2],
        };
        Ok(Rotation::new(
            self.turn(window, factor),
            table,
            Some((angles, ids)),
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

impl Shared {
    fn into_embedding(self) -> RotaryEmbedding {
        RotaryEmbedding {
            shared: Arc::new(self),
            layout: HeadLayout::default(),
        }
    }

    fn new(
        channels: Channels,
        sign: f64,
        frequencies: Frequencies,
        wanted_rows: usize,
        device: &Device,
    ) -> Result<Self> {
        let rows = if frequencies.accepts_one_axis() {
            wanted_rows
        } else {
            0
        };
        let angles = angles(&frequencies);
        let ids = Ids::Range {
            start: 0,
            tokens: rows.max(1),
        };
        let cache = ops::rows(&angles, &ids, DType::F32, device)?;
        // Other threads may use other streams, and must find the cache finished.
        device.synchronize()?;
        Ok(Self {
            channels,
            sign,
            frequencies,
            angles,
            cos: cache.get(0)?.get(0)?,
            sin: cache.get(1)?.get(0)?,
            cache,
            by_length: None,
        })
    }
}

impl ByLength {
    /// The angles and attention factor at this length, unless they are the cache's.
    fn beyond_cache(&self, seq_len: usize) -> Option<(Arc<Angles>, f64)> {
        let regime = self.spec.regime(seq_len);
        if regime == 0 {
            return None;
        }
        let mut memo = self.memo.lock().unwrap_or_else(PoisonError::into_inner);
        memo.take_if(|(remembered, ..)| *remembered != regime);
        let (_, angles, factor) = memo.get_or_insert_with(|| {
            let frequencies = self.spec.frequencies(seq_len);
            (regime, angles(&frequencies), frequencies.attention_factor())
        });
        Some((angles.clone(), *factor))
    }
}

fn rows_within(bytes: usize, pairs: usize) -> usize {
    bytes / (2 * size_of::<f32>()) / pairs
}

fn angles(frequencies: &Frequencies) -> Arc<Angles> {
    Arc::new(Angles::new(frequencies.inv_freq(), frequencies.axes()))
}
