//! Walks q and k in an order that suits their memory, and turns one head at a time.

use std::marker::PhantomData;
use std::ops::Range;

use candle_core::{DType, Result};
use half::{bf16, f16};

use super::for_ranges;
use super::level::{Kernel, Level};
use super::memory::{Addresses, addresses};
use super::vector::{Element, Float, Scalar, Vector};
use crate::ops::plan::{Plan, slot};
use crate::ops::storage::Buffers;

/// Tokens whose table rows stay in the first-level cache while every head passes over them.
const TILE_TOKENS: usize = 16;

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
    let rows = plan.batch * plan.tokens;
    let bytes = rows * plan.heads() * plan.head_dim * size_of::<T>();
    let addresses = &addresses;
    for_ranges(rows, bytes, |rows| {
        let part = Part {
            plan,
            addresses,
            rows,
        };
        // SAFETY: the caller's contract; and no two ranges share a row, hence no written element.
        unsafe {
            if plan.block_pairs == 1 {
                level.run(Walk::<T, true>(part, PhantomData));
            } else {
                level.run(Walk::<T, false>(part, PhantomData));
            }
        }
    });
}

/// One thread's share: rows of `batch * tokens`, with all their heads.
struct Part<'a> {
    plan: &'a Plan,
    addresses: &'a Addresses,
    rows: Range<usize>,
}

/// Its contract is that of [`run`].
struct Walk<'a, T, const INTERLEAVED: bool>(Part<'a>, PhantomData<T>);

/// A loop over heads or tokens, with its strides.
#[derive(Clone, Copy)]
struct Loop {
    count: usize,
    src: usize,
    dst: usize,
    table: usize,
}

