//! The channels that are not rotated, which follow the others while their tile is still in the cache.

use std::ops::Range;

use super::memory::{CACHE_LINE, prefetch};
use super::tile::Tile;
use super::vector::{Element, Kernel, Scalar, Vector};

type Line = [u8; CACHE_LINE];

/// Copies them, in runs too short to be worth a call of `memcpy`. It has the tile's contract.
pub(super) struct CopyRest<'a, T: Element>(pub &'a Tile<T>);

impl<T: Element> Kernel for CopyRest<'_, T> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let (tile, line) = (*self.0, CACHE_LINE / size_of::<T>());
        for channels in tile.rest() {
            for token in 0..tile.tokens {
                for head in 0..tile.heads {
                    let (src, dst) = (tile.src.at(token, head), tile.dst.at(token, head));
                    // SAFETY: both heads are valid for `0..head_dim`, which holds `channels`, and each
                    // line lies inside those. A `Line` needs no alignment.
                    unsafe {
                        if channels.len() < line {
                            let first = channels.start;
                            dst.add(first).copy_from(src.add(first), channels.len());
                            continue;
                        }
                        for at in channels.clone().step_by(line) {
                            // The last line may overlap the one before.
                            let at = at.min(channels.end - line);
                            if tile.prefetches {
                                prefetch(src.wrapping_add(at + tile.src.token));
                                prefetch(dst.wrapping_add(at + tile.dst.token));
                            }
                            let bytes = src.add(at).cast::<Line>().read();
                            dst.add(at).cast::<Line>().write(bytes);
                        }
                    }
                }
            }
        }
    }
}

/// Multiplies them by their head's factor and their weight.
///
/// # Safety
///
/// The tile's contract must hold, with a norm and a factor for each head of each token. The CPU must
/// support `V`.
#[inline(always)]
pub(super) unsafe fn norm_rest<T: Element, V: Vector<Float = T::Float>>(
    tile: &Tile<T>,
    factors: *const T::Float,
) {
    let tile = *tile;
    for Range { start, end } in tile.rest() {
        let ragged = end - (end - start) % V::LANES;
        for token in 0..tile.tokens {
            for head in 0..tile.heads {
                let (src, dst) = (tile.src.at(token, head), tile.dst.at(token, head));
                // SAFETY: the head has a factor, and it and its weights are valid for `0..head_dim`.
                // `start..ragged` fills whole vectors.
                unsafe {
                    let factor = factors.add(token * tile.heads + head).read();
                    let weights = tile.weights.add(head * tile.weights_per_head());
                    scale::<T, V>(src, dst, start..ragged, factor, weights);
                    scale::<T, Scalar<_>>(src, dst, ragged..end, factor, weights);
                }
            }
        }
    }
}

/// # Safety
///
/// The CPU must support `V`, and the pointers be valid for `channels`, which fill whole vectors.
#[inline(always)]
unsafe fn scale<T: Element, V: Vector<Float = T::Float>>(
    src: *const T,
    dst: *mut T,
    channels: Range<usize>,
    factor: T::Float,
    weights: *const T::Float,
) {
    debug_assert!(channels.len().is_multiple_of(V::LANES));
    for c in channels.step_by(V::LANES) {
        // SAFETY: the CPU supports `V`, and a whole vector from `c` on lies inside `channels`.
        unsafe {
            let normed = V::load(src.add(c)).mul(V::splat(factor));
            normed.mul(V::load(weights.add(c))).store(dst.add(c));
        }
    }
}
