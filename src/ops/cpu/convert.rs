//! Writes a tile to a destination of another dtype.
//!
//! A kernel for every two dtypes would be five times the code. Instead a tile is widened to the type
//! of the arithmetic, rotated and rounded, all in scratch memory that stays in the first-level cache.

use std::mem::MaybeUninit;
use std::slice;

use half::{bf16, f16};

use super::level::Level;
use super::memory::{CACHE_LINE, prefetch};
use super::rounding::to_f8e4m3;
use super::scatter::{Spacing, copy_heads};
use super::tile::{Extent, Heads, Tile};
use super::vector::{Element, Float, Kernel, Vector, widen};
use crate::ops::plan::{Format, Stored};

/// What all tiles of an operand have in common.
pub(super) struct Conversion<F> {
    pub level: Level,
    pub stored: Stored,
    /// How far apart the source's channels are.
    pub src_step: usize,
    /// Scratch memory for a tile, in the type of the arithmetic.
    pub floats: Heads<F>,
    /// Where the destination's channels are not adjacent: how they lie, and room for a tile of f64.
    pub scatter: Option<(Spacing, *mut f64)>,
}

impl<F: Float> Conversion<F> {
    /// The tile's destination is given in bytes.
    ///
    /// # Safety
    ///
    /// The tile's angles and weights must be valid. Its source at `src_step`, its destination in the
    /// stored type and the spacing of `scatter`, and each scratch memory must all be valid for its
    /// extent, and be disjoint.
    #[inline]
    pub unsafe fn run<T: Element<Float = F>>(&self, tile: &Tile<T, u8>) {
        let extent = tile.extent();
        let from_src = tile.src.cast::<F>();
        let mut from = from_src;
        let widens = T::FORMAT != F::FORMAT || self.src_step != 1;
        // SAFETY: each memory holds the extent. The source is read as `F` only if it holds that type
        // in adjacent channels, and each stage writes every channel that the next one reads.
        unsafe {
            if widens {
                self.level.run(Widen(self, extent, tile.src));
                from = self.floats;
            }
            if !tile.is_copy() {
                let mut in_scratch = tile.between(from, self.floats);
                in_scratch.prefetches &= !widens;
                in_scratch.run(self.level);
                from = self.floats;
            }
            self.level.run(Round {
                conversion: self,
                extent,
                from,
                to: tile.dst,
                next_source: (!widens).then(|| from_src.moved_to(from_src.at(extent.tokens, 0))),
            });
        }
    }
}

/// Reads a source into the scratch memory. To run it, both must be valid for the extent.
struct Widen<'a, T: Element>(&'a Conversion<T::Float>, Extent, Heads<T>);

impl<T: Element> Kernel for Widen<'_, T> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Self(conversion, extent, src) = self;
        for head in 0..extent.heads {
            for token in 0..extent.tokens {
                let (from, to) = (src.at(token, head), conversion.floats.at(token, head));
                // SAFETY: the CPU supports `V`. This head lies in the extent, with its channels
                // `src_step` apart in the source and adjacent in the scratch memory.
                unsafe { widen::<T, T::Lanes<V>>(from, conversion.src_step, to, extent.head_dim) }
            }
        }
    }
}

/// Writes the destination.
///
/// To run it, `from` must hold the extent, and `to` have room for it in the stored type and the
/// spacing of `scatter`. They must be disjoint from each other and from the room of `scatter`.
struct Round<'a, F> {
    conversion: &'a Conversion<F>,
    extent: Extent,
    from: Heads<F>,
    to: Heads<u8>,
    /// The same heads in the tokens that follow, only to prefetch them.
    next_source: Option<Heads<F>>,
}

impl<F: Float> Kernel for Round<'_, F> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        // Plain loops are vectorised by the compiler, under the caller's features. The one to f16 is
        // not, because `half` looks for the CPU's instruction at each value.
        let f16_channels = match F::FORMAT {
            Format::F32 => self.extent.head_dim / V::LANES * V::LANES,
            Format::F64 | Format::BF16 | Format::F16 => 0,
        };
        // SAFETY: the CPU supports `V`, the memories are valid, and each arm writes the stored type.
        unsafe {
            match self.conversion.stored {
                Stored::Float(Format::F64) => self.store::<V, f64>(0, F::into),
                Stored::Float(Format::F32) => self.store::<V, f32>(0, |x| x.into() as f32),
                Stored::Float(Format::BF16) => {
                    self.store::<V, _>(0, |x| bf16::from_f32(x.for_rounding()))
                }
                Stored::Float(Format::F16) => {
                    self.store::<V, _>(f16_channels, |x| f16::from_f32(x.for_rounding()))
                }
                Stored::F8E4M3 { scale } => {
                    self.store::<V, u8>(0, move |x| to_f8e4m3((x / scale.into()).for_rounding()))
                }
            }
        }
    }
}

impl<F: Float> Round<'_, F> {
    /// Stores the first `f16_channels` of each head through `V`, and the others through `round`.
    ///
    /// # Safety
    ///
    /// The CPU must support `V`, the memories be valid as the type states, and `D` be the stored type.
    /// Those channels must fill whole vectors, and there must be none unless `F` is f32 and `D` is f16.
    #[inline(always)]
    unsafe fn store<V: Vector<Float = f32>, D: Copy>(
        &self,
        f16_channels: usize,
        round: impl Fn(F) -> D,
    ) {
        let Self { extent, from, .. } = *self;
        let Conversion {
            floats, scatter, ..
        } = *self.conversion;
        let dst = self.to.cast::<D>();
        let to = scatter.map_or(dst, |(_, scratch)| floats.moved_to(scratch.cast()));
        let left = extent.head_dim - f16_channels;
        debug_assert!(f16_channels.is_multiple_of(V::LANES) && size_of::<D>() <= size_of::<f64>());
        // SAFETY: each head lies in the extent, and its channels are adjacent in `from` and in `to`,
        // which are disjoint. The room of `scatter` is written in full before it is copied out.
        unsafe {
            for head in 0..extent.heads {
                for token in 0..extent.tokens {
                    // Only rounding to fp8 takes long enough to hide a wait for memory.
                    if let Some(next) = self.next_source.filter(|_| size_of::<D>() == 1) {
                        for c in (0..extent.head_dim).step_by(CACHE_LINE / size_of::<F>()) {
                            prefetch(next.at(token, head).wrapping_add(c));
                        }
                    }
                    let (from, to) = (from.at(token, head), to.at(token, head));
                    for c in (0..f16_channels / V::LANES).map(|i| i * V::LANES) {
                        V::load(from.add(c).cast::<f32>()).store(to.add(c).cast::<f16>());
                    }
                    let from = slice::from_raw_parts(from.add(f16_channels), left);
                    let to = slice::from_raw_parts_mut(
                        to.add(f16_channels).cast::<MaybeUninit<D>>(),
                        left,
                    );
                    for (to, &from) in to.iter_mut().zip(from) {
                        to.write(round(from));
                    }
                }
            }
            if let Some((spacing, _)) = scatter {
                copy_heads(
                    extent,
                    (to, Spacing::adjacent(extent.head_dim)),
                    (dst, spacing),
                );
            }
        }
    }
}
