//! What [`Rotation::run`](crate::Rotation::run) does to each tensor, and where it puts the result.

use candle_core::{DType, Result, Tensor, bail};

pub use crate::ops::SlotMapping;
use crate::ops::{Job, Norm};

/// One tensor of a call to [`Rotation::run`](crate::Rotation::run), and what happens to it.
///
/// Each head is normed if there is a [`HeadNorm`], then rotated or left as it is, and then stored.
/// Without a [`Destination`], the result is a new contiguous tensor.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Operand<'a>(pub(crate) Job<'a>);

impl<'a> Operand<'a> {
    /// A tensor that is rotated: q or k.
    pub fn rotated(tensor: &'a Tensor) -> Self {
        Self(Job::rotated("the operand", tensor))
    }

    /// A tensor that is not rotated, such as v. Its heads may have a size of their own.
    pub fn copied(tensor: &'a Tensor) -> Self {
        let mut operand = Self::rotated(tensor);
        operand.0.rotates = false;
        operand
    }

    /// Takes a projection's output as it is: `[batch, tokens, heads * head_dim]` or
    /// `[tokens, heads * head_dim]`, with any strides.
    ///
    /// Its new tensor has the heads split, in the rotation's [`HeadLayout`](crate::HeadLayout).
    /// For one token, this and [`Destination::at`] save the views that cost more than the rotation.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{Operand, RopeConfig, RotaryEmbedding};
    /// # let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 64}"#)?, &Device::Cpu)?;
    /// let q = Tensor::ones((1, 5, 8 * 64), DType::F32, &Device::Cpu)?;
    /// let [q] = rope.at(0..5)?.run([Operand::rotated(&q).with_heads(8)])?;
    /// assert_eq!(q.dims(), [1, 8, 5, 64]);
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn with_heads(mut self, heads: usize) -> Self {
        self.0.heads = Some(heads);
        self
    }

    /// Norms each head first.
    pub fn with_norm(mut self, norm: &'a HeadNorm) -> Self {
        self.0.norm = Some(&norm.0);
        self
    }

    /// Writes the result into a tensor that exists, and makes no new one.
    pub fn to(mut self, destination: Destination<'a>) -> Self {
        (self.0.dst, self.0.slots) = (Some(destination.tensor), destination.slots);
        (self.0.offset, self.0.scale) = (destination.offset, destination.scale);
        self.0.mapping = destination.mapping;
        self
    }
}

/// Existing memory that takes an [`Operand`]'s result, on the operand's device.
///
/// It may be f32, bf16, f16 or f64 whatever the operand's dtype, or F8E4M3
/// [with a scale](Self::with_scale). The result is rounded once, to nearest even, as it is stored.
///
/// Every tensor that shares that memory sees the change, and no other does. `narrow`, `transpose`
/// and `permute` give views. `index_select` gives a copy, as do `get`, `contiguous` and
/// `reshape` of a strided view, and a result written into a copy never reaches its cache.
///
/// These are refused before anything is written:
///
/// - a destination that overlaps itself, another destination, a norm's weight or any operand,
///   unless it is exactly its own operand's view
/// - an operand, norm weight or destination that is a `Var` or is computed from one
///
/// Two mistakes cannot be seen, and so are not refused:
///
/// - Writing into a tensor that a graph has saved for its backward pass corrupts the gradients, even
///   if that tensor is not tracked itself. `var.detach()` shares the memory of `var`.
/// - On Metal, `x.copy()` shares the memory of `x`, so writing into one changes both. Use
///   `x.force_contiguous()` for a real copy.
#[derive(Clone, Copy, Debug)]
pub struct Destination<'a> {
    tensor: &'a Tensor,
    offset: Option<usize>,
    slots: Option<&'a Tensor>,
    mapping: Option<&'a SlotMapping>,
    scale: Option<f32>,
}

impl<'a> Destination<'a> {
    /// A tensor of the operand's shape, with any strides: usually a narrowed view of a KV cache.
    /// The operand itself means in place.
    ///
    /// For an operand [with heads to split](Operand::with_heads), it may also have the shape that
    /// the new tensor would.
    pub fn view(tensor: &'a Tensor) -> Self {
        Self {
            tensor,
            offset: None,
            slots: None,
            mapping: None,
            scale: None,
        }
    }

