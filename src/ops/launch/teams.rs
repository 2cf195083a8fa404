//! Chooses how many threads share a head.

use super::kernel::present;
use crate::ops::plan::{OPERANDS, OperandPlan, Plan};

/// Every GPU allows a block of this many threads.
const MAX_TEAM_THREADS: usize = 32;

/// All teams of a launch have one size, though its operands may have very different widths, as those
/// of latent attention do. Each operand has its own way to keep those threads busy.
#[derive(Clone, Copy, Debug)]
pub(super) struct Teams {
    pub threads: usize,
    pub seatings: [Seating; OPERANDS],
    /// For one token.
    pub count: usize,
}

/// At least one of these is 1. Both are powers of two, so that a kernel needs no division.
#[derive(Clone, Copy, Debug)]
pub(super) struct Seating {
    /// The teams that a wide head is cut up for.
    pub pieces: usize,
    /// The narrow heads that one team takes side by side, where a norm needs teams to be wide.
    pub team_heads: usize,
}

impl Teams {
    /// For a kernel that reads `width` channels at once, on a GPU where `subgroup` threads can add
    /// up a norm. Every lane that is not normed has a thread of its own.
    pub fn new(plan: &Plan, width: usize, subgroup: usize) -> Self {
        let lanes = |operand: &OperandPlan| operand.lanes(width).max(1);
        let cut = |operand: &OperandPlan, threads| Seating {
            pieces: pieces(lanes(operand), threads),
            team_heads: 1,
        };
        let normed = present(plan).filter(|operand| operand.norm.is_some());
        if let Some(widest) = normed.map(lanes).max() {
            let threads = widest.next_power_of_two().min(subgroup);
            return Self::seated(plan, width, threads, |operand| match operand.norm {
                Some(_) => Seating {
                    pieces: 1,
                    team_heads: 1,
                },
                None => Seating {
                    team_heads: (threads / lanes(operand).next_power_of_two()).max(1),
                    ..cut(operand, threads)
                },
            });
        }
        let of_size = |threads| Self::seated(plan, width, threads, |operand| cut(operand, threads));
        let sizes = present(plan).map(lanes);
        let sizes = sizes.map(|lanes| lanes.div_ceil(pieces(lanes, MAX_TEAM_THREADS)));
        let cost = |teams: &Self| (teams.count.saturating_mul(teams.threads), teams.count);
        (sizes.map(of_size).min_by_key(cost)).unwrap_or_else(|| of_size(1))
    }

    fn seated(
        plan: &Plan,
        width: usize,
        threads: usize,
        seat: impl Fn(&OperandPlan) -> Seating,
    ) -> Self {
        let seatings = plan.operands.each_ref().map(seat);
        let written = std::iter::zip(&plan.operands, seatings).filter(|(x, _)| x.lanes(width) > 0);
        let teams = written.map(|(operand, seating)| {
            (operand.heads.div_ceil(seating.team_heads)).saturating_mul(seating.pieces)
        });
        Self {
            threads,
            seatings,
            count: teams.fold(0, usize::saturating_add),
        }
    }
}

fn pieces(lanes: usize, threads: usize) -> usize {
    lanes.div_ceil(threads).next_power_of_two()
}
