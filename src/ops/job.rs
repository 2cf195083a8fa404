//! What a caller asks of the op.

use candle_core::{DType, Tensor};

use crate::HeadLayout;

/// Which channels of a head turn, and with which partner.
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

/// The rows of a table that tokens read.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Window {
    /// Token `t` reads row `first + t`.
    Tokens { first: usize, count: usize },
    /// Every token reads row 0.
    Broadcast,
}

/// What all operands of a call have in common, apart from the table.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Turn {
    pub channels: Channels,
    pub layout: HeadLayout,
    pub window: Window,
    pub cos_scale: f64,
    pub sin_scale: f64,
}

impl Turn {
    /// The turn by the opposite angle, which is also the gradient of this one.
    pub fn transposed(self) -> Self {
        Self {
            sin_scale: -self.sin_scale,
            ..self
        }
    }
}

/// An RMS norm over each whole head.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    pub weight: Tensor,
    pub eps: f64,
    /// Whether it scales by `1 + weight`.
    pub adds_one: bool,
}

/// A tensor, what is done to it, and where the result goes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Job<'a> {
    /// The argument's name, for errors.
    pub name: &'static str,
    pub src: &'a Tensor,
    pub norm: Option<&'a Norm>,
    pub turns: bool,
    /// `None` asks for a new tensor. May be `src` itself.
    pub dst: Option<&'a Tensor>,
    /// With these, `dst` is a paged cache.
    pub slots: Option<&'a Tensor>,
    /// What each value is divided by on its way into an F8E4M3 `dst`.
    pub scale: Option<f32>,
}

impl<'a> Job<'a> {
    /// Rotates `src` into a new tensor.
    pub fn rotated(name: &'static str, src: &'a Tensor) -> Self {
        Self {
            name,
            src,
            norm: None,
            turns: true,
            dst: None,
            slots: None,
            scale: None,
        }
    }

    pub fn to(self, dst: &'a Tensor) -> Self {
        Self {
            dst: Some(dst),
            ..self
        }
    }

    /// Whether the destination is the very tensor that is read.
    pub(super) fn is_in_place(&self) -> bool {
        self.slots.is_none() && self.dst.is_some_and(|dst| dst.id() == self.src.id())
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
    if dtype == DType::F64 {
        DType::F64
    } else {
        DType::F32
    }
}
