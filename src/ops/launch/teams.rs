//! Chooses how many threads share a head.

use super::kernel::present;
use crate::ops::plan::{OPERANDS, OperandPlan, Plan};

/// Every GPU allows a block of this many threads.
const MAX_TEAM_THREADS: usize = 32;

/// All teams of a launch have one size. So that a wide operand does not leave most threads of a
/// narrow one idle, as latent attention's would, its heads are cut into pieces with a team for each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Teams {
    pub threads: usize,
    /// For each head of each operand: a power of two, so that a kernel needs no division.
    pub pieces: [usize; OPERANDS],
    /// For one token.
    pub count: usize,
}

impl Teams {
    /// For a kernel that reads `width` channels at once, on a GPU where `subgroup` threads can add
    /// up a norm. Without a norm, there is a thread for every lane.
    pub fn new(plan: &Plan, width: usize, subgroup: usize) -> Self {
        let lanes = |operand: &OperandPlan| operand.lanes(width).max(1);
        let normed = present(plan).filter(|operand| operand.norm.is_some());
        if let Some(lanes) = normed.map(lanes).max() {
            return Self::of(plan, width, lanes.next_power_of_two().min(subgroup));
        }
        let suits = |lanes: usize| lanes.div_ceil(pieces(lanes, MAX_TEAM_THREADS));
        let choices = present(plan).map(|operand| Self::of(plan, width, suits(lanes(operand))));
        let fewest =
            choices.min_by_key(|teams| (teams.count.saturating_mul(teams.threads), teams.count));
        fewest.unwrap_or_else(|| Self::of(plan, width, 1))
    }

    fn of(plan: &Plan, width: usize, threads: usize) -> Self {
        let pieces = plan.operands.each_ref().map(|operand| match operand.norm {
            Some(_) => 1,
            None => pieces(operand.lanes(width), threads),
        });
        let written = std::iter::zip(&plan.operands, pieces).filter(|(x, _)| x.lanes(width) > 0);
        let teams = written.map(|(operand, pieces)| operand.heads.saturating_mul(pieces));
        Self {
            threads,
            pieces,
            count: teams.fold(0, usize::saturating_add),
        }
    }
}

fn pieces(lanes: usize, threads: usize) -> usize {
    lanes.div_ceil(threads).next_power_of_two()
}
