//! Norms and rotates a tile, with each token's angles held in registers.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::level::Level;
use super::memory::{CACHE_LINE, prefetch};
use super::norm::{factor, sum_of_squares};
use super::rest::{CopyRest, norm_rest};
use super::step::Step;
use super::tile::{IN_MEMORY_ORDER, MAX_HEADS, Tile};
use super::vector::{Element, Float, Kernel, Scalar, Vector};
use crate::ops::Channels;

/// The kinds of norm, as numbers because a const parameter cannot be an enum.
const NO_NORM: u8 = 0;
const EACH_HEAD: u8 = 1;
const ACROSS_HEADS: u8 = 2;

impl<T: Element> Tile<T> {
    /// # Safety
    ///
    /// The conditions listed at [`Tile`] must hold.
    #[inline(always)]
    pub unsafe fn run(&self, level: Level) {
        let has_norm = !self.weights.is_null();
        let Channels {
            head_dim,
            pairs,
            block_pairs,
            ..
        } = self.channels;
        debug_assert!(self.heads * self.tokens <= MAX_HEADS);
        debug_assert!(
            self.channels.start + 2 * pairs <= head_dim && pairs.is_multiple_of(block_pairs)
        );
        debug_assert!(has_norm || self.token_factors.is_null());
        // SAFETY: the tile is valid, and each variant is the one for its pairing and its norm. The
        // rest is copied only between a source and a destination that are disjoint.
        unsafe {
            match (block_pairs == 1, has_norm, self.token_factors.is_null()) {
                (_, false, _) if pairs == 0 => {}
                (false, false, _) => level.run(Variant::<T, false, NO_NORM>(self)),
                (true, false, _) => level.run(Variant::<T, true, NO_NORM>(self)),
                (false, true, true) => level.run(Variant::<T, false, EACH_HEAD>(self)),
                (true, true, true) => level.run(Variant::<T, true, EACH_HEAD>(self)),
                (false, true, false) => level.run(Variant::<T, false, ACROSS_HEADS>(self)),
                (true, true, false) => level.run(Variant::<T, true, ACROSS_HEADS>(self)),
            }
            if !has_norm && 2 * pairs < head_dim && self.src.first != self.dst.first {
                level.run(CopyRest(self));
            }
        }
    }
}

/// A tile with its pairing and its norm known to the compiler. All methods have its contract, and
/// need the CPU to support the vector.
struct Variant<'a, T: Element, const INTERLEAVED: bool, const NORM: u8>(&'a Tile<T>);

/// The pairs `next..end` that are left of the block that begins at pair `first`, in some tokens.
struct Block {
    tokens: Range<usize>,
    first: usize,
    next: usize,
    end: usize,
}

impl<T: Element, const INTERLEAVED: bool, const NORM: u8> Kernel
    for Variant<'_, T, INTERLEAVED, NORM>
{
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let mut factors = [MaybeUninit::<T::Float>::uninit(); MAX_HEADS];
        let factors = factors.as_mut_ptr().cast::<T::Float>();
        // SAFETY: `factors` has room for every head of a valid tile. It is read only with a norm, and
        // then is written first.
        unsafe {
            if NORM != NO_NORM {
                self.find_factors::<T::Lanes<V>>(factors);
            }
            if IN_MEMORY_ORDER {
                for token in 0..self.0.tokens {
                    self.rotate::<T::Lanes<V>>(token..token + 1, factors);
                }
            } else {
                self.rotate::<T::Lanes<V>>(0..self.0.tokens, factors);
            }
            if NORM != NO_NORM {
                norm_rest::<T, T::Lanes<V>>(self.0, factors);
            }
        }
    }
}

