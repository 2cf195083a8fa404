//! Shares a large job with whichever of rayon's threads are free to help.
//!
//! The caller works too, and never waits for a helper to arrive: beside other work, the system may
//! take milliseconds to schedule one. That rules out Candle's barrier pool, which waits for all of
//! its threads. It also never waits through rayon, where it would run other tasks, one of which
//! could want a storage lock that it holds.
//!
//! Training is the exception, and uses the barrier pool. Candle's backward pass adds gradients on that
//! pool just before each of our calls, and its threads then spin on the cores that rayon's would need.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::{Duration, Instant};

use candle_core::utils::barrier_pool;

use crate::ops::plan::Plan;

/// Below this many bytes, waking threads that sleep through a model's matmuls saves nothing.
pub(in crate::ops) const PARALLEL_BYTES: usize = 2 << 20;
/// More would only wait for memory.
const MAX_THREADS: usize = 32;
const PIECES_PER_THREAD: usize = 16;
/// A helper that takes longer over its last piece may have lost its core, and can have ours.
const SPIN: Duration = Duration::from_micros(50);

/// The number of items taken from a region, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Calls `work` on ranges that cover `0..items` once, on several threads if the job is large.
///
/// Each thread starts in a region of its own, so that no two clear the same fresh page, and then
/// helps with the others, so that a slow or absent thread holds nobody up.
#[inline]
pub(super) fn for_ranges(items: usize, bytes: usize, work: impl Fn(Range<usize>) + Sync) {
    run_on(Pool::Rayon, items, bytes, work)
}

/// [`for_ranges`] on the pool that suits a plan.
#[inline]
pub(super) fn for_plan_ranges(
    plan: &Plan,
    items: usize,
    bytes: usize,
    work: impl Fn(Range<usize>) + Sync,
) {
    let pool = if plan.is_training {
        Pool::Barrier
    } else {
        Pool::Rayon
    };
    run_on(pool, items, bytes, work)
}

enum Pool {
    Rayon,
    Barrier,
}

#[inline(always)]
fn run_on(pool: Pool, items: usize, bytes: usize, work: impl Fn(Range<usize>) + Sync) {
    if bytes < PARALLEL_BYTES || items == 1 {
        work(0..items)
    } else {
        share(pool, items, &work)
    }
}

#[inline(never)]
fn share(pool: Pool, items: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
    // The barrier pool's size is how Candle tells of `CANDLE_NUM_THREADS`.
    let allowed = rayon_core::current_num_threads().min(barrier_pool().n_workers() + 1);
    let threads = allowed.min(MAX_THREADS).min(items);
    if threads <= 1 {
        return work(0..items);
    }
    let region_len = items.div_ceil(threads);
    let piece_len = region_len.div_ceil(PIECES_PER_THREAD);
    let cursors: [Cursor; MAX_THREADS] = Default::default();
    let task = |home: usize| {
        for region in (0..threads).map(|step| (home + step) % threads) {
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
    };
    match pool {
        Pool::Rayon => with_helpers(threads - 1, &task),
        // Unlike `execute`, this does not deadlock on one of the pool's own threads.
        Pool::Barrier => barrier_pool().execute_chunked(threads, |homes| homes.for_each(task)),
    }
}

type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// A task that helpers may join. One holds the lock for reading while it works, and one that comes
/// after this is dropped finds nothing.
struct SharedTask(Arc<RwLock<Option<Task<'static>>>>);

impl Drop for SharedTask {
    fn drop(&mut self) {
        let start = Instant::now();
        while start.elapsed() < SPIN {
            if let Ok(mut task) = self.0.try_write() {
                *task = None;
                return;
            }
            std::hint::spin_loop();
        }
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// Calls `task(0)`, and `task(i)` on each helper `i` that arrives before that returns.
fn with_helpers(helpers: usize, task: Task) {
    // SAFETY: the task is reached only under the lock of `shared`, and dropping that, which happens
    // before this returns or unwinds, waits for that lock and takes the task away.
    let erased = unsafe { std::mem::transmute::<Task, Task<'static>>(task) };
    let shared = SharedTask(Arc::new(RwLock::new(Some(erased))));
    for helper in 1..=helpers {
        let joined = shared.0.clone();
        rayon_core::spawn(move || {
            if let Ok(guard) = joined.try_read()
                && let Some(task) = *guard
            {
                task(helper);
            }
        });
    }
    task(0);
}
