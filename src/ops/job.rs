//! What a caller asks of the op.

use std::ops::Range;

use candle_core::{D, DType, Result, Shape, Tensor};

use super::format::Format;
use super::slots::SlotMapping;
use crate::HeadLayout;

/// Which channels of a head are rotated, and with which partner.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Channels {
    pub head_dim: usize,
    /// The first rotated channel.
    pub start: usize,
    pub pairs: usize,
    /// The pairs come in blocks of this many, each split in halves. A block of one is a pair of
    /// neighbours, so 1 means interleaved and `pairs` means half-split.
    pub block_pairs: usize,
}

impl Channels {
    /// Those of a head that is not rotated.
    pub(super) fn copied(head_dim: usize) -> Self {
        Self {
            head_dim,
            start: 0,
            pairs: 0,
            block_pairs: 1,
        }
    }
}

/// The cosines and sines of a call, with one column for each pair.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Table<'a> {
    /// Contiguous `[2, batch or 1, rows, pairs]`: cosines, then sines.
    Joined(&'a Tensor),
    /// Both contiguous, and both `[rows, pairs]` or `[batch, rows, pairs]`.
    Apart { cos: &'a Tensor, sin: &'a Tensor },
}

impl<'a> From<&'a Tensor> for Table<'a> {
    fn from(table: &'a Tensor) -> Self {
        Self::Joined(table)
    }
}

impl<'a> Table<'a> {
    /// The tensor that holds the cosines, and the one that holds the sines.
    #[inline(always)]
    pub(super) fn tensors(self) -> [&'a Tensor; 2] {
        match self {
            Self::Joined(table) => [table; 2],
            Self::Apart { cos, sin } => [cos, sin],
        }
    }

    /// How many rows of a batch have angles of their own, or else 1.
    pub(super) fn batch(self) -> usize {
        let dims = self.tensors()[0].dims();
        dims.iter().rev().nth(2).copied().unwrap_or(1)
    }

    /// Whether the angles are tracked for gradients.
    #[inline(always)]
    pub(super) fn is_learned(self) -> bool {
        self.tensors().iter().any(|tensor| tensor.track_op())
    }

    /// A joined table, in f32 or f64, that serves `window`.
    pub fn joined(self, window: Window) -> Result<Tensor> {
        let (cos, sin) = match self {
            Self::Joined(table) => return Ok(table.clone()),
            Self::Apart { cos, sin } => (cos, sin),
        };
        let rows = |x: &Tensor| x.narrow(D::Minus2, 0, window.rows().end);
        let table = Tensor::stack(&[rows(cos)?, rows(sin)?], 0)?;
        let table = table.to_dtype(table_dtype(cos.dtype()))?.contiguous()?;
        match table.rank() {
            3 => table.unsqueeze(1),
            _ => Ok(table),
        }
    }
}

/// The rows of a table that tokens read.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Window {
    /// Token `t` reads row `first + t`.
    Tokens { first: usize, count: usize },
    /// Every token reads row 0.
    Broadcast,
}

impl Window {
    pub fn rows(self) -> Range<usize> {
        match self {
            Self::Tokens { first, count } => first..first.saturating_add(count),
            Self::Broadcast => 0..1,
        }
    }
}

/// What all operands of a call have in common, apart from the table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rotary {
    pub channels: Channels,
    pub layout: HeadLayout,
    pub window: Window,
    pub cos_scale: f64,
    pub sin_scale: f64,
}

impl Rotary {
    /// The rotation by the opposite angle, which is also the gradient of this one.
    pub fn transposed(self) -> Self {
        Self {
            sin_scale: -self.sin_scale,
            ..self
        }
    }
}

/// An RMS norm over each whole head, or over all heads of a token.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub weight: Tensor,
    pub eps: f64,
    /// Whether it scales by `1 + weight`.
    pub adds_one: bool,
    pub across_heads: bool,
}

/// A tensor, what is done to it, and where the result goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job<'a> {
    /// The argument's name, for errors.
    pub name: &'static str,
    pub src: &'a Tensor,
    /// With this, `src` is flat: its last dimension holds so many heads.
    pub heads: Option<usize>,
    pub norm: Option<&'a Norm>,
    pub rotates: bool,
    /// `None` asks for a new tensor. May be `src` itself.
    pub dst: Option<&'a Tensor>,
    /// With this, `dst` is a longer cache, and is written from this token on.
    pub offset: Option<usize>,
    /// With these, `dst` is a paged cache.
    pub slots: Option<&'a Tensor>,
    /// What each value is divided by on its way into an F8E4M3 `dst`.
    pub scale: Option<f32>,
    /// Whether `src` is `dst`, and is read at the places that `offset` or `slots` name.
    pub in_cache: bool,
    /// Whether `src` is a gradient, in a backward pass.
    pub is_gradient: bool,
    /// What `slots` came from, if the host has checked them.
    pub mapping: Option<&'a SlotMapping>,
}

impl<'a> Job<'a> {
    /// Rotates `src` into a new tensor.
    pub fn rotated(name: &'static str, src: &'a Tensor) -> Self {
        Self {
            name,
            src,
            heads: None,
            norm: None,
            rotates: true,
            dst: None,
            offset: None,
            slots: None,
            scale: None,
            in_cache: false,
            is_gradient: false,
            mapping: None,
        }
    }

    pub fn to(self, dst: &'a Tensor) -> Self {
        Self {
            dst: Some(dst),
            ..self
        }
    }

    /// Whether the job records a backward pass, or is a part of one.
    #[inline(always)]
    pub(super) fn is_training(&self) -> bool {
        self.is_gradient || self.src.track_op() || self.norm.is_some_and(|x| x.weight.track_op())
    }

    /// Whether the destination is the very tensor that is read.
    pub(super) fn is_in_place(&self) -> bool {
        (self.in_cache || (self.slots.is_none() && self.offset.is_none()))
            && self.dst.is_some_and(|dst| dst.id() == self.src.id())
    }

    /// The shape of the job's new tensor, given the sizes that were read from its source.
    #[inline(always)]
    pub(super) fn new_shape(&self, [batch, tokens, dim]: [usize; 3], layout: HeadLayout) -> Shape {
        let dims: &[usize] = match (self.heads, layout) {
            (None, _) => self.src.dims(),
            (Some(heads), HeadLayout::HeadsFirst) => &[batch, heads, tokens, dim],
            (Some(heads), HeadLayout::TokensFirst) if self.src.rank() == 2 => &[tokens, heads, dim],
            (Some(heads), HeadLayout::TokensFirst) => &[batch, tokens, heads, dim],
        };
        dims.to_vec().into()
    }

    /// What errors call the destination.
    pub(super) fn destination_name(&self) -> String {
        match self.is_in_place() {
            true => self.name.into(),
            false => format!("the destination of {}", self.name),
        }
    }
}

/// The dtype that inputs of `dtype` are computed in, and that their table has.
pub(crate) fn table_dtype(dtype: DType) -> DType {
    // The check refuses an input of any other dtype, whichever table it comes with.
    Format::of(dtype).map_or(DType::F32, |format| format.computed_in().dtype())
}
