//! A rotation whose arguments have been checked, once for every back end.

mod aliasing;
mod arguments;
mod destination;
mod in_cache;
mod pages;
mod shapes;

use std::ops::Deref;

use super::Channels;
pub(super) use super::format::{Format, Stored};
pub(super) use pages::Pages;
pub(crate) use shapes::{check_positions, counts};

/// The most operands of one call.
pub(super) const OPERANDS: usize = 3;

/// The number of each buffer in [`Buffers`](super::storage::Buffers), for each operand.
pub(super) mod buffer {
    use super::OPERANDS;

    pub const SRC: [usize; OPERANDS] = [0, 4, 8];
    pub const DST: [usize; OPERANDS] = [1, 5, 9];
    pub const WEIGHT: [usize; OPERANDS] = [2, 6, 10];
    pub const SLOTS: [usize; OPERANDS] = [3, 7, 11];
    /// The cosines. Its storage holds the sines too, unless the caller brought two tensors.
    pub const TABLE: usize = 12;
    pub const SIN: usize = 13;
    pub const COUNT: usize = 14;
}

/// Where a tensor's elements are, in elements. A dimension of size 1 has stride 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Strides {
    pub offset: usize,
    pub batch: usize,
    pub head: usize,
    pub token: usize,
    pub channel: usize,
}

/// Before the rotation, channel `c` becomes `x[c] / sqrt(mean(x²) + eps) * (weight[c] + 1 or 0)`.
///
/// The mean is over the whole head, or over all heads of the token. The arithmetic is in f32, or in f64 for f64 operands, and
/// nothing is rounded to the operand's format until it is rotated.
#[derive(Clone, Copy, Debug)]
pub(super) struct NormPlan {
    pub eps: f64,
    pub adds_one: bool,
    /// With this, channel `c` of head `h` has weight number `h * head_dim + c`.
    pub across_heads: bool,
    /// Otherwise the weight has the plan's format.
    pub weight_is_f32: bool,
    pub weight_offset: usize,
    pub weight_stride: usize,
}

/// q, k or v. One that is absent or empty has no heads.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct OperandPlan {
    pub heads: usize,
    /// An operand that is only copied has no pairs, and any `head_dim`. All others agree.
    pub channels: Channels,
    /// Whether the channels that are not rotated must be written: always, but in place with no norm.
    pub writes_rest: bool,
    /// Whether the source is the destination, and so is read through `pages` and `dst_format`.
    ///
    /// It is set only if there are pages or the format is fp8. The operand is then the only one, has
    /// pairs and no norm, and `src` equals `dst`. For fp8 the plan's format is f32, and a value is
    /// its code times the scale.
    pub in_cache: bool,
    pub src: Strides,
    /// In pages, `batch` leads to the next block and `token` to the next place in a block.
    /// It counts elements of `dst_format`.
    pub dst: Strides,
    /// Unless this is the plan's format or `in_cache` is set, the destination shares no memory with any operand.
    pub dst_format: Stored,
    pub norm: Option<NormPlan>,
    pub pages: Option<Pages>,
}

/// Proof that a call was checked: only [`Plan::new`] makes one, and nothing outside can change it.
///
/// Every index that a plan describes lies inside the layout of the tensor that it came from.
#[derive(Debug)]
pub(super) struct Plan(Checked);

impl Deref for Plan {
    type Target = Checked;

    fn deref(&self) -> &Checked {
        &self.0
    }
}

/// What a [`Plan`] says.
#[derive(Debug)]
pub(super) struct Checked {
    pub format: Format,
    pub operands: [OperandPlan; OPERANDS],
    pub batch: usize,
    pub tokens: usize,
    /// What the operands are computed in, f32 or f64. On a GPU it may also be their own format.
    pub table_format: Format,
    /// In [`buffer::TABLE`].
    pub cos_offset: usize,
    /// In [`buffer::SIN`].
    pub sin_offset: usize,
    pub table_batch_stride: usize,
    pub table_token_stride: usize,
    /// What the cosine and the sine are multiplied by.
    pub scales: [f64; 2],
    /// Whether the call records a backward pass, or is a part of one.
    pub is_training: bool,
}

impl NormPlan {
    /// The heads that one mean is taken over.
    pub fn heads(&self, operand: &OperandPlan) -> usize {
        if self.across_heads { operand.heads } else { 1 }
    }
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        self.batch == 0 || self.tokens == 0 || self.operands.iter().all(|x| x.heads == 0)
    }
}

impl Strides {
    /// Zeroes the stride of each dimension of size 1, which is arbitrary, so that it cannot spoil a
    /// comparison or an alignment check.
    fn new(offset: usize, dims: [usize; 4], strides: [usize; 4]) -> Self {
        let stride = |i: usize| if dims[i] > 1 { strides[i] } else { 0 };
        Self {
            offset,
            batch: stride(0),
            head: stride(1),
            token: stride(2),
            channel: stride(3),
        }
    }
}
