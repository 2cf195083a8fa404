//! A few heads of a few tokens, which is what every kernel works on.

use std::ops::Range;

use super::vector::Element;
use crate::ops::Channels;
use crate::ops::plan::Strides;

/// WebAssembly cannot ask for memory ahead of its use. There each token is finished before the next,
/// in longer bands of tokens, so that the CPU's own prefetcher can follow.
pub(super) const IN_MEMORY_ORDER: bool = cfg!(target_family = "wasm");
pub(super) const MAX_TOKENS: usize = if IN_MEMORY_ORDER { 64 } else { 8 };
/// The most heads that a tile has, over all of its tokens.
pub(super) const MAX_HEADS: usize = 32 * MAX_TOKENS;

/// Channel 0 of a tile's first head, and the strides from there.
#[derive(Clone, Copy)]
pub(super) struct Heads<T> {
    pub first: *mut T,
    pub head: usize,
    pub token: usize,
}

impl<T> Heads<T> {
    #[inline(always)]
    pub fn new(storage: *mut T, strides: &Strides) -> Self {
        Self {
            first: storage.wrapping_add(strides.offset),
            head: strides.head,
            token: strides.token,
        }
    }

    #[inline(always)]
    pub fn at(&self, token: usize, head: usize) -> *mut T {
        self.first
            .wrapping_add(token * self.token + head * self.head)
    }

    /// The same memory as another type, whose size must divide the strides in bytes.
    #[inline(always)]
    pub fn cast<U>(&self) -> Heads<U> {
        Heads {
            first: self.first.cast(),
            head: self.head * size_of::<T>() / size_of::<U>(),
            token: self.token * size_of::<T>() / size_of::<U>(),
        }
    }

    /// The same strides in other memory.
    #[inline(always)]
    pub fn moved_to<U>(&self, first: *mut U) -> Heads<U> {
        Heads {
            first,
            head: self.head,
            token: self.token,
        }
    }
}

/// The size of a tile.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub heads: usize,
    pub tokens: usize,
    pub head_dim: usize,
}

impl Extent {
    pub fn elements(&self) -> usize {
        self.tokens * self.heads * self.head_dim
    }

    /// Lays a tile of this size out with no gaps.
    pub fn packed_at<T>(&self, first: *mut T) -> Heads<T> {
        Heads {
            first,
            head: self.head_dim,
            token: self.heads * self.head_dim,
        }
    }
}

/// A piece of work whose channels are adjacent in memory.
///
/// To run it:
///
/// - `src` and `dst` must be valid for `head_dim` channels of each head of each token, and be equal or
///   disjoint;
/// - `cos` and `sin` must be valid for `pairs` values of each token's row;
/// - `weights` and `token_factors` must be null, or be valid as they describe;
/// - the pairs must lie inside the head in whole blocks, and there must be at most [`MAX_HEADS`].
#[derive(Clone, Copy)]
pub(super) struct Tile<T: Element, D = T> {
    pub heads: usize,
    pub tokens: usize,
    pub channels: Channels,
    pub src: Heads<T>,
    pub dst: Heads<D>,
    /// The first token's row of the table.
    pub cos: *const T::Float,
    pub sin: *const T::Float,
    pub row_stride: usize,
    pub scales: [T::Float; 2],
    /// The norm's weight for each channel, or null.
    pub weights: *const T::Float,
    /// For a norm across heads, each token's factor, and otherwise null. With these, each head's
    /// weights follow those of the one before.
    pub token_factors: *const T::Float,
    pub eps: T::Float,
    /// Whether to ask for each token's memory while rotating the one before.
    pub prefetches: bool,
}

impl<T: Element, D> Tile<T, D> {
    #[inline(always)]
    pub fn extent(&self) -> Extent {
        Extent {
            heads: self.heads,
            tokens: self.tokens,
            head_dim: self.channels.head_dim,
        }
    }

    /// Whether it neither rotates nor norms.
    #[inline(always)]
    pub fn is_copy(&self) -> bool {
        self.channels.pairs == 0 && self.weights.is_null()
    }

    /// How far apart the weights of two heads are.
    #[inline(always)]
    pub fn weights_per_head(&self) -> usize {
        match self.token_factors.is_null() {
            true => 0,
            false => self.channels.head_dim,
        }
    }

    /// The same work on other memory.
    #[inline(always)]
    pub fn between<U: Element<Float = T::Float>>(&self, src: Heads<U>, dst: Heads<U>) -> Tile<U> {
        Tile {
            heads: self.heads,
            tokens: self.tokens,
            channels: self.channels,
            src,
            dst,
            cos: self.cos,
            sin: self.sin,
            row_stride: self.row_stride,
            scales: self.scales,
            weights: self.weights,
            token_factors: self.token_factors,
            eps: self.eps,
            prefetches: self.prefetches,
        }
    }

    /// The channels before and after those that are rotated.
    #[inline(always)]
    pub fn rest(&self) -> impl Iterator<Item = Range<usize>> {
        let Channels {
            head_dim,
            start,
            pairs,
            ..
        } = self.channels;
        let runs = [0..start, start + 2 * pairs..head_dim];
        runs.into_iter().filter(|run| !run.is_empty())
    }
}
