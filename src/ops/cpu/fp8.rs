//! Rotates the keys of an fp8 cache where they lie: a tile is decoded, rotated and encoded again.
//!
//! Only the rotated channels are converted, so the others keep their bits.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use super::level::Level;
use super::rounding::to_f8e4m3;
use super::scatter::{Spacing, copy_heads};
use super::tile::{Extent, Heads, Tile};
use super::vector::{Kernel, Vector};

/// What all tiles of a cache have in common.
pub(super) struct RotateCodes {
    pub level: Level,
    pub scale: f32,
    /// Scratch memory for a tile's values.
    pub floats: Heads<f32>,
    /// Where the cache's channels are not adjacent: how they lie, and scratch memory for a tile.
    pub staging: Option<(Spacing, Heads<u8>)>,
}

impl RotateCodes {
    /// Rotates the codes in the tile's destination. Its source is not used.
    ///
    /// # Safety
    ///
    /// The tile must have no norm, and its angles must be valid. Its destination, with the spacing
    /// of `staging` if there is one, and the scratch memory must be valid for its extent and disjoint.
    pub unsafe fn run(&self, tile: &Tile<f32, u8>) {
        debug_assert!(tile.weights.is_null());
        let (extent, channels) = (tile.extent(), tile.channels);
        let adjacent = Spacing::adjacent(extent.head_dim);
        let rotated = Rotated {
            extent,
            channels: channels.start..channels.start + 2 * channels.pairs,
            codes: self.staging.map_or(tile.dst, |(_, scratch)| scratch),
            floats: self.floats,
            scale: self.scale,
        };
        // SAFETY: all three memories hold the extent. A tile that runs in place with no norm touches
        // only the rotated channels, which `Decode` has written.
        unsafe {
            if let Some((spacing, scratch)) = self.staging {
                copy_heads(extent, (tile.dst, spacing), (scratch, adjacent));
            }
            self.level.run(Decode(&rotated));
            let mut in_scratch = tile.between(self.floats, self.floats);
            in_scratch.prefetches = false;
            in_scratch.run(self.level);
            self.level.run(Encode(&rotated));
            if let Some((spacing, scratch)) = self.staging {
                copy_heads(extent, (scratch, adjacent), (tile.dst, spacing));
            }
        }
    }
}

/// The rotated channels of a tile, in two disjoint memories that are both valid for `extent`.
struct Rotated {
    extent: Extent,
    channels: Range<usize>,
    codes: Heads<u8>,
    floats: Heads<f32>,
    scale: f32,
}

impl Rotated {
    /// # Safety
    ///
    /// `from` and `to` must be the two memories, and `from` be initialised in these channels.
    #[inline(always)]
    unsafe fn map<A: Copy, B>(&self, from: Heads<A>, to: Heads<B>, convert: impl Fn(A) -> B) {
        let (start, len) = (self.channels.start, self.channels.len());
        debug_assert!(start + len <= self.extent.head_dim);
        for token in 0..self.extent.tokens {
            for head in 0..self.extent.heads {
                let (from, to) = (
                    from.at(token, head),
                    to.at(token, head).cast::<MaybeUninit<B>>(),
                );
                // SAFETY: the channels lie in this head, in two memories that are disjoint.
                let (from, to) = unsafe {
                    (
                        slice::from_raw_parts(from.add(start), len),
                        slice::from_raw_parts_mut(to.add(start), len),
                    )
                };
                for (to, &from) in to.iter_mut().zip(from) {
                    to.write(convert(from));
                }
            }
        }
    }
}

/// To run it, the codes must be initialised.
struct Decode<'a>(&'a Rotated);

impl Kernel for Decode<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Rotated {
            codes,
            floats,
            scale,
            ..
        } = *self.0;
        // SAFETY: these are the two memories, and the codes are initialised.
        unsafe {
            self.0
                .map(codes, floats, move |code| from_f8e4m3(code) * scale)
        }
    }
}

/// To run it, the values must be initialised.
struct Encode<'a>(&'a Rotated);

impl Kernel for Encode<'_> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Rotated {
            codes,
            floats,
            scale,
            ..
        } = *self.0;
        // SAFETY: these are the two memories, and the values are initialised.
        unsafe {
            self.0
                .map(floats, codes, move |value| to_f8e4m3(value / scale))
        }
    }
}

/// The value of an F8E4M3 code. It only selects, so that loops vectorise, and makes no subnormal f32.
#[inline(always)]
fn from_f8e4m3(code: u8) -> f32 {
    const NAN: i32 = 0x7f;
    const SMALLEST_NORMAL: i32 = 0x08;
    const BIAS_DIFFERENCE: u32 = (127 - 7) << 23;

    let magnitude = i32::from(code) & 0x7f;
    let normal = f32::from_bits(((magnitude as u32) << 20) + BIAS_DIFFERENCE);
    let subnormal = magnitude as f32 / 512.0;
    let finite = if magnitude < SMALLEST_NORMAL {
        subnormal
    } else {
        normal
    };
    let value = if magnitude == NAN { f32::NAN } else { finite };
    f32::from_bits(value.to_bits() | (u32::from(code) & 0x80) << 24)
}
