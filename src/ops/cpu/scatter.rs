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

    pub fn is_adjacent(self, head_dim: usize) -> bool {
        (self.channel, self.run) == (1, head_dim)
    }

    /// How far apart runs of `run` channels begin, where that is its own run or it has only one.
    fn stride_of(self, run: usize) -> usize {
        match run == self.run {
            true => self.run_stride,
            false => run * self.channel,
        }
    }
}

/// What vLLM packs into a run of its key cache.
type Pack = [u8; 16];

/// Copies a tile's heads from one spacing to another.
///
/// # Safety
///
/// Both must be valid for the tile's tokens, heads and `head_dim`, and be equal or disjoint. If
/// both have several runs in a head, those must have one length.
pub(super) unsafe fn copy_heads<T: Copy>(
    tile: Extent,
    (from, read): (Heads<T>, Spacing),
    (to, written): (Heads<T>, Spacing),
) {
    let run = read.run.min(written.run);
    debug_assert!(
        [read, written]
            .iter()
            .all(|x| x.run == run || x.run == tile.head_dim)
    );
    let (from_stride, to_stride) = (read.stride_of(run), written.stride_of(run));
    let runs = tile.head_dim / run;
    let moves_packs =
        (read.channel, written.channel, run * size_of::<T>()) == (1, 1, size_of::<Pack>());
    for head in 0..tile.heads {
        for token in 0..tile.tokens {
            let (from, to) = (from.at(token, head), to.at(token, head));
            for i in 0..runs {
                // SAFETY: run `i` is a part of this head on both sides, and a pack has no alignment.
                unsafe {
                    let (from, to) = (from.add(i * from_stride), to.add(i * to_stride));
                    if moves_packs {
                        to.cast::<Pack>().write(from.cast::<Pack>().read());
                        continue;
                    }
                    for c in 0..run {
                        to.add(c * written.channel)
                            .write(from.add(c * read.channel).read());
                    }
                }
            }
        }
    }
}
