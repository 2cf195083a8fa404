//! Cuts each operand into tiles of a few heads and tokens. Threads share bands of tokens.

use std::mem::MaybeUninit;
use std::ops::Range;

use candle_core::Result;
use half::{bf16, f16};

use super::convert::Conversion;
use super::fp8::RotateCodes;
use super::level::Level;
use super::memory::{Addresses, addresses};
use super::norm::{TokenFactors, WidenWeights};
use super::scatter::{Spacing, copy_heads};
use super::slots::Slots;
use super::threads::for_plan_ranges;
use super::tile::{Extent, Heads, MAX_HEADS, MAX_TOKENS, Tile};
use super::vector::{Element, Float};
use crate::ops::plan::{Format, OperandPlan, Plan, Stored, Strides, buffer};
use crate::ops::storage::Buffers;

/// Elements of scratch memory that fit on the stack: the widest head in use, and eight of them.
const STACK_HEAD: usize = 512;
const STACK_TILE: usize = 8 * STACK_HEAD;

/// Few enough that a tile stays in the first-level cache from its norm to its last channel.
const fn band_tokens<T>() -> usize {
    match size_of::<T>() {
        2 => MAX_TOKENS,
        _ => MAX_TOKENS / 2,
    }
}

#[inline]
pub(in crate::ops) fn rotate(level: Level, plan: &Plan, buffers: &mut Buffers) -> Result<()> {
    let addresses = &addresses(buffers);
    for (operand, &slots) in plan.operands.iter().zip(&buffer::SLOTS) {
        if let Some(pages) = &operand.pages {
            // SAFETY: the slots' tensor lies inside this buffer, which stays locked until we return.
            unsafe { Slots::new(pages, addresses.of(slots)) }.check(plan)?;
        }
    }
    let run = match plan.format {
        Format::F32 => run::<f32>,
        Format::BF16 => run::<bf16>,
        Format::F16 => run::<f16>,
        Format::F64 => run::<f64>,
    };
    // SAFETY: each tensor of the plan has its dtype and lies inside its locked buffer, overlaps have
    // been refused, and the slots have just been checked.
    unsafe { run(level, plan, addresses) };
    Ok(())
}

/// # Safety
///
/// `plan` must lie inside `addresses`, which hold `T`, and have passed `check_overlap` and
/// [`Slots::check`].
unsafe fn run<T: Element>(level: Level, plan: &Plan, addresses: &Addresses) {
    let operands = plan.operands.iter();
    let bytes = operands
        .map(|x| plan.batch * plan.tokens * x.heads * x.channels.head_dim)
        .fold(0, usize::saturating_add)
        .saturating_mul(size_of::<T>());
    let bands = plan.batch * plan.tokens.div_ceil(band_tokens::<T>());
    for_plan_ranges(plan, bands, bytes, |bands| {
        for (index, operand) in plan.operands.iter().enumerate() {
            if operand.heads > 0 {
                let pass = Pass {
                    level,
                    plan,
                    operand,
                    index,
                    addresses,
                };
                // SAFETY: the plan fits the addresses. No two ranges share a token and no two tokens
                // a slot, so no other thread touches an element that this one writes.
                unsafe { pass.run::<T>(bands.clone()) }
            }
        }
    });
}

/// One thread's work on one operand.
///
/// Its unsafe methods have the contract of [`run`], and no other thread may have any of their `bands`.
/// Their `weights` are null without a norm, and otherwise hold a value for each channel that it spans.
struct Pass<'a> {
    level: Level,
    plan: &'a Plan,
    operand: &'a OperandPlan,
    index: usize,
    addresses: &'a Addresses<'a>,
}