    /// A whole KV cache in the rotation's [`HeadLayout`](crate::HeadLayout), with any strides, of
    /// which the tokens from `offset` on are written. They must fit, and the offset is the same in
    /// every row of a batch.
    ///
    /// It is a place in the cache, which need not be the position that the tokens are rotated by.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{Destination, Operand, RopeConfig, RotaryEmbedding};
    /// # let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 64}"#)?, &Device::Cpu)?;
    /// let keys = Tensor::zeros((1, 2, 4096, 64), DType::F32, &Device::Cpu)?;
    /// let k = Tensor::ones((1, 1, 2 * 64), DType::F32, &Device::Cpu)?;
    /// let k = Operand::rotated(&k).with_heads(2).to(Destination::at(&keys, 100));
    /// rope.at(100..101)?.run([k])?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn at(cache: &'a Tensor, offset: usize) -> Self {
        Self {
            offset: Some(offset),
            ..Self::view(cache)
        }
    }

    /// A paged KV cache, in which each token goes to its own slot.
    ///
    /// `cache` is seen as `[blocks, block_size, heads, head_dim]` with any strides, whatever the
    /// rotation's [`HeadLayout`](crate::HeadLayout). Keys packed as vLLM and mistral.rs pack them are
    /// seen as `[blocks, block_size, heads, head_dim / x, x]`. Use `permute` to get either view.
    ///
    /// A slot past the cache is an error on every device.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{Destination, HeadLayout, Operand, RopeConfig, RotaryEmbedding, SlotMapping};
    /// # let device = Device::Cpu;
    /// # let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 64}"#)?, &device)?;
    /// let keys = Tensor::zeros((100, 16, 2, 64), DType::F32, &device)?;
    /// let k = Tensor::ones((3, 2, 64), DType::F32, &device)?;
    /// let slots = SlotMapping::new(&[47, 800, -1], &device)?;
    /// let rotation = rope.at(15..18)?.with_layout(HeadLayout::TokensFirst);
    /// rotation.run([Operand::rotated(&k).to(Destination::mapped(&keys, &slots))])?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn mapped(cache: &'a Tensor, slots: &'a SlotMapping) -> Self {
        Self {
            mapping: Some(slots),
            ..Self::paged(cache, slots.tensor())
        }
    }

    /// [`mapped`](Self::mapped) for slots that are already on the cache's device, as a CUDA graph
    /// needs them.
    ///
    /// `slots` is `[batch * tokens]` or `[batch, tokens]`, in u32, i32 or i64. A slot is
    /// `block * block_size + offset`, and a negative one skips its token.
    ///
    /// On the CPU and on the portable path, a slot that is out of range or repeated is an error. The
    /// GPU kernels do not wait for the host to read slots back: they skip one that is out of range,
    /// and a repeated one gets a mix of its tokens.
    pub fn paged(cache: &'a Tensor, slots: &'a Tensor) -> Self {
        Self {
            slots: Some(slots),
            ..Self::view(cache)
        }
    }

    /// Stores `x / scale`, saturated to ±448, in an F8E4M3 cache, as vLLM and mistral.rs do.
    ///
    /// Such a cache needs a scale that is finite and positive, and any other dtype takes none.
    /// [`Rotation::run`](crate::Rotation::run) checks both before it writes anything.
    #[must_use]
    pub fn with_scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    /// The job that rotates the keys that are already here.
    pub(crate) fn into_job(self) -> Job<'a> {
        let Operand(job) = Operand(Job::rotated("the keys", self.tensor)).to(self);
        Job {
            in_cache: true,
            ..job
        }
    }
}

/// A norm over each whole head before its rotation, as Qwen3 and Gemma 3 have for q and k.
///
/// It is computed in f32 (in f64 for f64 inputs), and the result is rounded once, after the
/// rotation. Gradients reach the input and the weight.
///
/// A LayerNorm and a norm after the rotation are different operations. Apply those yourself, before
/// or after the call.
#[derive(Clone, Debug)]
pub struct HeadNorm(Norm);

impl HeadNorm {
    /// `x / sqrt(mean(x²) + eps) * weight`.
    ///
    /// `weight` is `[head_dim]`, or `[heads * head_dim]` [across heads](Self::across_heads), in f32
    /// or in the dtype of the input. The norm keeps the tensor
    /// itself and not a copy, so it sees a `Var`'s updates.
    pub fn rms(weight: &Tensor, eps: f64) -> Result<Self> {
        let dtype = weight.dtype();
        if weight.rank() != 1
            || !matches!(dtype, DType::F32 | DType::BF16 | DType::F16 | DType::F64)
        {
            bail!(
                "rope: a norm's weight must be [head_dim] or [heads * head_dim] in f32, bf16, f16 \
                 or f64, got {:?} in {dtype:?}",
                weight.dims()
            )
        }
        if !(0.0..=f32::MAX.into()).contains(&eps) {
            bail!("rope: a norm's eps must be finite in f32 and not negative, got {eps}")
        }
        Ok(Self(Norm {
            weight: weight.clone(),
            eps,
            adds_one: false,
            across_heads: false,
        }))
    }

    /// The weight that the norm was made with.
    pub fn weight(&self) -> &Tensor {
        &self.0.weight
    }

    /// What is added to the mean of the squares.
    pub fn eps(&self) -> f64 {
        self.0.eps
    }

    /// Takes one mean over all heads of a token, as OLMo 2 and 3, MiniMax-M2 and Wan do.
    ///
    /// The weight is then `[heads * head_dim]`. Under tensor parallelism the operand needs all of a
    /// token's heads, since the mean over one shard is another number.
    ///
    /// ```
    /// # use candle_core::{DType, Device, Tensor};
    /// # use candle_rope::{HeadNorm, Operand, RopeConfig, RotaryEmbedding};
    /// # let rope = RotaryEmbedding::new(&RopeConfig::from_json(r#"{"head_dim": 64}"#)?, &Device::Cpu)?;
    /// let weight = Tensor::ones(8 * 64, DType::F32, &Device::Cpu)?;
    /// let norm = HeadNorm::rms(&weight, 1e-6)?.across_heads();
    /// let q = Tensor::ones((1, 5, 8 * 64), DType::F32, &Device::Cpu)?;
    /// let [q] = rope.at(0..5)?.run([Operand::rotated(&q).with_heads(8).with_norm(&norm)])?;
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    #[must_use]
    pub fn across_heads(mut self) -> Self {
        self.0.across_heads = true;
        self
    }

    /// Scales by `1 + weight`, as Gemma does.
    #[must_use]
    pub fn with_unit_offset(mut self) -> Self {
        self.0.adds_one = true;
        self
    }
}
