//! Spreads a plan over GPU threads. CUDA and Metal differ only in their [`Limits`].

mod arguments;
mod cache;
mod compiled;
mod kernel;
mod packs;
mod table;
mod teams;
#[cfg(test)]
mod tests;

pub(super) use arguments::Launch;
pub(super) use cache::Cache;
pub(super) use compiled::{Compiled, Kernels, Rejection};
pub(super) use kernel::{Kernel, Variant};
pub(super) use table::TableLaunch;

use super::plan::buffer::{DST, SIN, SLOTS, SRC, TABLE, WEIGHT};
use super::storage::BUFFERS;

/// What a back end puts in front of its own source, since neither compiler is given files.
pub(super) const HEADERS: &str = concat!(
    include_str!("../../../kernels/prelude.h"),
    include_str!("../../../kernels/formats.h"),
    include_str!("../../../kernels/arguments.h"),
    include_str!("../../../kernels/store.h"),
    include_str!("../../../kernels/rope.h"),
    include_str!("../../../kernels/table.h"),
);

/// The buffers of a rotation, in the order that the kernels take them.
pub(super) const BUFFER_ORDER: [usize; BUFFERS] = [
    TABLE, SIN, SRC[0], SRC[1], SRC[2], DST[0], DST[1], DST[2], WEIGHT[0], WEIGHT[1], WEIGHT[2],
    SLOTS[0], SLOTS[1], SLOTS[2],
];

/// What a packed kernel moves in one access.
pub(super) const PACK_BYTES: usize = 16;
/// CUDA allows no more along the third dimension of a block.
const MAX_BLOCK_TOKENS: usize = 64;

/// The GPU to plan for. Tests shrink it, to reach with small tensors what large ones do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Limits {
    /// Threads in a CUDA block or a Metal threadgroup.
    pub block_threads: usize,
    /// Threads that can exchange values, a power of two: a CUDA warp or a Metal SIMD-group.
    pub subgroup: usize,
    /// Blocks along the tokens, the heads and the batch.
    pub max_blocks: [usize; 3],
    /// The largest index that a kernel may compute in 32 bits.
    pub max_index: usize,
    /// Enough to keep the largest GPU busy. Only work beyond this is doubled up on a thread.
    pub enough_threads: usize,
    /// Heads for one thread of a packed kernel. Must be 1 unless it was compiled with `REVISITS`.
    pub max_heads: usize,
}

impl Limits {
    /// CUDA's limits, which are within Metal's. A thread's place along each axis fits in 32 bits.
    pub const MAX_BLOCKS: [usize; 3] = [1 << 24, 65535, 65535];

    /// How many of `items` one thread takes in turn, up to `most`.
    fn visits(&self, items: usize, most: usize) -> usize {
        (items / self.enough_threads).clamp(1, most)
    }
}

/// The threads of one launch, laid out as `find_place` in `kernels/prelude.h` reads them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Grid {
    /// Along the tokens, the teams and the batch.
    pub blocks: [usize; 3],
    /// Along the lanes, the teams and the tokens.
    pub block: [usize; 3],
}

impl Grid {
    /// A team of `lanes` threads for each index of the three sizes, none of which is 0. Sizes
    /// beyond the limits get fewer, and need a kernel that loops.
    fn new(lanes: usize, [batch, teams, tokens]: [usize; 3], limits: &Limits) -> Self {
        let room = limits.block_threads / lanes;
        // Blocks of one size that leave few threads idle: 40 heads are 20 and 20, not 32 and 8.
        let team_blocks = teams.div_ceil(room);
        let block_teams = teams.div_ceil(team_blocks);
        let block_tokens = (room / block_teams).min(tokens).min(MAX_BLOCK_TOKENS);
        let blocks = [tokens.div_ceil(block_tokens), team_blocks, batch];
        Self {
            blocks: std::array::from_fn(|i| blocks[i].min(limits.max_blocks[i])),
            block: [lanes, block_teams, block_tokens],
        }
    }
}
