//! Chooses how many threads share a head.

use super::packs::present;
use crate::ops::plan::{OPERANDS, OperandPlan, Plan};

/// Every GPU allows a block of this many threads.
const MAX_TEAM_THREADS: usize = 32;

/// All teams of a launch have one size, though its operands may have very different widths, as those
/// of latent attention do. Each operand has its own way to keep those threads busy.
#[derive(Clone, Copy, Debug)]
pub(super) struct Teams {
    pub threads: usize,
    pub partitions: [Partition; OPERANDS],
    /// For one token.
    pub count: usize,
}

/// How one operand's heads are shared out. Of the first two, at least one is 1, and both are powers
/// of two, so that a kernel needs no division.
#[derive(Clone, Copy, Debug)]
pub(super) struct Partition {
    /// The teams that a wide head is cut up for.
    pub pieces: usize,
    /// The narrow heads that one team takes side by side, where a norm needs teams to be wide.
    pub team_heads: usize,
    /// The sets of heads that have teams of their own.
    pub groups: usize,
}

impl Teams {
    /// For a kernel that reads `width` channels at once, on a GPU where `subgroup` threads can add
    /// up a norm. Every lane that is not normed has a thread of its own.
    pub fn new(plan: &Plan, width: usize, subgroup: usize) -> Self {
        let lanes = |operand: &OperandPlan| operand.lanes(width).max(1);
        let normed_lanes = present(plan).filter_map(|operand| {
            let lanes = lanes(operand).next_power_of_two();
            Some(lanes.saturating_mul(operand.norm?.heads(operand)))
        });
        if let Some(widest) = normed_lanes.max() {
            let threads = widest.min(subgroup).next_power_of_two();
            return Self::of_size(plan, width, threads, true);
        }
        let of_size = |threads| Self::of_size(plan, width, threads, false);
        let sizes = present(plan).map(lanes);
        let sizes = sizes.map(|lanes| lanes.div_ceil(pieces(lanes, MAX_TEAM_THREADS)));
        let cost = |teams: &Self| (teams.count.saturating_mul(teams.threads), teams.count);
        (sizes.map(of_size).min_by_key(cost)).unwrap_or_else(|| of_size(1))
    }

    fn of_size(plan: &Plan, width: usize, threads: usize, has_norm: bool) -> Self {
        let partitions = plan.operands.each_ref().map(|operand| {
            let (lanes, heads) = (operand.lanes(width), operand.heads);
            let side_by_side = (threads / lanes.next_power_of_two()).max(1);
            let (pieces, team_heads, groups) = match operand.norm {
                _ if lanes == 0 || heads == 0 => (1, 1, 0),
                Some(norm) if norm.across_heads => (1, side_by_side, 1),
                Some(_) => (1, 1, heads),
                None if has_norm => {
                    let groups = heads.div_ceil(side_by_side);
                    (pieces(lanes, threads), side_by_side, groups)
                }
                None => (pieces(lanes, threads), 1, heads),
            };
            Partition {
                pieces,
                team_heads,
                groups,
            }
        });
        let teams = partitions.iter().map(|x| x.groups.saturating_mul(x.pieces));
        Self {
            threads,
            partitions,
            count: teams.fold(0, usize::saturating_add),
        }
    }
}

fn pieces(lanes: usize, threads: usize) -> usize {
    lanes.div_ceil(threads).next_power_of_two()
}