impl<T: Element, const INTERLEAVED: bool> Kernel for Walk<'_, T, INTERLEAVED> {
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let Part {
            plan,
            addresses,
            mut rows,
        } = self.0;
        // A copy, which the compiler can see that no store changes.
        let plan = *plan;
        while !rows.is_empty() {
            let (batch, token) = (rows.start / plan.tokens, rows.start % plan.tokens);
            let tokens = TILE_TOKENS.min(plan.tokens - token).min(rows.len());
            rows.start += tokens;
            let row = batch * plan.table_batch_stride + token * plan.table_token_stride;
            let table = addresses.of::<T::Float>(slot::TABLE).cast_const();

            for (i, operand) in plan.operands.iter().enumerate() {
                let (src, dst) = (operand.src, operand.dst);
                let first = Head::<T> {
                    src: (addresses.of::<T>(slot::SRC[i]))
                        .wrapping_add(src.offset + batch * src.batch + token * src.token),
                    dst: (addresses.of::<T>(slot::DST[i]))
                        .wrapping_add(dst.offset + batch * dst.batch + token * dst.token),
                    cos: table.wrapping_add(plan.cos_offset + row),
                    sin: table.wrapping_add(plan.sin_offset + row),
                };
                let by_head = Loop {
                    count: operand.heads,
                    src: src.head,
                    dst: dst.head,
                    table: 0,
                };
                let by_token = Loop {
                    count: tokens,
                    src: src.token,
                    dst: dst.token,
                    table: plan.table_token_stride,
                };
                // The inner loop is the one that writes in sequence.
                let (outer, inner) = if tokens > 1 && dst.token < dst.head {
                    (by_head, by_token)
                } else {
                    (by_token, by_head)
                };
                for o in 0..outer.count {
                    let first = first.step(outer, o);
                    // SAFETY: each of these heads is one that the plan describes.
                    unsafe {
                        if (src.channel, dst.channel) == (1, 1) {
                            for i in 0..inner.count {
                                let head = first.step(inner, i);
                                head.turn::<T::Lanes<V>, INTERLEAVED>(&plan);
                                if operand.copies == 1 {
                                    head.copy_rest(&plan);
                                }
                            }
                        } else {
                            for i in 0..inner.count {
                                first
                                    .step(inner, i)
                                    .turn_strided(&plan, src.channel, dst.channel);
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Channel 0 of one token's head, and that token's table row.
///
/// The unsafe methods need these to be valid for the plan's `head_dim` and `pairs`, and the CPU to
/// support the vector. `src` and `dst` are equal or disjoint.
#[derive(Clone, Copy)]
struct Head<T: Element> {
    src: *const T,
    dst: *mut T,
    cos: *const T::Float,
    sin: *const T::Float,
}

impl<T: Element> Head<T> {
    #[inline(always)]
    fn step(self, along: Loop, steps: usize) -> Self {
        Self {
            src: self.src.wrapping_add(steps * along.src),
            dst: self.dst.wrapping_add(steps * along.dst),
            cos: self.cos.wrapping_add(steps * along.table),
            sin: self.sin.wrapping_add(steps * along.table),
        }
    }

    /// Turns all pairs of a head whose channels are adjacent.
    #[inline(always)]
    unsafe fn turn<V: Vector<Float = T::Float>, const INTERLEAVED: bool>(self, plan: &Plan) {
        let run = if INTERLEAVED {
            plan.pairs
        } else {
            plan.block_pairs
        };
        let mut first = 0;
        while first < plan.pairs {
            let (mut pair, end) = (first, first + run);
            // SAFETY: the type's contract; the pairs lie in `0..plan.pairs`.
            unsafe {
                self.turn_while_full::<V, INTERLEAVED>(plan, first, &mut pair, end);
                if pair < end {
                    self.turn_while_full::<V::Narrower, INTERLEAVED>(plan, first, &mut pair, end);
                    self.turn_while_full::<Scalar<_>, INTERLEAVED>(plan, first, &mut pair, end);
                }
            }
            first = end;
        }
    }

    /// Advances `pair` towards `end` by whole vectors, in the block that begins at pair `first`.
    #[inline(always)]
    unsafe fn turn_while_full<V: Vector<Float = T::Float>, const INTERLEAVED: bool>(
        self,
        plan: &Plan,
        first: usize,
        pair: &mut usize,
        end: usize,
    ) {
        while *pair + V::LANES <= end {
            // SAFETY: the type's contract; these are the channels of pairs below `end`.
            unsafe {
                if INTERLEAVED {
                    let channel = plan.start + 2 * *pair;
                    let (a, b) = V::load_pairs(self.src.add(channel));
                    let (a, b) = self.turn_lanes(plan, *pair, a, b);
                    V::store_pairs(a, b, self.dst.add(channel));
                } else {
                    let channel = plan.start + first + *pair;
                    let partner = channel + plan.block_pairs;
                    let (a, b) = (
                        V::load(self.src.add(channel)),
                        V::load(self.src.add(partner)),
                    );
                    let (a, b) = self.turn_lanes(plan, *pair, a, b);
                    a.store(self.dst.add(channel));
                    b.store(self.dst.add(partner));
                }
            }
            *pair += V::LANES;
        }
    }

    /// The rotation itself, of the pairs from `pair` on.
    #[inline(always)]
    unsafe fn turn_lanes<V>(self, plan: &Plan, pair: usize, a: V, b: V) -> (V, V)
    where
        V: Vector<Float = T::Float>,
    {
        let [cos_scale, sin_scale] = T::Float::scales(plan);
        // SAFETY: the type's contract; the caller has `V::LANES` pairs left.
        unsafe {
            let cos = V::load(self.cos.add(pair)).mul(V::splat(cos_scale));
            let sin = V::load(self.sin.add(pair)).mul(V::splat(sin_scale));
            (a.mul_sub(cos, b.mul(sin)), b.mul_add(cos, a.mul(sin)))
        }
    }

    /// Copies the channels that do not turn, for a head whose channels are adjacent.
    #[inline(always)]
    unsafe fn copy_rest(self, plan: &Plan) {
        let end = plan.start + 2 * plan.pairs;
        // SAFETY: the type's contract; both ranges lie in `0..head_dim`.
        unsafe {
            if plan.start > 0 {
                self.dst.copy_from(self.src, plan.start);
            }
            if end < plan.head_dim {
                self.dst
                    .add(end)
                    .copy_from(self.src.add(end), plan.head_dim - end);
            }
        }
    }

    /// Turns and copies a head whose channels lie these strides apart.
    #[inline(always)]
    unsafe fn turn_strided(self, plan: &Plan, src_stride: usize, dst_stride: usize) {
        let src = |channel: usize| self.src.wrapping_add(channel * src_stride);
        let dst = |channel: usize| self.dst.wrapping_add(channel * dst_stride);
        // SAFETY: the type's contract; every channel lies in `0..head_dim`.
        unsafe {
            for first in (0..plan.pairs).step_by(plan.block_pairs) {
                for pair in first..first + plan.block_pairs {
                    let channel = plan.start + first + pair;
                    let partner = channel + plan.block_pairs;
                    let (a, b) = (Scalar::load(src(channel)), Scalar::load(src(partner)));
                    let (a, b) = self.turn_lanes(plan, pair, a, b);
                    a.store(dst(channel));
                    b.store(dst(partner));
                }
            }
            for channel in (0..plan.start).chain(plan.start + 2 * plan.pairs..plan.head_dim) {
                dst(channel).write(src(channel).read());
            }
        }
    }
}
