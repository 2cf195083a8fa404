//! The arguments of a table kernel. `kernels/table.h` declares the same struct.

use std::ops::Range;

use super::{Grid, Limits};
use crate::ops::table::{Angles, Segment, TablePlan};

/// Pairs whose angles fit in the 4 KiB of arguments that both APIs take by value.
const LAUNCH_PAIRS: usize = 128;
/// Tokens for one thread. By then reading its angle is a small part of its time.
const MAX_TOKENS: usize = 8;

/// The angles go by value, so new frequencies need no upload and a CUDA graph keeps its own.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(in crate::ops) struct TableLaunch {
    pub(super) batch: u64,
    pub(super) tokens: u64,
    pub(super) pairs: u64,
    /// This launch fills the batch rows, tokens and pairs that these six describe.
    pub(super) first_row: u64,
    pub(super) end_row: u64,
    pub(super) first_token: u64,
    pub(super) end_token: u64,
    pub(super) first_pair: u64,
    pub(super) pair_count: u64,
    pub(super) start: i64,
    pub(super) step: i64,
    pub(super) id_kind: u64,
    pub(super) id_offset: u64,
    pub(super) axis_stride: u64,
    pub(super) batch_stride: u64,
    pub(super) token_stride: u64,
    /// What the cosines and sines are multiplied by, and the bits of the same in f32.
    pub(super) scale: f64,
    pub(super) scale_bits: u64,
    pub(super) radians: [f64; LAUNCH_PAIRS],
    pub(super) fine: [u64; LAUNCH_PAIRS],
    pub(super) coarse: [u64; LAUNCH_PAIRS],
    pub(super) axes: [u32; LAUNCH_PAIRS],
}

const _: () = assert!(size_of::<TableLaunch>() + 2 * size_of::<u64>() <= 4096);

impl TableLaunch {
    /// The launches that fill a table that is not empty. There is one, unless heads have more than
    /// 256 channels or requests differ in their frequencies.
    pub fn all(plan: &TablePlan, angles: &Angles, limits: &Limits) -> Vec<(Self, Grid)> {
        let (mut launches, mut next) = (Vec::with_capacity(1), 0);
        while next < plan.batch * plan.tokens {
            let segment = angles.segment(next);
            let left = segment.end.min(plan.batch * plan.tokens) - next;
            // A launch takes whole rows of the batch, or a part of one.
            let (row, token) = (next / plan.tokens, next % plan.tokens);
            let (rows, tokens) = match token == 0 && left >= plan.tokens {
                true => (row..row + left / plan.tokens, 0..plan.tokens),
                false => (row..row + 1, token..plan.tokens.min(token + left)),
            };
            next += rows.len() * tokens.len();
            launches.extend((0..plan.pairs).step_by(LAUNCH_PAIRS).map(|first| {
                let pairs = first..plan.pairs.min(first + LAUNCH_PAIRS);
                Self::new(
                    plan,
                    segment,
                    &angles.axes,
                    [&rows, &tokens, &pairs],
                    limits,
                )
            }));
        }
        launches
    }

    fn new(
        plan: &TablePlan,
        Segment { steps, scale, .. }: &Segment,
        axes: &[usize],
        [rows, tokens, pairs]: [&Range<usize>; 3],
        limits: &Limits,
    ) -> (Self, Grid) {
        let launch = Self {
            batch: plan.batch as u64,
            tokens: plan.tokens as u64,
            pairs: plan.pairs as u64,
            first_row: rows.start as u64,
            end_row: rows.end as u64,
            first_token: tokens.start as u64,
            end_token: tokens.end as u64,
            first_pair: pairs.start as u64,
            pair_count: pairs.len() as u64,
            start: plan.start,
            step: plan.step,
            id_kind: plan.id_kind as u64,
            id_offset: plan.id_offset as u64,
            axis_stride: plan.axis_stride as u64,
            batch_stride: plan.batch_stride as u64,
            token_stride: plan.token_stride as u64,
            scale: *scale,
            scale_bits: (*scale as f32).to_bits().into(),
            radians: padded(&steps.radians[pairs.start..]),
            fine: padded(&steps.fine[pairs.start..]),
            coarse: padded(&steps.coarse[pairs.start..]),
            axes: padded(&axes[pairs.start..]).map(|axis| axis as u32),
        };
        let lanes = pairs.len().min(limits.block_threads);
        let visits = limits.visits(rows.len() * tokens.len() * pairs.len(), MAX_TOKENS);
        let (teams, tokens) = (pairs.len().div_ceil(lanes), tokens.len().div_ceil(visits));
        let grid = Grid::new(lanes, [rows.len(), teams, tokens], limits);
        (launch, grid)
    }
}

fn padded<T: Copy + Default>(values: &[T]) -> [T; LAUNCH_PAIRS] {
    std::array::from_fn(|i| values.get(i).copied().unwrap_or_default())
}
