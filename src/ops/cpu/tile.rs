//! Turns a few heads of a few tokens, with each token's cosines and sines held in registers.

use super::step::{Step, turn};
use super::vector::{Element, Float, Scalar, Vector};
use crate::ops::plan::{Plan, Strides};

const CACHE_LINE: usize = 64;

/// Channel 0 of the first head of the first token, and that token's table row.
///
/// The unsafe methods need these to be valid for `heads`, `tokens` and the plan's `head_dim` and
/// `pairs`, and the CPU to support the vector. `src` and `dst` are equal or disjoint.
#[derive(Clone, Copy)]
pub(super) struct Tile<T: Element> {
    pub heads: usize,
    pub tokens: usize,
    pub src: *const T,
    pub dst: *mut T,
    pub src_strides: Strides,
    pub dst_strides: Strides,
    pub cos: *const T::Float,
    pub sin: *const T::Float,
    /// Whether to ask for each token's memory while turning the one before.
    pub prefetches: bool,
}

/// The pairs `next..end` that are left of the block that begins at pair `first`.
struct Block {
    first: usize,
    next: usize,
    end: usize,
}

impl<T: Element> Tile<T> {
    #[inline(always)]
    pub fn are_channels_adjacent(&self) -> bool {
        (self.src_strides.channel, self.dst_strides.channel) == (1, 1)
    }

    /// Turns all pairs, where channels are adjacent.
    #[inline(always)]
    pub unsafe fn turn<V: Vector<Float = T::Float>, const INTERLEAVED: bool>(&self, plan: &Plan) {
        let length = if INTERLEAVED {
            plan.pairs
        } else {
            plan.block_pairs
        };
        let mut first = 0;
        while first < plan.pairs {
            let block = &mut Block {
                first,
                next: first,
                end: first + length,
            };
            // SAFETY: the type's contract; the block lies in `0..plan.pairs`.
            unsafe {
                self.turn_while_full::<V, 2, 2, INTERLEAVED>(plan, block);
                if block.next < block.end {
                    self.turn_while_full::<V, 2, 1, INTERLEAVED>(plan, block);
                    self.turn_while_full::<V, 1, 1, INTERLEAVED>(plan, block);
                    self.turn_while_full::<V::Narrower, 1, 1, INTERLEAVED>(plan, block);
                    self.turn_while_full::<Scalar<_>, 1, 1, INTERLEAVED>(plan, block);
                }
            }
            first = block.end;
        }
    }

    /// Advances through `block` by `STEPS` steps of `N` vectors, each time through the whole tile.
    #[inline(always)]
    unsafe fn turn_while_full<V, const N: usize, const STEPS: usize, const INTERLEAVED: bool>(
        &self,
        plan: &Plan,
        block: &mut Block,
    ) where
        V: Vector<Float = T::Float>,
    {
        let (pairs, step_pairs) = (STEPS * N * V::LANES, N * V::LANES);
        // Copies, which the compiler can see that no store changes.
        let (scales, row_stride) = (T::Float::scales(plan), plan.table_token_stride);
        while block.next + pairs <= block.end {
            let (channel, step_channels, second_half) = match INTERLEAVED {
                true => (plan.start + 2 * block.next, 2 * step_pairs, pairs),
                false => (
                    plan.start + block.first + block.next,
                    step_pairs,
                    plan.block_pairs,
                ),
            };
            for token in 0..self.tokens {
                let (mut src, mut dst) = self.at(token, 0, channel);
                let row = token * row_stride + block.next;
                // SAFETY: the type's contract; these are pairs below `block.end`, and their channels.
                unsafe {
                    let (cos, sin) = (self.cos.add(row), self.sin.add(row));
                    let mut steps = [Step::<T, V, N, INTERLEAVED>::new(cos, sin, scales); STEPS];
                    for (i, step) in steps.iter_mut().enumerate().skip(1) {
                        *step = Step::new(cos.add(i * step_pairs), sin.add(i * step_pairs), scales);
                    }
                    for _ in 0..self.heads {
                        if self.prefetches {
                            prefetch::<V, T>(src, self.src_strides, second_half, pairs);
                            // Narrow types are short of instructions sooner than of memory.
                            if size_of::<T>() > 2 {
                                prefetch::<V, T>(dst, self.dst_strides, second_half, pairs);
                            }
                        }
                        for (i, step) in steps.iter().enumerate() {
                            step.run(
                                src.add(i * step_channels),
                                dst.add(i * step_channels),
                                second_half,
                            );
                        }
                        src = src.wrapping_add(self.src_strides.head);
                        dst = dst.wrapping_add(self.dst_strides.head);
                    }
                }
            }
            block.next += pairs;
        }
    }

    /// Turns all pairs, where channels are not adjacent.
    #[inline(always)]
    pub unsafe fn turn_strided(&self, plan: &Plan) {
        let [cos_scale, sin_scale] = T::Float::scales(plan);
        for (token, pair) in (0..self.tokens).flat_map(|t| (0..plan.pairs).map(move |p| (t, p))) {
            let channel = plan.start + 2 * pair - pair % plan.block_pairs;
            let row = token * plan.table_token_stride + pair;
            // SAFETY: the type's contract; both channels lie in `0..head_dim`.
            unsafe {
                let cos = Scalar::load(self.cos.add(row)).mul(Scalar::splat(cos_scale));
                let sin = Scalar::load(self.sin.add(row)).mul(Scalar::splat(sin_scale));
                for head in 0..self.heads {
                    let (src_a, dst_a) = self.at(token, head, channel);
                    let (src_b, dst_b) = self.at(token, head, channel + plan.block_pairs);
                    let (a, b) = turn(Scalar::load(src_a), Scalar::load(src_b), cos, sin);
                    a.store(dst_a);
                    b.store(dst_b);
                }
            }
        }
    }

    /// Copies the channels that do not turn.
    #[inline(always)]
    pub unsafe fn copy_rest<V: Vector>(&self, plan: &Plan) {
        for channels in [0..plan.start, plan.start + 2 * plan.pairs..plan.head_dim] {
            let run = if self.are_channels_adjacent() {
                channels.len()
            } else {
                1
            };
            let mut channel = channels.start;
            while channel < channels.end {
                for token in 0..self.tokens {
                    for head in 0..self.heads {
                        let (src, dst) = self.at(token, head, channel);
                        if self.prefetches {
                            prefetch::<V, T>(src, self.src_strides, run / 2, run / 2);
                            prefetch::<V, T>(dst, self.dst_strides, run / 2, run / 2);
                        }
                        // SAFETY: the type's contract; the run lies in `0..head_dim`.
                        unsafe { dst.copy_from(src, run) };
                    }
                }
                channel += run;
            }
        }
    }

    #[inline(always)]
    fn at(&self, token: usize, head: usize, channel: usize) -> (*const T, *mut T) {
        let offset = |s: Strides| token * s.token + head * s.head + channel * s.channel;
        (
            self.src.wrapping_add(offset(self.src_strides)),
            self.dst.wrapping_add(offset(self.dst_strides)),
        )
    }
}

/// Asks for the next token's two runs of `len` channels, which lie `second_half` apart.
#[inline(always)]
fn prefetch<V: Vector, T>(first: *const T, strides: Strides, second_half: usize, len: usize) {
    for line in 0..len * size_of::<T>() / CACHE_LINE {
        let ahead = first
            .wrapping_add(strides.token)
            .wrapping_byte_add(line * CACHE_LINE);
        V::prefetch(ahead.cast());
        V::prefetch(ahead.wrapping_add(second_half).cast());
    }
}
