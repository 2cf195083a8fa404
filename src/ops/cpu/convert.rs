//! Writes a tile to a destination of another dtype.
//!
//! A kernel for every two dtypes would be five times the code. Instead a tile is widened to the type
//! of the arithmetic, turned and rounded, all in scratch memory that stays in the first-level cache.

use std::mem::MaybeUninit;
use std::slice;

use half::{bf16, f16};

use super::level::Level;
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
    /// The tile's contract must hold with these steps and spacings, and the destination be of the
    /// stored type. The source, the destination and the scratch memory must be disjoint.
    #[inline]
    pub unsafe fn run<T: Element<Float = F>>(&self, tile: &Tile<T, u8>) {
        let extent = tile.extent();
        let mut from = tile.src.cast::<F>();
        // SAFETY: the caller's contract. Each stage writes every channel that the next one reads.
        unsafe {
            if T::FORMAT != F::FORMAT || self.src_step != 1 {
                self.level.run(Widen(self, extent, tile.src));
                from = self.floats;
            }
            if !tile.is_copy() {
                tile.between(from, self.floats).run(self.level);
                from = self.floats;
            }
            self.level.run(Round {
                conversion: self,
                extent,
                from,
                to: tile.dst,
            });
        }
    }
}

/// Reads a source into the scratch memory. It has the contract of [`Conversion::run`].
struct Widen<'a, T: Element>(&'a Conversion<T::Float>, Extent, Heads<T>);

impl<T: Element> Kernel for Widen<'_, T> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Self(conversion, extent, src) = self;
        for head in 0..extent.heads {
            for token in 0..extent.tokens {
                let (from, to) = (src.at(token, head), conversion.floats.at(token, head));
                // SAFETY: the type's contract.
                unsafe { widen::<T, T::Lanes<V>>(from, conversion.src_step, to, extent.head_dim) }
            }
        }
    }
}

/// Writes the destination. It has the contract of [`Conversion::run`].
struct Round<'a, F> {
    conversion: &'a Conversion<F>,
    extent: Extent,
    from: Heads<F>,
    to: Heads<u8>,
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
        // SAFETY: the type's contract, and each arm writes the stored type.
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
    /// The type's contract, with `D` the stored type. Those channels must fill whole vectors, and
    /// there must be none unless `F` is f32 and `D` is f16.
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
        // SAFETY: the caller's contract.
        unsafe {
            for head in 0..extent.heads {
                for token in 0..extent.tokens {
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
