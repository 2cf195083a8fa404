//! Fills a table with cosines and sines. `kernels/table.h` does the same arithmetic on GPUs.

use std::mem::MaybeUninit;
use std::ops::Range;

use candle_core::{DType, Result};

use super::level::Level;
use super::memory::{Addresses, addresses};
use super::threads::for_ranges;
use super::vector::{Float, Kernel, Vector};
use crate::ops::storage::Buffers;
use crate::ops::table::{Angles, IdKind, Segment, TablePlan, buffer};

/// Pairs whose phases are found together, so that their sines can be vectorised.
const CHUNK: usize = 64;
const TWO_TO_32: f32 = 4_294_967_296.0;

pub(in crate::ops) fn table(
    level: Level,
    plan: &TablePlan,
    angles: &Angles,
    buffers: &mut Buffers,
) -> Result<()> {
    let dtype = buffers.get(buffer::TABLE)?.dtype();
    let addresses = &addresses(buffers);
    let rows = plan.batch * plan.tokens;
    for_ranges(
        rows,
        2 * rows * plan.pairs * dtype.size_in_bytes(),
        |rows| {
            let fill = Fill {
                plan,
                angles,
                addresses,
                dtype,
                rows,
            };
            // SAFETY: the plan was checked against these buffers, which stay locked until we return,
            // and no two ranges share a row.
            unsafe { level.run(fill) }
        },
    );
    Ok(())
}

/// To run it, `addresses` must hold the plan's ids and a table of `dtype`, in which nothing else
/// touches `rows`.
struct Fill<'a> {
    plan: &'a TablePlan,
    angles: &'a Angles,
    addresses: &'a Addresses<'a>,
    dtype: DType,
    rows: Range<usize>,
}

#[derive(Clone, Copy, Default)]
struct Position {
    whole: i64,
    /// In `-1..1`.
    fraction: f32,
}

impl Kernel for Fill<'_> {
    /// The loops are plain, and are vectorised by the compiler under the caller's features.
    #[inline(always)]
    unsafe fn run<V: Vector<Float = f32>>(self) {
        let (mut one, mut several);
        let positions: &mut [Position] = if self.plan.axis_stride == 0 {
            one = [Position::default()];
            &mut one
        } else {
            several = vec![Position::default(); self.angles.axis_count];
            &mut several
        };
        for row in self.rows.clone() {
            let (segment, axes) = (self.angles.segment(row), &self.angles.axes);
            // SAFETY: `row` is one of our rows and is visited once, `positions` is as long as the
            // ids have axes, and each arm names the table's dtype.
            unsafe {
                for (axis, position) in positions.iter_mut().enumerate() {
                    *position = self.position(axis, row);
                }
                match self.dtype {
                    DType::F64 => fill_f64(segment, axes, positions, self.row(row)),
                    DType::F32 => fill_f32(segment, axes, positions, self.row(row)),
                    other => unreachable!("`table_with` refuses {other:?}"),
                }
            }
        }
    }
}

/// The cosines and the sines of one token.
type Row<'a, F> = [&'a mut [MaybeUninit<F>]; 2];

impl Fill<'_> {
    /// # Safety
    ///
    /// The type's contract must hold, with `row` in `rows` and `axis` among the ids' axes.
    #[inline(always)]
    unsafe fn position(&self, axis: usize, row: usize) -> Position {
        let Self {
            plan, addresses, ..
        } = self;
        let (batch, token) = (row / plan.tokens, row % plan.tokens);
        let index = plan.id_offset
            + axis * plan.axis_stride
            + batch * plan.batch_stride
            + token * plan.token_stride;
        debug_assert!(self.rows.contains(&row) && axis < self.angles.axis_count);
        // SAFETY: `index` is that of an element of the ids, whose dtype is `id_kind`.
        let (whole, fraction) = unsafe {
            match plan.id_kind {
                IdKind::Absent => (0, 0.0),
                IdKind::U32 => (
                    addresses.of::<u32>(buffer::IDS).add(index).read().into(),
                    0.0,
                ),
                IdKind::I32 => (
                    addresses.of::<i32>(buffer::IDS).add(index).read().into(),
                    0.0,
                ),
                IdKind::I64 => (addresses.of::<i64>(buffer::IDS).add(index).read(), 0.0),
                IdKind::F32 => {
                    let id = addresses.of::<f32>(buffer::IDS).add(index).read();
                    (id as i64, id.fract())
                }
            }
        };
        let whole = (plan.step * token as i64)
            .wrapping_add(plan.start)
            .wrapping_add(whole);
        Position { whole, fraction }
    }

    /// # Safety
    ///
    /// The type's contract must hold, with `row` in `rows`, asked for once, and `F` the dtype.
    #[inline(always)]
    unsafe fn row<'a, F>(&self, row: usize) -> Row<'a, F> {
        let TablePlan {
            batch,
            tokens,
            pairs,
            ..
        } = *self.plan;
        let table = self.addresses.of::<MaybeUninit<F>>(buffer::TABLE);
        debug_assert!(self.rows.contains(&row) && row < batch * tokens);
        // SAFETY: the table has `2 * batch * tokens` rows, and nothing else touches these two.
        [row, batch * tokens + row]
            .map(|row| unsafe { std::slice::from_raw_parts_mut(table.add(row * pairs), pairs) })
    }
}

