//! The cos/sin rows of one forward pass, and the ways to apply them.

mod rows;

use std::borrow::Cow;

use candle_core::{DType, Result, Tensor, bail};

use crate::ops::{self, Channels, Job, Rotary, Window};
use crate::{Destination, HeadLayout, Operand, Pairing};
use rows::Rows;
pub(crate) use rows::{RowSource, check_angle_count};

/// The rotation of one forward pass: make it once with
/// [`RotaryEmbedding::at`](crate::RotaryEmbedding::at), and apply it in every layer.
///
/// q and k may be f32, bf16, f16 or f64, with any strides and different numbers of heads. Channels
/// that do not rotate keep their bits. Every method is one pass over memory and, on a GPU, one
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
    rotary: Rotary,
    rows: Rows,
    /// False for a layer without RoPE, whose operands are all normed and stored but not rotated.
    rotates: bool,
}

impl Rotation {
    pub(crate) fn new(rotary: Rotary, table: Tensor, source: RowSource) -> Self {
        Self {
            rotary,
            rows: Rows::new(Some(table), source),
            rotates: true,
        }
    }

    /// Rotates every token by the table's first row.
    pub(crate) fn broadcast(mut self) -> Self {
        self.rotary.window = Window::Broadcast;
        self
    }

    /// Stands for a layer without RoPE. The first row must be that of position 0, with no factor.
    pub(crate) fn unrotated(mut self) -> Self {
        self.rotates = false;
        self.broadcast()
    }

