//! Cuts q and k into tiles of a few heads and tokens, which threads then share.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{DType, Result};
use half::{bf16, f16};

use super::level::{Kernel, Level};
use super::memory::{Addresses, addresses};
use super::threads::for_ranges;
use super::tile::Tile;
use super::vector::{Element, Vector};
use crate::ops::plan::{Plan, Strides, slot};
use crate::ops::storage::Buffers;

const TILE_TOKENS: usize = 8;

pub(in crate::ops) fn rotate(level: Level, plan: &Plan, buffers: &mut Buffers) -> Result<()> {
    let run = match buffers.get(slot::SRC[0])?.dtype() {
        DType::BF16 => run::<bf16>,
        DType::F16 => run::<f16>,
        DType::F64 => run::<f64>,
        _ => run::<f32>,
    };
    // SAFETY: the plan was checked against these buffers, which stay locked until we return.
    unsafe { run(level, plan, addresses(buffers)) };
    Ok(())
}

/// # Safety
///
/// `plan` must lie inside `addresses`, which hold `T`, and have passed `check_overlap`.
unsafe fn run<T: Element>(level: Level, plan: &Plan, addresses: Addresses) {
    let bytes = plan.batch * plan.tokens * plan.heads() * plan.head_dim * size_of::<T>();
    let (tiling, addresses) = (Tiling::new(plan), &addresses);
    for_ranges(plan.batch * tiling.bands * tiling.groups, bytes, |tiles| {
        let part = Part {
            plan,
            addresses,
            tiling,
            tiles,
        };
        // SAFETY: the caller's contract; and no two ranges share a tile, hence no written element.
        unsafe {
            if plan.block_pairs == 1 {
                level.run(Walk::<T, true>(part, PhantomData));
            } else {
                level.run(Walk::<T, false>(part, PhantomData));
            }
        }
    });
}

/// A tile is a group of heads in a band of tokens. Groups count fastest, then bands, then the batch.
#[derive(Clone, Copy)]
struct Tiling {
    heads_per_group: usize,
    /// Of q, and then of k.
    groups: usize,
    groups_of_q: usize,
    bands: usize,
    /// Whether a token's heads lie far apart, in runs too many for the CPU's own prefetcher.
    is_scattered: bool,
}

impl Tiling {
    fn new(plan: &Plan) -> Self {
        let is_head_major = |strides: Strides| plan.tokens > 1 && strides.token < strides.head;
        let reads = plan.operands.iter().any(|x| is_head_major(x.src));
        let writes = plan.operands.iter().any(|x| is_head_major(x.dst));
        // Heads that lie far apart tend to share a set of the cache, which has room for eight.
        let heads_per_group: usize = match (reads, writes) {
            (false, false) => 32,
            (true, true) => 4,
            _ => 8,
        };
        let groups = |i: usize| plan.operands[i].heads.div_ceil(heads_per_group);
        Self {
            heads_per_group,
            groups: groups(0) + groups(1),
            groups_of_q: groups(0),
            bands: plan.tokens.div_ceil(TILE_TOKENS),
            is_scattered: reads || writes,
        }
    }
}

/// One thread's share.
struct Part<'a> {
    plan: &'a Plan,
    addresses: &'a Addresses,
    tiling: Tiling,
    tiles: Range<usize>,
}

/// Its contract is that of [`run`].
struct Walk<'a, T, const INTERLEAVED: bool>(Part<'a>, PhantomData<T>);

impl<T: Element, const INTERLEAVED: bool> Kernel for Walk<'_, T, INTERLEAVED> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Part {
            plan,
            addresses,
            tiling,
            tiles,
        } = self.0;
        let table = addresses.of::<T::Float>(slot::TABLE).cast_const();
        for tile in tiles {
            let (band, group) = (tile / tiling.groups, tile % tiling.groups);
            let (i, group) = match group.checked_sub(tiling.groups_of_q) {
                None => (0, group),
                Some(group) => (1, group),
            };
            let (operand, head) = (plan.operands[i], group * tiling.heads_per_group);
            let batch = band / tiling.bands;
            let token = band % tiling.bands * TILE_TOKENS;
            let offset = |s: Strides| s.offset + batch * s.batch + head * s.head + token * s.token;
            let row = batch * plan.table_batch_stride + token * plan.table_token_stride;
            let tile = Tile::<T> {
                heads: tiling.heads_per_group.min(operand.heads - head),
                tokens: TILE_TOKENS.min(plan.tokens - token),
                src: addresses
                    .of::<T>(slot::SRC[i])
                    .wrapping_add(offset(operand.src)),
                dst: addresses
                    .of::<T>(slot::DST[i])
                    .wrapping_add(offset(operand.dst)),
                prefetches: tiling.is_scattered,
                src_strides: operand.src,
                dst_strides: operand.dst,
                cos: table.wrapping_add(plan.cos_offset + row),
                sin: table.wrapping_add(plan.sin_offset + row),
            };
            // SAFETY: each head of the tile is one that the plan describes.
            unsafe {
                if tile.are_channels_adjacent() {
                    tile.turn::<T::Lanes<V>, INTERLEAVED>(plan);
                } else {
                    tile.turn_strided(plan);
                }
                if operand.copies == 1 {
                    tile.copy_rest::<V>(plan);
                }
            }
        }
    }
}
