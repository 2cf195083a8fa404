//! The CPU back end: one algorithm over a small vector type, compiled for each instruction set.

mod level;
mod memory;
#[cfg(target_arch = "aarch64")]
mod neon;
mod rotate;
mod rows;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::Range;

pub(super) use level::Level;
#[cfg(all(test, target_os = "linux"))]
pub(super) use memory::addresses;
pub(super) use memory::{allocate, len};
pub(super) use rotate::rotate;
pub(super) use rows::rows;

/// Below this many bytes, waking other threads costs more than they save.
pub(super) const PARALLEL_BYTES: usize = 512 << 10;

/// Calls `work` on ranges that cover `0..items` once, on several threads if the job is large.
///
/// The pool is Candle's barrier pool, and not rayon, because storage is locked here. A rayon
/// thread that waits runs other tasks, and one of those could want the same lock.
fn for_ranges(items: usize, bytes: usize, work: impl Fn(Range<usize>) + Sync) {
    if bytes < PARALLEL_BYTES || items == 1 {
        work(0..items);
    } else {
        candle_core::utils::barrier_pool().execute_chunked(items, work);
    }
}
