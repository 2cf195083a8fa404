//! The arguments of a table kernel. `kernels/table.h` declares the same struct.

use super::{Grid, Limits};
use crate::ops::table::{Angles, TablePlan};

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
    /// The pairs that this launch fills.
    pub(super) first_pair: u64,
    pub(super) pair_count: u64,
    pub(super) start: i64,
    pub(super) step: i64,
    pub(super) id_kind: u64,
    pub(super) id_offset: u64,
    pub(super) axis_stride: u64,
    pub(super) batch_stride: u64,
    pub(super) token_stride: u64,
    pub(super) radians: [f64; LAUNCH_PAIRS],
    pub(super) fine: [u64; LAUNCH_PAIRS],
    pub(super) coarse: [u64; LAUNCH_PAIRS],
    pub(super) axes: [u32; LAUNCH_PAIRS],
}

const _: () = assert!(size_of::<TableLaunch>() + 2 * size_of::<u64>() <= 4096);

impl TableLaunch {
    /// The launches that fill a table that is not empty: one, for heads of up to 256 channels.
    pub fn all(
        plan: &TablePlan,
        angles: &Angles,
        limits: &Limits,
    ) -> impl Iterator<Item = (Self, Grid)> {
        (0..plan.pairs).step_by(LAUNCH_PAIRS).map(|first_pair| {
            let pair_count = LAUNCH_PAIRS.min(plan.pairs - first_pair);
            let launch = Self {
                batch: plan.batch as u64,
                tokens: plan.tokens as u64,
                pairs: plan.pairs as u64,
                first_pair: first_pair as u64,
                pair_count: pair_count as u64,
                start: plan.start,
                step: plan.step,
                id_kind: plan.id_kind as u64,
                id_offset: plan.id_offset as u64,
                axis_stride: plan.axis_stride as u64,
                batch_stride: plan.batch_stride as u64,
                token_stride: plan.token_stride as u64,
                radians: padded(&angles.radians[first_pair..]),
                fine: padded(&angles.fine[first_pair..]),
                coarse: padded(&angles.coarse[first_pair..]),
                axes: padded(&angles.axes[first_pair..]).map(|axis| axis as u32),
            };
            let lanes = pair_count.min(limits.block_threads);
            let visits = limits.visits(plan.batch * plan.tokens * pair_count, MAX_TOKENS);
            let (teams, tokens) = (pair_count.div_ceil(lanes), plan.tokens.div_ceil(visits));
            (
                launch,
                Grid::new(lanes, [plan.batch, teams, tokens], limits),
            )
        })
    }
}

fn padded<T: Copy + Default>(values: &[T]) -> [T; LAUNCH_PAIRS] {
    std::array::from_fn(|i| values.get(i).copied().unwrap_or_default())
}
