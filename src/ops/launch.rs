//! Spreads a plan over GPU threads, in the same way for CUDA and Metal.

use candle_core::DType;

use super::plan::Plan;
use super::rows::{Angles, RowsPlan};

const _: () = assert!(
    size_of::<usize>() == 8,
    "the kernels' structs have 64-bit fields"
);

/// Threads in a CUDA block or a Metal threadgroup.
pub(super) const BLOCK: usize = 256;
/// What a packed kernel moves in one access.
pub(super) const PACK_BYTES: usize = 16;
/// Within CUDA's grid and Metal's 32-bit thread index. Past it, each thread takes several turns.
const MAX_THREADS: usize = 1 << 30;
/// A few times what the largest GPUs run at once. Only work beyond this is doubled up on a thread.
const ENOUGH_THREADS: usize = 1 << 19;
/// Heads or rows for one thread. By then its set-up is a small part of its time.
const MAX_VISITS: usize = 8;
/// Pairs whose angles fit in the 4 KiB of arguments that both APIs take by value.
const LAUNCH_PAIRS: usize = 128;

/// How much of a GPU to plan for. Tests shrink it, to reach with small tensors what large ones do.
#[derive(Clone, Copy, Debug)]
pub(super) struct Capacity {
    pub enough_threads: usize,
    pub max_threads: usize,
}

impl Capacity {
    pub const GPU: Self = Self {
        enough_threads: ENOUGH_THREADS,
        max_threads: MAX_THREADS,
    };

    /// Into how many groups to split `items`, each of which needs `width` threads.
    fn groups(self, items: usize, width: usize) -> usize {
        items.div_ceil((items * width / self.enough_threads).clamp(1, MAX_VISITS))
    }

    fn threads(self, work: usize) -> usize {
        work.min(self.max_threads).next_multiple_of(BLOCK)
    }
}

/// The arguments of a rotation kernel. `kernels/rope.h` declares the same struct.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct Launch {
    pub plan: Plan,
    /// Threads across one head. The first `turning_lanes` rotate, and the rest copy.
    pub lanes: usize,
    pub turning_lanes: usize,
    /// A thread visits every `head_groups`th head of one token.
    pub head_groups: usize,
    pub work: usize,
    /// How many are launched: whole blocks.
    pub threads: usize,
}

impl Launch {
    /// The name of the kernel for a plan that is not empty, and its arguments. `aligned` says
    /// whether every buffer starts at a multiple of [`PACK_BYTES`].
    pub fn new(
        plan: &Plan,
        dtype: DType,
        aligned: bool,
        capacity: Capacity,
    ) -> (&'static str, Self) {
        let [packed, strided] = match dtype {
            DType::BF16 => ["rope_packed_bf16", "rope_strided_bf16"],
            DType::F16 => ["rope_packed_f16", "rope_strided_f16"],
            DType::F64 => ["rope_packed_f64", "rope_strided_f64"],
            _ => ["rope_packed_f32", "rope_strided_f32"],
        };
        let (kernel, width) = match PACK_BYTES / dtype.size_in_bytes() {
            width if aligned && divides_into_packs(plan, width) => (packed, width),
            _ => (strided, 1),
        };
        let copies = plan.operands.iter().any(|operand| operand.copies == 1);
        let copied = if copies {
            plan.head_dim - 2 * plan.pairs
        } else {
            0
        };
        let lanes = (plan.pairs + copied) / width;
        let threads_per_head = plan.batch * plan.tokens * lanes;
        let head_groups = capacity.groups(plan.heads(), threads_per_head);
        let work = head_groups * threads_per_head;
        let launch = Self {
            plan: *plan,
            lanes,
            turning_lanes: plan.pairs / width,
            head_groups,
            work,
            threads: capacity.threads(work),
        };
        (kernel, launch)
    }
}

/// Whether every run of channels, and of table entries, starts and ends at a multiple of `width`.
fn divides_into_packs(plan: &Plan, width: usize) -> bool {
    let whole = |values: &[usize]| values.iter().all(|value| value.is_multiple_of(width));
    let operands = plan.operands.iter().filter(|operand| operand.heads > 0);
    whole(&[
        plan.head_dim,
        plan.start,
        plan.pairs,
        plan.cos_offset,
        plan.sin_offset,
    ]) && (plan.block_pairs == 1 || whole(&[plan.block_pairs]))
        && operands
            .flat_map(|operand| [operand.src, operand.dst])
            .all(|s| s.channel == 1 && whole(&[s.offset, s.batch, s.head, s.token]))
}

/// The arguments of a rows kernel. `kernels/rope.h` declares the same struct.
///
/// The angles go by value, so new frequencies need no upload and a CUDA graph keeps its own.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(super) struct RowsLaunch {
    pub plan: RowsPlan,
    pub first_pair: usize,
    pub pair_count: usize,
    /// A thread visits every `row_groups`th row for one pair.
    pub row_groups: usize,
    pub work: usize,
    pub threads: usize,
    pub radians: [f64; LAUNCH_PAIRS],
    pub fine: [u64; LAUNCH_PAIRS],
    pub coarse: [u64; LAUNCH_PAIRS],
    pub axes: [u32; LAUNCH_PAIRS],
}

const _: () = assert!(size_of::<RowsLaunch>() + 2 * size_of::<usize>() <= 4096);

impl RowsLaunch {
    pub fn kernel(dtype: DType) -> &'static str {
        match dtype {
            DType::F64 => "rope_rows_f64",
            _ => "rope_rows_f32",
        }
    }

    /// The launches that fill a table that is not empty: one, for heads of up to 256 channels.
    pub fn all(plan: &RowsPlan, angles: &Angles, capacity: Capacity) -> impl Iterator<Item = Self> {
        (0..plan.pairs)
            .step_by(LAUNCH_PAIRS)
            .map(move |first_pair| {
                let pair_count = LAUNCH_PAIRS.min(plan.pairs - first_pair);
                let row_groups = capacity.groups(plan.batch * plan.tokens, pair_count);
                let work = row_groups * pair_count;
                Self {
                    plan: *plan,
                    first_pair,
                    pair_count,
                    row_groups,
                    work,
                    threads: capacity.threads(work),
                    radians: padded(&angles.radians[first_pair..]),
                    fine: padded(&angles.fine[first_pair..]),
                    coarse: padded(&angles.coarse[first_pair..]),
                    axes: padded(&angles.axes[first_pair..]).map(|axis| axis as u32),
                }
            })
    }
}

fn padded<T: Copy + Default>(values: &[T]) -> [T; LAUNCH_PAIRS] {
    std::array::from_fn(|i| values.get(i).copied().unwrap_or_default())
}
