//! Shares a large job among Candle's threads.
//!
//! The pool is Candle's barrier pool, and not rayon, because storage is locked here. A rayon
//! thread that waits runs other tasks, and one of those could want the same lock.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use candle_core::utils::barrier_pool;

/// Below this many bytes, waking threads that sleep through a model's matmuls saves nothing.
pub(in crate::ops) const PARALLEL_BYTES: usize = 2 << 20;
/// Any further threads share a region.
const MAX_REGIONS: usize = 32;
const PIECES_PER_THREAD: usize = 8;

/// The number of items taken from a region, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Calls `work` on ranges that cover `0..items` once, on several threads if the job is large.
///
/// Each thread starts in a region of its own, so that no two clear the same fresh page, and then
/// helps with the others, so that a slow core holds nobody up.
pub(super) fn for_ranges(items: usize, bytes: usize, work: impl Fn(Range<usize>) + Sync) {
    if bytes < PARALLEL_BYTES || items == 1 {
        return work(0..items);
    }
    let threads = barrier_pool().n_workers() + 1;
    let regions = threads.min(MAX_REGIONS);
    let region_len = items.div_ceil(regions);
    let piece_len = items.div_ceil(threads * PIECES_PER_THREAD);
    let cursors: [Cursor; MAX_REGIONS] = Default::default();
    // Unlike `execute`, this also works when called from one of the pool's own threads.
    barrier_pool().execute_chunked(threads, |homes| {
        for region in (0..regions).map(|step| (homes.start + step) % regions) {
            let end = items.min((region + 1) * region_len);
            loop {
                let taken = cursors[region].0.fetch_add(piece_len, Ordering::Relaxed);
                let start = region * region_len + taken;
                if start >= end {
                    break;
                }
                work(start..end.min(start + piece_len));
            }
        }
    });
}
