//! The cos/sin rows of one forward pass, and the ways to apply them.

use std::sync::{Arc, OnceLock};

use candle_core::{DType, Result, Tensor, bail};

use crate::ops::{self, Angles, Channels, Ids, Job, Turn, Window};
use crate::{HeadLayout, Operand, Pairing};

/// The most cosines in a table of the caller's own. A broadcast view could claim any number.
const MAX_OWN_ANGLES: usize = 1 << 30;

/// The rotation of one forward pass: make it once with
/// [`RotaryEmbedding::at`](crate::RotaryEmbedding::at), and apply it in every layer.
///
/// q and k may be f32, bf16, f16 or f64, with any strides and different numbers of heads. Channels
/// that do not turn keep their bits. Every method is one pass over memory and, on a GPU, one
/// launch. After an error, no tensor has changed.
///
/// ```
/// # use candle_core::{DType, Device, Tensor};
/// # use candle_rope::{RopeConfig, RotaryEmbedding};
/// # let config = RopeConfig::from_json(r#"{"head_dim": 64}"#)?;
/// # let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
/// let q = Tensor::ones((1, 8, 5, 64), DType::BF16, &Device::Cpu)?;
/// let k = Tensor::ones((1, 2, 5, 64), DType::BF16, &Device::Cpu)?;
///
/// let rotation = rope.at(100..105)?;
/// let (q, k) = rotation.apply(&q, &k)?;
/// assert_eq!((q.dims(), k.dims()), (&[1, 8, 5, 64][..], &[1, 2, 5, 64][..]));
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rotation {
    turn: Turn,
    /// f32 `[2, batch or 1, rows, pairs]`; often the embedding's whole cache.
    table: Tensor,
    /// The same rows in f64, from row 0, made when the first f64 input comes.
    table_f64: OnceLock<Tensor>,
    /// Absent when the rows are the caller's own.
    source: Option<Source>,
}

/// What an embedding made a rotation's rows from.
#[derive(Clone, Debug)]
pub(crate) struct Source {
    pub angles: Arc<Angles>,
    pub ids: Ids,
    /// The embedding's cache if the rows are not part of it, since no call may write there either.
    pub other_cache: Option<Tensor>,
}

impl Source {
    /// What only a rotation with rows of its own can get wrong.
    fn check(&self, cache: &Tensor, jobs: &[Job], layout: HeadLayout) -> Result<()> {
        if let (2.., Some(first)) = (self.angles.axis_count, jobs.first()) {
            let [batch, _] = ops::counts(first, layout)?;
            self.ids.check_batch(&self.angles, batch)?;
        }
        ops::protect_cache(cache, jobs)
    }
}

impl Rotation {
    pub(crate) fn new(turn: Turn, table: Tensor, source: Option<Source>) -> Self {
        Self {
            turn,
            table,
            table_f64: OnceLock::new(),
            source,
        }
    }

    /// Turns every token by the table's one row.
    pub(crate) fn broadcast(mut self) -> Self {
        self.turn.window = Window::Broadcast;
        self
    }