fn fill_f64(segment: &Segment, axes: &[usize], positions: &[Position], [cos, sin]: Row<f64>) {
    for (pair, (radians, axis)) in segment.steps.radians.iter().zip(axes).enumerate() {
        let position = positions.get(*axis).unwrap_or(&positions[0]);
        let angle = (position.whole as f64 + f64::from(position.fraction)) * radians;
        let (sine, cosine) = angle.sin_cos();
        cos[pair].write(cosine * segment.scale);
        sin[pair].write(sine * segment.scale);
    }
}

#[inline(always)]
fn fill_f32(segment: &Segment, axes: &[usize], positions: &[Position], [cos, sin]: Row<f32>) {
    let (fine, coarse) = (&segment.steps.fine, &segment.steps.coarse);
    let (mut phases, scale) = ([0; CHUNK], segment.scale as f32);
    for (chunk, (cos, sin)) in cos.chunks_mut(CHUNK).zip(sin.chunks_mut(CHUNK)).enumerate() {
        let pairs = chunk * CHUNK..chunk * CHUNK + cos.len();
        let steps = fine[pairs.clone()].iter().zip(&coarse[pairs.clone()]);
        if let [position] = positions {
            for (place, (fine, coarse)) in phases.iter_mut().zip(steps) {
                *place = phase(*position, *fine, *coarse);
            }
        } else {
            for ((place, (fine, coarse)), axis) in phases.iter_mut().zip(steps).zip(&axes[pairs]) {
                *place = phase(positions[*axis], *fine, *coarse);
            }
        }
        for ((cos, sin), phase) in cos.iter_mut().zip(sin).zip(&phases) {
            let (c, s) = cos_sin(*phase);
            cos.write(c * scale);
            sin.write(s * scale);
        }
    }
}

/// The angle in units of 2^-32 turn.
#[inline(always)]
fn phase(position: Position, fine: u64, coarse: u64) -> u32 {
    let mut phase = (position.whole as u64).wrapping_mul(fine);
    if position.fraction != 0.0 {
        let fraction = (position.fraction * TWO_TO_32) as i64;
        phase = phase.wrapping_add((fraction as u64).wrapping_mul(coarse));
    }
    (phase >> 32) as u32
}

/// Taylor series about the nearest quarter turn, where their own error is below 2e-9.
#[inline(always)]
fn cos_sin(phase: u32) -> (f32, f32) {
    let quarter = phase.wrapping_add(1 << 29) >> 30;
    let x = phase.wrapping_sub(quarter << 30) as i32 as f32 * (std::f32::consts::TAU / TWO_TO_32);
    let x2 = x * x;
    let mut sin = Float::mul_add(x2, 1.0 / 362_880.0, -1.0 / 5040.0);
    sin = Float::mul_add(x2, sin, 1.0 / 120.0);
    sin = Float::mul_add(x2, sin, -1.0 / 6.0);
    sin = Float::mul_add(x * x2, sin, x);
    let mut cos = Float::mul_add(x2, -1.0 / 3_628_800.0, 1.0 / 40_320.0);
    cos = Float::mul_add(x2, cos, -1.0 / 720.0);
    cos = Float::mul_add(x2, cos, 1.0 / 24.0);
    cos = Float::mul_add(x2, cos, -0.5);
    cos = Float::mul_add(x2, cos, 1.0);
    let (cos, sin) = if quarter & 1 == 0 {
        (cos, sin)
    } else {
        (-sin, cos)
    };
    if quarter & 2 == 0 {
        (cos, sin)
    } else {
        (-cos, -sin)
    }
}
