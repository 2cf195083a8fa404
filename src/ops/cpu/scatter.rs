//! Moves a tile between layouts whose channels are not adjacent, and scratch memory where they are.

use super::tile::{Extent, Heads};

/// How far apart the channels of a head are.
#[derive(Clone, Copy)]
pub(super) struct Spacing {
    pub channel: usize,
    /// After this many channels, the next run begins `run_stride` after the last one did.
    pub run: usize,
    pub run_stride: usize,
}

impl Spacing {
    pub fn adjacent(head_dim: usize) -> Self {
        Self {
            channel: 1,
            run: head_dim,
            run_stride: 0,
        }
    }
}

/// What vLLM packs into a run of its key cache.
type Pack = [u8; 16];

/// Copies a tile's heads from `from`, whose channels are `step` apart.
///
/// # Safety
///
/// Both must be valid for the tile's tokens, heads and `head_dim`, and be equal or disjoint.
pub(super) unsafe fn transfer<T: Copy>(
    tile: Extent,
    (from, step): (Heads<T>, usize),
    (to, spacing): (Heads<T>, Spacing),
) {
    let Spacing { channel, run, .. } = spacing;
    let runs = tile.head_dim / run;
    let moves_packs = (step, channel, run * size_of::<T>()) == (1, 1, size_of::<Pack>());
    for head in 0..tile.heads {
        for token in 0..tile.tokens {
            let (from, to) = (from.at(token, head), to.at(token, head));
            for i in 0..runs {
                // SAFETY: the caller's contract.
                unsafe {
                    let (from, to) = (from.add(i * run * step), to.add(i * spacing.run_stride));
                    if moves_packs {
                        to.cast::<Pack>().write(from.cast::<Pack>().read());
                        continue;
                    }
                    for c in 0..run {
                        to.add(c * channel).write(from.add(c * step).read());
                    }
                }
            }
        }
    }
}