    /// A rotation by your own angles, for a scheme that this crate lacks.
    ///
    /// `cos` and `sin` are `[tokens, pairs]` or `[batch, tokens, pairs]`, with one column for each
    /// pair, not the two that transformers keeps. The first `2 * pairs` of `head_dim` channels
    /// rotate. The values must be finite, which is checked on the CPU. They may include an attention
    /// factor.
    ///
    /// Angles that are `Var`s, or are computed from one, get gradients, and such a rotation takes no
    /// [`Destination`]. Each call reads them as they are then, so it follows a `Var` or a view of one
    /// through the optimizer's steps. Any other angles are copied.
    ///
    /// ```
    /// # use candle_core::{Device, Tensor};
    /// # use candle_rope::{Pairing, Rotation};
    /// let quarter_turn = Tensor::new(&[[std::f32::consts::FRAC_PI_2]], &Device::Cpu)?;
    /// let (cos, sin) = (quarter_turn.cos()?, quarter_turn.sin()?);
    /// let rotation = Rotation::from_cos_sin(&cos, &sin, 2, Pairing::Interleaved)?;
    ///
    /// let x = Tensor::new(&[[[[1f32, 0.]]]], &Device::Cpu)?;
    /// let rotated = rotation.apply_one(&x)?.flatten_all()?.round()?;
    /// assert_eq!(rotated.to_vec1::<f32>()?, [0., 1.]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn from_cos_sin(
        cos: &Tensor,
        sin: &Tensor,
        head_dim: usize,
        pairing: Pairing,
    ) -> Result<Self> {
        let (rows, [tokens, pairs]) = Rows::given(cos, sin)?;
        if pairing == Pairing::HalfSplitPerAxis {
            bail!(
                "rope: cos and sin name no axes, so pairing must be HalfSplit or Interleaved, got \
                 {pairing:?}; use `RotaryEmbedding::from_frequencies`"
            )
        }
        let rotary = Rotary {
            channels: channels(head_dim, 0, pairs, pairing, 1)?,
            layout: HeadLayout::default(),
            window: Window::Tokens {
                first: 0,
                count: tokens,
            },
            cos_scale: 1.0,
            sin_scale: 1.0,
        };
        Ok(Self {
            rotary,
            rows,
            rotates: true,
        })
    }

    /// The same rotation, for tensors whose dimensions come in this order.
    #[must_use]
    pub fn with_layout(mut self, layout: HeadLayout) -> Self {
        self.rotary.layout = layout;
        self
    }

    /// The rotation that undoes this one, attention factor included.
    #[must_use]
    pub fn inverse(&self) -> Self {
        let rotary = Rotary {
            cos_scale: 1.0 / self.rotary.cos_scale,
            sin_scale: -1.0 / self.rotary.sin_scale,
            ..self.rotary
        };
        Self {
            rotary,
            rows: self.rows.reciprocal(),
            rotates: self.rotates,
        }
    }

    /// The cosines and sines that this rotation applies, for a kernel of your own.
    ///
    /// They include the attention factor and the direction of the rotation. Each is a new contiguous
    /// `[tokens, pairs]` in `dtype`, or `[batch, tokens, pairs]` where each row of a batch has its
    /// own positions, as `candle_nn::rotary_emb` takes them. A [`shift`](crate::RotaryEmbedding::shift)
    /// that moves all tokens alike has one row, and so has a layer that is not rotated.
    ///
    /// Your kernel still has to join the model's [`Pairing`], on the channels that the model rotates.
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
        let (rotary, table) = self.table_for(dtype)?;
        let rows = rotary.window.rows();
        let table = table.narrow(2, rows.start, rows.len())?.squeeze(1)?;
        if table.elem_count() == 0 {
            let empty = Tensor::zeros(&table.dims()[1..], dtype, table.device())?;
            return Ok((empty.clone(), empty));
        }
        // The product is a copy even for a scale of 1, so the caller holds no view of the cache.
        let scaled = |index, scale: f64| (table.get(index)? * scale)?.to_dtype(dtype);
        Ok((scaled(0, rotary.cos_scale)?, scaled(1, rotary.sin_scale)?))
    }

    /// Does everything between the projections and attention: norms, rotates and stores one to three
    /// tensors, in one pass over memory and one launch on a GPU.
    ///
    /// The operands have one dtype, batch size and token count, and are in this rotation's
    /// [`HeadLayout`] or are [flat](Operand::with_heads). Each gives back its new tensor, or else
    /// the tensor of its [`Destination`].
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
    ///
    /// Any other number of operands does not compile:
    ///
    /// ```compile_fail,E0080
    /// # fn pass(rotation: &candle_rope::Rotation, x: candle_rope::Operand) {
    /// rotation.run([x; 4]);
    /// # }
    /// # std::hint::black_box(pass as fn(_, _));
    /// ```
    ///
    /// ```compile_fail,E0080
    /// # fn pass(rotation: &candle_rope::Rotation) {
    /// rotation.run([]);
    /// # }
    /// # std::hint::black_box(pass as fn(_));
    /// ```
    #[inline(always)]
    pub fn run<const N: usize>(&self, operands: [Operand; N]) -> Result<[Tensor; N]> {
        const { assert!(matches!(N, 1..=3), "`run` takes one, two or three operands") };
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
    /// rules of [`Destination`] hold for it.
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

    /// Rotates keys where they lie, in any cache that [`run`](Self::run) can write: by slots, packed
    /// as vLLM's are, or in fp8 with its scale. It takes one launch.
    ///
    /// Tokens with a negative slot are skipped, and all other elements keep their bits. A view is
    /// rotated whole. [`Destination::at`] starts at its offset, and takes as many tokens as this
    /// rotation has, or all the rest for a [`shift`](crate::RotaryEmbedding::shift) by one number.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{Destination, RopeConfig, RotaryEmbedding, SlotMapping};
    /// # let device = Device::Cpu;
    /// # let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 64}"#)?, &device)?;
    /// // [blocks, block_size, heads, head_dim]
    /// let keys = Tensor::zeros((8, 16, 2, 64), DType::BF16, &device)?;
    /// let slots = SlotMapping::new(&[32, 33, 96], &device)?;
    /// rope.shift(-64)?.apply_in_cache(Destination::mapped(&keys, &slots))?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn apply_in_cache(&self, keys: Destination) -> Result<()> {
        let job = keys.into_job();
        if !self.rotates {
            return Ok(());
        }
        let (rotary, table) = self.table_for(job.src.dtype())?;
        ops::write(&rotary, &table, [job])
    }

    #[inline(always)]
    fn run_jobs<const N: usize>(&self, mut jobs: [Job; N]) -> Result<[Tensor; N]> {
        let (rotary, table) = self.prepare(&mut jobs)?;
        ops::rotate(&rotary, &*table, jobs)
    }

    fn write<const N: usize>(&self, mut jobs: [Job; N]) -> Result<()> {
        let (rotary, table) = self.prepare(&mut jobs)?;
        ops::write(&rotary, &table, jobs)
    }

    /// Fits the jobs, of which there is at least one, to this rotation, and picks their table.
    #[inline(always)]
    fn prepare(&self, jobs: &mut [Job]) -> Result<(Rotary, Cow<'_, Tensor>)> {
        jobs.iter_mut().for_each(|job| job.rotates &= self.rotates);
        if let RowSource::Positions {
            angles,
            ids: ids @ ops::PositionIds::Tensor(_),
            ..
        } = &self.rows.source
            && angles.axis_count > 1
        {
            let [batch, _] = ops::counts(&jobs[0], self.rotary.layout)?;
            ids.check_batch(angles, batch)?;
        }
        self.table_for(jobs[0].src.dtype())
    }

    #[inline(always)]
    fn table_for(&self, dtype: DType) -> Result<(Rotary, Cow<'_, Tensor>)> {
        let mut rotary = self.rotary;
        if let Some(table) = &self.rows.ready
            && dtype != DType::F64
        {
            return Ok((rotary, Cow::Borrowed(table)));
        }
        if let Window::Tokens { first, .. } = &mut rotary.window {
            *first = 0;
        }
        Ok((rotary, self.rows.on_demand(dtype)?))
    }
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