    /// A rotation by your own angles, for a scheme that this crate lacks.
    ///
    /// `cos` and `sin` are `[tokens, pairs]` or `[batch, tokens, pairs]`, with one column for each
    /// pair, not the two that transformers keeps. The first `2 * pairs` of `head_dim` channels
    /// turn. The values are copied, and must be finite, which is checked on the CPU.
    /// [`inverse`](Self::inverse) needs `cos² + sin² = 1`.
    ///
    /// Angles that are `Var`s, or are computed from one, get gradients. Such a rotation runs as
    /// several of Candle's own ops and takes no [`Destination`](crate::Destination). Make it again
    /// after each step of the optimizer.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_rope::{Pairing, Rotation};
    /// let quarter_turn = Tensor::new(&[[std::f32::consts::FRAC_PI_2]], &Device::Cpu)?;
    /// let (cos, sin) = (quarter_turn.cos()?, quarter_turn.sin()?);
    /// let rotation = Rotation::from_cos_sin(&cos, &sin, 2, Pairing::Interleaved)?;
    ///
    /// let x = Tensor::new(&[[[[1f32, 0.]]]], &Device::Cpu)?;
    /// let turned = rotation.apply_one(&x)?.flatten_all()?.round()?;
    /// assert_eq!(turned.to_vec1::<f32>()?, [0., 1.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn from_cos_sin(
        cos: &Tensor,
        sin: &Tensor,
        head_dim: usize,
        pairing: Pairing,
    ) -> Result<Self> {
        let (batch, tokens, pairs) = match *cos.dims() {
            [tokens, pairs] => (1, tokens, pairs),
            [batch, tokens, pairs] => (batch, tokens, pairs),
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
        if pairing == Pairing::HalfSplitPerAxis {
            bail!(
                "rope: cos and sin name no axes, so pairing must be HalfSplit or Interleaved, got \
                 {pairing:?}; use `RotaryEmbedding::from_frequencies`"
            )
        }
        let turn = Turn {
            channels: channels(head_dim, 0, pairs, pairing, 1)?,
            layout: HeadLayout::default(),
            window: Window::Tokens {
                first: 0,
                count: tokens,
            },
            cos_scale: 1.0,
            sin_scale: 1.0,
        };
        let given = Tensor::stack(&[cos, sin], 0)?.reshape((2, batch, tokens, pairs))?;
        let table = given.to_dtype(DType::F32)?;
        if table.device().is_cpu() {
            let values = table.flatten_all()?.to_vec1::<f32>()?;
            if let Some(value) = values.iter().find(|value| !value.is_finite()) {
                bail!("rope: cos and sin must be finite, got {value}")
            }
        }
        let mut rotation = Self::new(turn, table, None);
        if given.dtype() == DType::F64 {
            rotation.table_f64 = given.into();
        }
        Ok(rotation)
    }

    /// The same rotation, for tensors whose dimensions come in this order.
    #[must_use]
    pub fn with_layout(mut self, layout: HeadLayout) -> Self {
        self.turn.layout = layout;
        self
    }

    /// The rotation that undoes this one, attention factor included.
    #[must_use]
    pub fn inverse(&self) -> Self {
        let mut inverse = self.clone();
        inverse.turn.cos_scale = 1.0 / self.turn.cos_scale;
        inverse.turn.sin_scale = -1.0 / self.turn.sin_scale;
        inverse
    }

    /// The cosines and sines that this rotation applies, for a kernel of your own.
    ///
    /// They include the attention factor and the direction of the turn. Each is a new contiguous
    /// `[tokens, pairs]` in `dtype`, or `[batch, tokens, pairs]` where each row of a batch has its
    /// own positions, as `candle_nn::rotary_emb` takes them. A [`shift`](crate::RotaryEmbedding::shift)
    /// by one number has one row, which serves every token.
    ///
    /// Your kernel still has to join the model's [`Pairing`], on the channels that the model turns.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{RopeConfig, RotaryEmbedding};
    /// # let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 64}"#)?, &Device::Cpu)?;
    /// let q = Tensor::ones((1, 8, 5, 64), DType::F32, &Device::Cpu)?;
    /// let (cos, sin) = rope.at(100..105)?.cos_sin(q.dtype())?;
    /// let q = candle_nn::rotary_emb::rope(&q, &cos, &sin)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn cos_sin(&self, dtype: DType) -> Result<(Tensor, Tensor)> {
        if !matches!(dtype, DType::F32 | DType::BF16 | DType::F16 | DType::F64) {
            bail!("rope: the dtype of cos and sin must be f32, bf16, f16 or f64, got {dtype:?}")
        }
        let (turn, table) = self.table_for(dtype)?;
        let rows = turn.window.rows();
        let table = table.narrow(2, rows.start, rows.len())?.squeeze(1)?;
        // The product is a copy even for a scale of 1, so the caller holds no view of the cache.
        let scaled = |index, scale: f64| (table.get(index)? * scale)?.to_dtype(dtype);
        Ok((scaled(0, turn.cos_scale)?, scaled(1, turn.sin_scale)?))
    }

    /// Does everything between the projections and attention: norms, rotates and stores one to three
    /// tensors, in one pass over memory and one launch on a GPU.
    ///
    /// The operands have one dtype, batch size and token count, and are in this rotation's
    /// [`HeadLayout`] or are [flat](Operand::with_heads). Each gives back its new tensor, or else
    /// the tensor of its [`Destination`](crate::Destination).
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// use candle_rope::{Destination, HeadNorm, Operand};
    /// # use candle_rope::{RopeConfig, RotaryEmbedding};
    /// # let device = Device::Cpu;
    /// # let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 64}"#)?, &device)?;
    /// # let projection = |heads: usize| Tensor::ones((1, 5, heads * 64), DType::BF16, &device);
    /// # let (q, k, v) = (projection(8)?, projection(2)?, projection(2)?);
    /// # let weight = || Tensor::ones(64, DType::BF16, &device);
    /// # let (q_weight, k_weight) = (weight()?, weight()?);
    /// # let cache = || Tensor::zeros((1, 2, 4096, 64), DType::BF16, &device);
    /// # let (keys, values) = (cache()?, cache()?);
    ///
    /// // Once, when the model is loaded.
    /// let q_norm = HeadNorm::rms(&q_weight, 1e-6)?;
    /// let k_norm = HeadNorm::rms(&k_weight, 1e-6)?;
    ///
    /// // Once in each forward pass, here for 5 tokens that follow 100 others.
    /// let rotation = rope.at(100..105)?;
    ///
    /// // In each layer, on the projections' outputs. q comes back as [1, 8, 5, 64].
    /// let (to_keys, to_values) = (Destination::at(&keys, 100), Destination::at(&values, 100));
    /// let [q, _, _] = rotation.run([
    ///     Operand::rotated(&q).with_heads(8).with_norm(&q_norm),
    ///     Operand::rotated(&k).with_heads(2).with_norm(&k_norm).to(to_keys),
    ///     Operand::copied(&v).with_heads(2).to(to_values),
    /// ])?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[inline(always)]
    pub fn run<const N: usize>(&self, operands: [Operand; N]) -> Result<[Tensor; N]> {
        let mut jobs = operands.map(|operand| operand.0);
        for (job, name) in jobs.iter_mut().zip(["operand 0", "operand 1", "operand 2"]) {
            job.name = name;
        }
        self.run_jobs(jobs)
    }

    /// Rotates q and k into new contiguous tensors. Gradients flow back through it.
    pub fn apply(&self, q: &Tensor, k: &Tensor) -> Result<(Tensor, Tensor)> {
        Ok(self
            .run_jobs([Job::rotated("q", q), Job::rotated("k", k)])?
            .into())
    }

    /// [`apply`](Self::apply) for one tensor.
    pub fn apply_one(&self, x: &Tensor) -> Result<Tensor> {
        let [x] = self.run_jobs([Job::rotated("x", x)])?;
        Ok(x)
    }

    /// Rotates q and k where they are, and makes no new tensor.
    ///
    /// They may be views of one buffer, such as a packed QKV projection, whose other elements are
    /// left alone. Every tensor that shares their storage sees the change. Views that overlap each
    /// other or themselves, and tensors tracked for gradients, are refused.
    ///
    /// Do not rotate a tensor that a graph has saved for its backward pass, or `var.detach()`: that
    /// corrupts gradients, and cannot be detected. On Metal, `x.copy()` shares the memory of `x`, so
    /// rotating it changes `x` too; `x.force_contiguous()` is a real copy.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{HeadLayout, RopeConfig, RotaryEmbedding};
    /// # let config = RopeConfig::from_json(r#"{"head_dim": 64}"#)?;
    /// # let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
    /// // 5 tokens, each with 8 heads of q, 2 of k and 2 of v.
    /// let qkv = Tensor::ones((5, 12, 64), DType::F32, &Device::Cpu)?;
    /// let (q, k) = (qkv.narrow(1, 0, 8)?, qkv.narrow(1, 8, 2)?);
    /// let rotation = rope.at(0..5)?.with_layout(HeadLayout::TokensFirst);
    /// rotation.apply_in_place(&q, &k)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn apply_in_place(&self, q: &Tensor, k: &Tensor) -> Result<()> {
        self.write([Job::rotated("q", q).to(q), Job::rotated("k", k).to(k)])
    }

    /// [`apply_in_place`](Self::apply_in_place) for one tensor.
    pub fn apply_one_in_place(&self, x: &Tensor) -> Result<()> {
        self.apply_one_into(x, x)
    }

    /// Returns rotated q, and writes rotated k straight into `k_destination`, with no temporary.
    ///
    /// `k_destination` has k's shape, and is usually a narrowed view of a KV cache. The
    /// rules of [`Destination`](crate::Destination) hold for it.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{RopeConfig, RotaryEmbedding};
    /// # let config = RopeConfig::from_json(r#"{"head_dim": 64}"#)?;
    /// # let rope = RotaryEmbedding::new(&config, &Device::Cpu)?;
    /// # let q = Tensor::ones((1, 8, 5, 64), DType::F32, &Device::Cpu)?;
    /// # let k = Tensor::ones((1, 2, 5, 64), DType::F32, &Device::Cpu)?;
    /// let keys = Tensor::zeros((1, 2, 4096, 64), DType::F32, &Device::Cpu)?;
    /// let q = rope.at(100..105)?.apply_into(&q, &k, &keys.narrow(2, 100, 5)?)?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn apply_into(&self, q: &Tensor, k: &Tensor, k_destination: &Tensor) -> Result<Tensor> {
        let [q, _] =
            self.run_jobs([Job::rotated("q", q), Job::rotated("k", k).to(k_destination)])?;
        Ok(q)
    }

    /// Writes rotated `x` into `destination`, under the rules of [`apply_into`](Self::apply_into).
    pub fn apply_one_into(&self, x: &Tensor, destination: &Tensor) -> Result<()> {
        self.write([Job::rotated("x", x).to(destination)])
    }

    #[inline(always)]
    fn run_jobs<const N: usize>(&self, jobs: [Job; N]) -> Result<[Tensor; N]> {
        let (turn, table) = self.prepare(&jobs)?;
        ops::rotate(&turn, table, jobs)
    }

    fn write<const N: usize>(&self, jobs: [Job; N]) -> Result<()> {
        let (turn, table) = self.prepare(&jobs)?;
        ops::write(&turn, table, jobs)
    }

    /// Guards the embedding's cache from these jobs, and picks the table for their dtype.
    #[inline]
    fn prepare(&self, jobs: &[Job]) -> Result<(Turn, &Tensor)> {
        if let Some(source) = &self.source
            && let Some(cache) = &source.other_cache
        {
            source.check(cache, jobs, self.turn.layout)?;
        }
        self.table_for(jobs.first().map_or(DType::F32, |job| job.src.dtype()))
    }

    #[inline]
    fn table_for(&self, dtype: DType) -> Result<(Turn, &Tensor)> {
        let mut turn = self.turn;
        if dtype != DType::F64 {
            return Ok((turn, &self.table));
        }
        if let Window::Tokens { first, .. } = &mut turn.window {
            *first = 0;
        }
        Ok((turn, self.table_f64()?))
    }

    fn table_f64(&self) -> Result<&Tensor> {
        if let Some(table) = self.table_f64.get() {
            return Ok(table);
        }
        let table = match &self.source {
            Some(Source { angles, ids, .. }) => {
                ops::table(angles, ids, DType::F64, self.table.device())?
            }
            None => self.table.to_dtype(DType::F64)?,
        };
        ops::share_with_threads(table.device())?;
        Ok(self.table_f64.get_or_init(|| table))
    }
}

/// Refuses a table of the caller's own that is too large to copy.
pub(crate) fn check_angle_count(cos: &Tensor) -> Result<()> {
    let dims = cos.dims();
    if dims.iter().copied().fold(1, usize::saturating_mul) > MAX_OWN_ANGLES {
        bail!("rope: cos must have at most {MAX_OWN_ANGLES} entries, got {dims:?}")
    }
    Ok(())
}

/// Says in the op's terms which channels a pairing joins.
pub(crate) fn channels(
    head_dim: usize,
    start: usize,
    pairs: usize,
    pairing: Pairing,
    axes: usize,
) -> Result<Channels> {
    let block_pairs = match pairing {
        Pairing::HalfSplit => pairs,
        Pairing::Interleaved => 1,
        Pairing::HalfSplitPerAxis if pairs.is_multiple_of(axes) => pairs / axes,
        Pairing::HalfSplitPerAxis => bail!(
            "rope: {pairing:?} needs as many pairs for each of the {axes} axes, got {pairs} in all"
        ),
    };
    let channels = Channels {
        head_dim,
        start,
        pairs,
        block_pairs,
    };
    channels.check()?;
    Ok(channels)
}