impl<T: Element, const INTERLEAVED: bool, const NORM: u8> Variant<'_, T, INTERLEAVED, NORM> {
    /// Writes the norm's factor for each head of each token.
    #[inline(always)]
    unsafe fn find_factors<V: Vector<Float = T::Float>>(&self, factors: *mut T::Float) {
        let tile = *self.0;
        let head_dim = tile.channels.head_dim;
        // SAFETY: each head is valid for `head_dim` channels, and a norm across heads has a factor for
        // each token. All of `factors` is written before it becomes a slice.
        unsafe {
            for token in 0..tile.tokens {
                for head in 0..tile.heads {
                    let value = match NORM {
                        ACROSS_HEADS => tile.token_factors.add(token).read(),
                        _ => sum_of_squares::<T, V>(tile.src.at(token, head), head_dim),
                    };
                    factors.add(token * tile.heads + head).write(value);
                }
            }
            if NORM == ACROSS_HEADS {
                return;
            }
            // A loop of its own, so that the roots and divisions are vectorised.
            for sum in std::slice::from_raw_parts_mut(factors, tile.tokens * tile.heads) {
                *sum = factor(*sum, Float::nearest(head_dim as f64), tile.eps);
            }
        }
    }

    #[inline(always)]
    unsafe fn rotate<V: Vector<Float = T::Float>>(
        &self,
        tokens: Range<usize>,
        factors: *const T::Float,
    ) {
        let Channels {
            pairs, block_pairs, ..
        } = self.0.channels;
        let mut first = 0;
        while first < pairs {
            let block = &mut Block {
                tokens: tokens.clone(),
                first,
                next: first,
                end: first + if INTERLEAVED { pairs } else { block_pairs },
            };
            debug_assert!(block.end <= pairs);
            // SAFETY: the block lies in `0..pairs`, and a CPU that supports `V` supports `V::Narrower`.
            unsafe {
                self.rotate_while_full::<V, 2, 2>(block, factors);
                if block.next < block.end {
                    self.rotate_while_full::<V, 2, 1>(block, factors);
                    self.rotate_while_full::<V, 1, 1>(block, factors);
                    self.rotate_while_full::<V::Narrower, 1, 1>(block, factors);
                    self.rotate_while_full::<Scalar<_>, 1, 1>(block, factors);
                }
            }
            first = block.end;
        }
    }

    /// Advances through `block` by `STEPS` steps of `N` vectors, each time through all of its heads.
    #[inline(always)]
    unsafe fn rotate_while_full<V: Vector<Float = T::Float>, const N: usize, const STEPS: usize>(
        &self,
        block: &mut Block,
        factors: *const T::Float,
    ) {
        let (pairs, step_pairs) = (STEPS * N * V::LANES, N * V::LANES);
        // A copy, which the compiler can see that no store changes.
        let tile = *self.0;
        while block.next + pairs <= block.end {
            let (channel, step_channels, partner) = match INTERLEAVED {
                true => (2 * block.next, 2 * step_pairs, pairs),
                false => (
                    block.first + block.next,
                    step_pairs,
                    tile.channels.block_pairs,
                ),
            };
            let channel = tile.channels.start + channel;
            // SAFETY: these pairs are below `block.end`, so their angles lie in each token's row, and
            // their channels in each head and in its weights.
            unsafe {
                let mut weights = [[[V::splat(0.0.into()); 2]; N]; STEPS];
                if NORM == EACH_HEAD {
                    for (i, weights) in weights.iter_mut().enumerate() {
                        let first = tile.weights.add(channel + i * step_channels);
                        *weights = Step::<T, V, N, INTERLEAVED>::weights(first, partner);
                    }
                }
                for token in block.tokens.clone() {
                    let mut src = tile.src.at(token, 0).add(channel);
                    let mut dst = tile.dst.at(token, 0).add(channel);
                    let row = token * tile.row_stride + block.next;
                    let (cos, sin, scales) = (tile.cos.add(row), tile.sin.add(row), tile.scales);
                    let mut steps = [Step::<T, V, N, INTERLEAVED>::new(cos, sin, scales); STEPS];
                    for (i, step) in steps.iter_mut().enumerate().skip(1) {
                        *step = Step::new(cos.add(i * step_pairs), sin.add(i * step_pairs), scales);
                    }
                    for head in 0..tile.heads {
                        if tile.prefetches {
                            prefetch_runs(src.wrapping_add(tile.src.token), partner, pairs);
                            // Narrow types are short of instructions sooner than of memory.
                            if size_of::<T>() > 2 {
                                prefetch_runs(dst.wrapping_add(tile.dst.token), partner, pairs);
                            }
                        }
                        for i in 0..STEPS {
                            if NORM == ACROSS_HEADS {
                                let at =
                                    head * tile.channels.head_dim + channel + i * step_channels;
                                weights[i] = Step::<T, V, N, INTERLEAVED>::weights(
                                    tile.weights.add(at),
                                    partner,
                                );
                            }
                            let norm = match NORM {
                                NO_NORM => None,
                                _ => {
                                    let factor = factors.add(token * tile.heads + head).read();
                                    Some((V::splat(factor), &weights[i]))
                                }
                            };
                            let offset = i * step_channels;
                            steps[i].run(src.add(offset), dst.add(offset), partner, norm);
                        }
                        src = src.wrapping_add(tile.src.head);
                        dst = dst.wrapping_add(tile.dst.head);
                    }
                }
            }
            block.next += pairs;
        }
    }
}

/// Asks for two runs of `len` channels, which lie `apart`.
#[inline(always)]
fn prefetch_runs<T>(first: *const T, apart: usize, len: usize) {
    for line in 0..len * size_of::<T>() / CACHE_LINE {
        let ahead = first.wrapping_byte_add(line * CACHE_LINE);
        prefetch(ahead);
        prefetch(ahead.wrapping_add(apart));
    }
}