impl Pass<'_> {
    #[inline(always)]
    unsafe fn run<T: Element>(&self, bands: Range<usize>) {
        let head_dim = self.operand.channels.head_dim;
        // SAFETY: the plan says that the weight has `len` values, and all of them are widened into
        // the scratch memory before any is read.
        unsafe {
            let Some(norm) = &self.operand.norm else {
                return self.with_weights::<T>(bands, std::ptr::null());
            };
            let len = head_dim * norm.heads(self.operand);
            let widen_and_run = |to| {
                self.level.run(WidenWeights::<T> {
                    norm,
                    len,
                    storage: self.addresses.of(buffer::WEIGHT[self.index]),
                    to,
                });
                self.with_weights::<T>(bands, to);
            };
            match norm.across_heads {
                true => with_scratch::<T::Float, STACK_TILE>(len, widen_and_run),
                false => with_scratch::<T::Float, STACK_HEAD>(len, widen_and_run),
            }
        }
    }

    unsafe fn with_weights<T: Element>(&self, bands: Range<usize>, weights: *const T::Float) {
        debug_assert_eq!(weights.is_null(), self.operand.norm.is_none());
        // SAFETY: a tile runs on the tensors themselves only where both have adjacent channels of `T`.
        // The plan lies inside them, and they are the same view or do not overlap.
        unsafe {
            if self.operand.dst_format != Stored::Float(T::FORMAT) {
                return match (self.operand.in_cache, self.operand.dst_format) {
                    (true, Stored::F8E4M3 { scale }) => self.in_fp8(bands, scale),
                    _ => self.converted::<T>(bands, weights),
                };
            }
            if self.gathers() || self.scatters() {
                return self.staged::<T>(bands, weights);
            }
            self.for_tiles::<T, T>(bands, self.heads_per_tile(), weights, |tile| {
                tile.run(self.level)
            })
        }
    }

    /// Tiles need adjacent channels. Any others are gathered and scattered through scratch memory.
    #[inline(never)]
    unsafe fn staged<T: Element>(&self, bands: Range<usize>, weights: *const T::Float) {
        let (gathers, scatters) = (self.gathers(), self.scatters());
        let (from, to) = (self.src_spacing(), self.dst_spacing());
        let room = self.scratch_extent::<T>();
        let adjacent = Spacing::adjacent(room.head_dim);
        with_scratch::<T, STACK_TILE>(room.elements(), |first| {
            let scratch = room.packed_at(first);
            // SAFETY: these are the spacings of the two tensors. The scratch memory holds a tile, and
            // all of it is written before it is read: by the gather, or by a tile that is not in place.
            unsafe {
                self.for_tiles::<T, T>(bands, room.heads, weights, |tile| {
                    let extent = tile.extent();
                    if tile.is_copy() {
                        return copy_heads(extent, (tile.src, from), (tile.dst, to));
                    }
                    let mut staged = *tile;
                    if gathers {
                        copy_heads(extent, (tile.src, from), (scratch, adjacent));
                        staged.src = scratch;
                    }
                    if scatters {
                        staged.dst = scratch;
                    }
                    staged.run(self.level);
                    if scatters {
                        copy_heads(extent, (scratch, adjacent), (tile.dst, to));
                    }
                })
            }
        })
    }

    #[inline(never)]
    unsafe fn converted<T: Element>(&self, bands: Range<usize>, weights: *const T::Float) {
        let room = self.scratch_extent::<T>();
        let run = |scatter| {
            with_scratch::<T::Float, STACK_TILE>(room.elements(), |floats| {
                let conversion = Conversion {
                    level: self.level,
                    stored: self.operand.dst_format,
                    src_step: self.operand.src.channel,
                    floats: room.packed_at(floats),
                    scatter,
                };
                // SAFETY: the destination has the stored type, tensors of two dtypes share no memory,
                // and each scratch memory holds a tile.
                unsafe {
                    self.for_tiles::<T, u8>(bands, room.heads, weights, |tile| conversion.run(tile))
                }
            })
        };
        match self.scatters() {
            true => with_scratch::<f64, STACK_TILE>(room.elements(), |rounded| {
                run(Some((self.dst_spacing(), rounded)))
            }),
            false => run(None),
        }
    }

    /// Rotates the keys of an fp8 cache where they lie.
    #[inline(never)]
    unsafe fn in_fp8(&self, bands: Range<usize>, scale: f32) {
        let (room, spacing) = (self.scratch_extent::<f32>(), self.dst_spacing());
        with_scratch::<f32, STACK_TILE>(room.elements(), |floats| {
            with_scratch::<u8, STACK_TILE>(room.elements(), |codes| {
                let rotate = RotateCodes {
                    level: self.level,
                    scale,
                    floats: room.packed_at(floats),
                    staging: self.scatters().then(|| (spacing, room.packed_at(codes))),
                };
                // SAFETY: the destination holds fp8, and each scratch memory holds a tile.
                unsafe {
                    self.for_tiles::<f32, u8>(bands, room.heads, std::ptr::null(), |tile| {
                        rotate.run(tile)
                    })
                }
            })
        })
    }

    fn gathers(&self) -> bool {
        !self
            .src_spacing()
            .is_adjacent(self.operand.channels.head_dim)
    }

    fn src_spacing(&self) -> Spacing {
        match self.operand.in_cache {
            true => self.dst_spacing(),
            false => Spacing {
                channel: self.operand.src.channel,
                ..Spacing::adjacent(self.operand.channels.head_dim)
            },
        }
    }

    fn scatters(&self) -> bool {
        !self
            .dst_spacing()
            .is_adjacent(self.operand.channels.head_dim)
    }

    fn dst_spacing(&self) -> Spacing {
        let operand = self.operand;
        let (run, run_stride) = match &operand.pages {
            Some(pages) => (pages.run, pages.run_stride),
            None => (operand.channels.head_dim, 0),
        };
        Spacing {
            channel: operand.dst.channel,
            run,
            run_stride,
        }
    }

    /// The largest tile that goes through scratch memory.
    fn scratch_extent<T>(&self) -> Extent {
        let head_dim = self.operand.channels.head_dim;
        let tokens = band_tokens::<T>().min(self.plan.tokens);
        Extent {
            heads: (STACK_TILE / (tokens * head_dim)).clamp(1, MAX_HEADS / MAX_TOKENS),
            tokens,
            head_dim,
        }
    }

    /// Whether a token's heads lie far apart, in runs too many for the CPU's own prefetcher.
    fn is_head_major(&self, strides: Strides) -> bool {
        self.plan.tokens > 1 && strides.token < strides.head
    }

    fn heads_per_tile(&self) -> usize {
        // Heads that lie far apart tend to share a set of the cache, which has room for eight.
        match [self.operand.src, self.operand.dst].map(|strides| self.is_head_major(strides)) {
            [false, false] => MAX_HEADS / MAX_TOKENS,
            [true, true] => 4,
            _ => 8,
        }
    }

    /// The tile at the first head of the first token, as yet of no size.
    #[inline(always)]
    fn first_tile<T: Element, D>(&self, dst: &Strides, weights: *const T::Float) -> Tile<T, D> {
        let (plan, operand, addresses) = (self.plan, self.operand, self.addresses);
        let table = |buffer| addresses.of::<T::Float>(buffer).cast_const();
        Tile {
            heads: 0,
            tokens: 0,
            channels: operand.channels,
            src: Heads::new(addresses.of(buffer::SRC[self.index]), &operand.src),
            dst: Heads::new(addresses.of(buffer::DST[self.index]), dst),
            cos: table(buffer::TABLE).wrapping_add(plan.cos_offset),
            sin: table(buffer::SIN).wrapping_add(plan.sin_offset),
            row_stride: plan.table_token_stride,
            scales: plan.scales.map(Float::nearest),
            weights,
            token_factors: std::ptr::null(),
            eps: Float::nearest(operand.norm.map_or(0.0, |norm| norm.eps)),
            prefetches: self.is_head_major(operand.src) || self.is_head_major(operand.dst),
        }
    }

    /// Visits tiles that cover the bands, but for skipped tokens, and lie inside the plan.
    ///
    /// `D` is `T`, or else `u8` to address a destination of any dtype in bytes.
    #[inline(always)]
    unsafe fn for_tiles<T: Element, D: Copy>(
        &self,
        bands: Range<usize>,
        heads_per_tile: usize,
        weights: *const T::Float,
        visit: impl Fn(&Tile<T, D>),
    ) {
        let (plan, operand) = (self.plan, self.operand);
        let slots = operand.pages.as_ref().map(|pages| {
            // SAFETY: the slots lie inside this buffer, and are read only at the plan's tokens.
            unsafe { Slots::new(pages, self.addresses.of(buffer::SLOTS[self.index])) }
        });
        let dst_strides = match size_of::<D>() {
            1 => in_bytes(operand.dst, operand.dst_format),
            _ => operand.dst,
        };
        let mut tile = self.first_tile::<T, D>(&dst_strides, weights);
        let Tile {
            src, dst, cos, sin, ..
        } = tile;
        let mut token_factors = [MaybeUninit::<T::Float>::uninit(); MAX_TOKENS];
        let token_factors = token_factors.as_mut_ptr().cast::<T::Float>();
        let follows_slots = operand.in_cache && size_of::<D>() > 1 && !self.scatters();
        let bands_per_row = plan.tokens.div_ceil(band_tokens::<T>());
        for band in bands {
            let batch = band / bands_per_row;
            let mut token = band % bands_per_row * band_tokens::<T>();
            let end = plan.tokens.min(token + band_tokens::<T>());
            while token < end {
                let run = match &slots {
                    Some(slots) => slots.run(batch, token..end),
                    None => Some(([batch, token], end - token)),
                };
                let Some(([block, place], tokens)) = run else {
                    token += 1;
                    continue;
                };
                let row = batch * plan.table_batch_stride + token * plan.table_token_stride;
                (tile.cos, tile.sin) = (cos.wrapping_add(row), sin.wrapping_add(row));
                let [src_row, src_token] = match operand.in_cache {
                    true => [block, place],
                    false => [batch, token],
                };
                tile.src.first = src
                    .at(src_token, 0)
                    .wrapping_add(src_row * operand.src.batch);
                tile.dst.first = dst.at(place, 0).wrapping_add(block * dst_strides.batch);
                debug_assert!(tokens <= MAX_TOKENS);
                tile.tokens = tokens;
                if let Some(slots) = slots.as_ref().filter(|_| follows_slots) {
                    // A lone token's successor is anywhere, so its stride is free to point there for
                    // the prefetch. A step backwards wraps around.
                    let next = (tokens == 1)
                        .then(|| slots.place(batch, token + 1, plan))
                        .flatten();
                    let stride = next.map_or(dst.token, |[block, place]| {
                        let next = dst.at(place, 0).wrapping_add(block * dst_strides.batch);
                        next.addr().wrapping_sub(tile.dst.first.addr()) / size_of::<D>()
                    });
                    (tile.src.token, tile.dst.token, tile.prefetches) =
                        (stride, stride, next.is_some());
                }
                if operand.norm.is_some_and(|norm| norm.across_heads) {
                    (tile.heads, tile.weights) = (operand.heads, weights);
                    let factors = TokenFactors {
                        extent: tile.extent(),
                        src: tile.src,
                        step: operand.src.channel,
                        eps: tile.eps,
                        to: token_factors,
                    };
                    // SAFETY: these are all heads of some tokens of the source, and a band has at
                    // most `MAX_TOKENS`.
                    unsafe { self.level.run(factors) };
                    tile.token_factors = token_factors;
                }
                let mut heads_left = operand.heads;
                while heads_left > 0 {
                    tile.heads = heads_per_tile.min(heads_left);
                    visit(&tile);
                    tile.src.first = tile.src.at(0, tile.heads);
                    tile.dst.first = tile.dst.at(0, tile.heads);
                    tile.weights = tile
                        .weights
                        .wrapping_add(tile.heads * tile.weights_per_head());
                    heads_left -= tile.heads;
                }
                token += tokens;
            }
        }
    }
}

fn in_bytes(strides: Strides, stored: Stored) -> Strides {
    let size = match stored {
        Stored::F8E4M3 { .. } => 1,
        Stored::Float(Format::BF16 | Format::F16) => 2,
        Stored::Float(Format::F32) => 4,
        Stored::Float(Format::F64) => 8,
    };
    // These wrap only in a cache with no slots, where nothing is written.
    Strides {
        offset: strides.offset.wrapping_mul(size),
        batch: strides.batch.wrapping_mul(size),
        head: strides.head.wrapping_mul(size),
        token: strides.token.wrapping_mul(size),
        channel: strides.channel.wrapping_mul(size),
    }
}

/// Lends `len` elements that are not initialised: from the stack, if there are at most `N`.
#[inline(never)]
fn with_scratch<T: Copy, const N: usize>(len: usize, work: impl FnOnce(*mut T)) {
    #[repr(align(64))]
    struct Aligned<T>(T);

    let mut stack = Aligned([MaybeUninit::<T>::uninit(); N]);
    let mut heap = Vec::with_capacity(if len > N { len } else { 0 });
    work(match len > N {
        true => heap.as_mut_ptr(),
        false => stack.0.as_mut_ptr().cast(),
    })
}
