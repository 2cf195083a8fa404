//! Cuts the backward pass into pieces, and goes through a piece in bands of a few tokens.
//!
//! A norm needs two means before it can write anything. So the heads of a band that share a norm
//! are read twice, the second time from the cache.

use std::ops::Range;
use std::ptr::null_mut;

use super::head::{Head, MAX_TOKENS, Means, PartialSums, Pass, Rows};
use crate::ops::cpu::level::Level;
use crate::ops::cpu::vector::{Element, Kernel, Vector};
use crate::ops::plan::{Plan, Strides};

/// With fewer, clearing and adding a piece's partial sums would take a noticeable time.
const MIN_PIECE_TOKENS: usize = 16;
/// Enough for every thread to take several.
const MAX_PIECES: usize = 256;

/// Ranges of the tokens of the whole batch, taken row by row.
///
/// Where the rows of a batch share learned angles, the ranges are of one row's tokens, and each
/// piece repeats its range in every row.
#[derive(Clone, Copy)]
pub(super) struct Pieces {
    pub count: usize,
    len: usize,
    total: usize,
    repeats: usize,
}

impl Pieces {
    /// `plan` is not empty.
    pub fn new(plan: &Plan, learns_angles: bool) -> Self {
        let repeats = match learns_angles && plan.table_batch_stride == 0 {
            true => plan.batch,
            false => 1,
        };
        let total = plan.batch / repeats * plan.tokens;
        let len = match learns_angles && plan.table_token_stride == 0 {
            true => total,
            false => (MIN_PIECE_TOKENS.div_ceil(repeats))
                .max(total.div_ceil(MAX_PIECES))
                .next_multiple_of(MAX_TOKENS),
        };
        Self {
            count: total.div_ceil(len),
            len,
            total,
            repeats,
        }
    }
}

/// What all pieces have in common.
pub(super) struct Work<'a, T: Element> {
    pub plan: &'a Plan,
    pub pieces: Pieces,
    /// These two are the storage of the plan's two operands, which have the same sizes.
    pub x: *const T,
    pub g: *const T,
    /// The first token's row of the plan's cosines, and of its sines.
    pub angles: [*const T::Float; 2],
    /// Null, or valid for an operand at `of_x_strides`, under which no two elements overlap.
    pub of_x: *mut T,
    pub of_x_strides: Strides,
    /// Laid out as `angles` are. With these, `pieces` must have been cut for learned angles.
    pub of_angles: Option<[*mut T::Float; 2]>,
    pub norm: Option<NormWork<'a, T::Float>>,
}

pub(super) struct NormWork<'a, F> {
    /// For one head, or for all heads if the norm is across them.
    pub weights: &'a [F],
    pub eps: F,
    /// For each piece, a row as long as `weights`.
    pub partial_sums: *mut F,
}

// SAFETY: only `run` follows the pointers, and its caller gives each piece to one thread.
unsafe impl<T: Element> Sync for Work<'_, T> {}

impl<T: Element> Work<'_, T> {
    /// # Safety
    ///
    /// The pointers must be valid as their fields state. No other call may have any of these pieces,
    /// and nothing else may touch the buffers that are written.
    pub unsafe fn run(&self, level: Level, pieces: Range<usize>) {
        debug_assert!(pieces.end <= self.pieces.count);
        let Pieces {
            len,
            total,
            repeats,
            ..
        } = self.pieces;
        let tokens = self.plan.tokens;
        for piece in pieces {
            for repeat in 0..repeats {
                let (mut next, end) = (piece * len, total.min((piece + 1) * len));
                while next < end {
                    let first = next % tokens;
                    let band = Band {
                        work: self,
                        piece,
                        batch: repeat + next / tokens,
                        first,
                        len: MAX_TOKENS.min(tokens - first).min(end - next),
                    };
                    next += band.len;
                    // SAFETY: the band lies in one row of the batch and in this call's piece, so no
                    // other thread has its tokens, their rows of the table or its partial sums.
                    unsafe {
                        match self.plan.operands[0].channels.block_pairs {
                            1 => level.run(Paired::<T, true>(band)),
                            _ => level.run(Paired::<T, false>(band)),
                        }
                    }
                }
            }
        }
    }
}

/// Every head of at most [`MAX_TOKENS`] tokens.
struct Band<'a, T: Element> {
    work: &'a Work<'a, T>,
    piece: usize,
    batch: usize,
    first: usize,
    len: usize,
}

impl<T: Element> Band<'_, T> {
    /// `in_norm` counts from the first head of a norm.
    #[inline(always)]
    fn head(&self, head: usize, in_norm: usize) -> Head<T> {
        let Self {
            work,
            batch,
            first,
            len,
            ..
        } = *self;
        let plan = work.plan;
        let [x, g] = [&plan.operands[0], &plan.operands[1]];
        let rows = |storage: *const T, s: &Strides| Rows {
            first: (storage.cast_mut())
                .wrapping_add(s.offset + batch * s.batch + head * s.head + first * s.token),
            token: s.token,
            channel: s.channel,
            ahead: match head + 1 < x.heads {
                true => s.head,
                false => (len * s.token).wrapping_sub(head * s.head),
            },
        };
        let row = batch * plan.table_batch_stride + first * plan.table_token_stride;
        let (weights, of_weights) = match &work.norm {
            Some(norm) => {
                let first = in_norm * x.channels.head_dim;
                let in_sums = self.piece * norm.weights.len() + first;
                let weights = norm.weights.as_ptr().wrapping_add(first);
                (weights, norm.partial_sums.wrapping_add(in_sums))
            }
            None => (std::ptr::null(), null_mut()),
        };
        Head {
            channels: x.channels,
            tokens: len,
            x: rows(work.x, &x.src),
            g: rows(work.g, &g.src),
            of_x: (!work.of_x.is_null()).then(|| rows(work.of_x, &work.of_x_strides)),
            row_stride: plan.table_token_stride,
            angles: work.angles.map(|first| first.wrapping_add(row)),
            scales: plan.scales.map(super::Float::nearest),
            of_angles: (work.of_angles).map(|both| both.map(|first| first.wrapping_add(row))),
            weights,
            of_weights,
        }
    }
}

/// A band with its pairing known to the compiler. To run it, the work's pointers must be valid,
/// and no other thread be in the band's piece.
struct Paired<'a, T: Element, const INTERLEAVED: bool>(Band<'a, T>);

impl<T: Element, const INTERLEAVED: bool> Kernel for Paired<'_, T, INTERLEAVED> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Self(band) = self;
        let operand = &band.work.plan.operands[0];
        let Some(norm) = &band.work.norm else {
            for head in (0..operand.heads).map(|head| band.head(head, 0)) {
                // SAFETY: the head is one of the band's, whose gradients are this thread's.
                unsafe { head.run::<T::Lanes<V>, INTERLEAVED>(&mut Pass::WithoutNorm) }
            }
            return;
        };
        let normed_together = norm.weights.len() / operand.channels.head_dim;
        for first in (0..operand.heads).step_by(normed_together) {
            let mut sums = [PartialSums::new(); MAX_TOKENS];
            // SAFETY: the CPU supports `V`, and so its vector of f64. Each head is one of the band's,
            // whose gradients are this thread's, and has weights.
            unsafe {
                for in_norm in 0..normed_together {
                    let head = band.head(first + in_norm, in_norm);
                    head.run::<T::Lanes<V>, INTERLEAVED>(&mut Pass::Sum(&mut sums));
                }
                let means = Means::of::<T::Lanes<V>>(&sums, norm.weights.len(), norm.eps);
                for in_norm in 0..normed_together {
                    let head = band.head(first + in_norm, in_norm);
                    head.run::<T::Lanes<V>, INTERLEAVED>(&mut Pass::WithNorm(&means));
                }
            }
        }
    }
}
