//! A short path for the call that a model makes most: one token of one sequence.
//!
//! The matmuls between two such calls push the op's code out of the instruction cache, and fetching
//! the general path again takes several times as long as the rotation. So this path makes no plan:
//!
//! 1. Describe each tensor's part as evenly spaced slices, one for each head.
//! 2. Borrow the storage of each tensor that is only read, and check the bounds of its slices.
//! 3. Try the write lock of each destination, and check its bounds. Getting that lock rules out any
//!    overlap, since every other tensor of the call is locked too.
//! 4. Run one tile for each operand. They are the general path's tiles, and so give its bits.
//!
//! It reports no error. Whatever it does not recognise, or cannot lock for writing at once, it leaves
//! unwritten for the general path.

mod slices;

use std::mem::MaybeUninit;

use candle_core::{DType, Storage, StorageMutRef, Tensor, WithDType};
use half::{bf16, f16};
use parking_lot::RwLock;

use super::level::Level;
use super::memory::{CACHE_LINE, prefetch};
use super::norm::WidenWeights;
use super::tile::{Heads, Tile};
use super::vector::{Element, Float};
use crate::ops::lock::{borrow, lock_of};
use crate::ops::output::into_tensor;
use crate::ops::plan::{Format, NormPlan, OPERANDS};
use crate::ops::{Channels, Job, Norm, Rotary, Table, Window};
use slices::{Slices, Value};

/// How much of each head of a destination is asked for ahead: all of a small one.
const PREFETCHED_BYTES: usize = 256;

/// The widest head that it norms.
const MAX_NORMED: usize = 512;

/// Where each tensor that is only read is in [`Call::reads`].
const COS: usize = 0;
const SIN: usize = 1;
const SOURCES: usize = 2;
const WEIGHTS: usize = SOURCES + OPERANDS;
const READS: usize = WEIGHTS + OPERANDS;

/// Does all of `jobs` and leaves their new tensors in `new`, or does nothing and returns `None`.
#[inline(always)]
pub(in crate::ops) fn rotate_token(
    level: Level,
    rotary: &Rotary,
    table: Table,
    jobs: &[Job],
    new: &mut [Option<Tensor>],
) -> Option<()> {
    let Window::Tokens { first, count: 1 } = rotary.window else {
        return None;
    };
    let converts = |job: &Job| job.dst.is_some_and(|dst| dst.dtype() != job.src.dtype());
    if (jobs.iter())
        .any(|job| job.slots.is_some() || job.scale.is_some() || job.in_cache || converts(job))
    {
        return None;
    }
    let src = jobs
        .first()
        .map(|job| job.src)
        .filter(|src| src.device().is_cpu())?;
    let row = (table, first);
    match Format::of(src.dtype())? {
        Format::F32 => run::<f32>(level, rotary, row, jobs, new),
        Format::BF16 => run::<bf16>(level, rotary, row, jobs, new),
        Format::F16 => run::<f16>(level, rotary, row, jobs, new),
        Format::F64 => run::<f64>(level, rotary, row, jobs, new),
    }
}

#[inline(never)]
fn run<T: Value<Float: Value>>(
    level: Level,
    rotary: &Rotary,
    (table, row): (Table, usize),
    jobs: &[Job],
    new: &mut [Option<Tensor>],
) -> Option<()> {
    if jobs.len() > OPERANDS || rotary.channels.check().is_err() {
        return None;
    }
    // No layer has touched these since the last token. Asked for together, they arrive together.
    prefetch_layout(table.tensors()[0]);
    for job in jobs {
        job.dst.inspect(|dst| prefetch_layout(dst));
        job.norm.inspect(|norm| prefetch_layout(&norm.weight));
    }
    let (cos, sin) = Slices::of_angles(table, row, rotary.channels.pairs)?;
    if cos.tensor.dtype() != T::Float::DTYPE {
        return None;
    }
    let mut call = Call::<T> {
        level,
        rotary,
        jobs,
        new,
        reads: [None; READS],
        writes: [None; OPERANDS],
        read_from: [std::ptr::null(); READS],
        written_to: [std::ptr::null_mut(); OPERANDS],
    };
    (call.reads[COS], call.reads[SIN]) = (Some(cos), sin);
    for (index, job) in jobs.iter().enumerate() {
        call.describe(index, job)?;
    }
    call.borrow_and_run(0)
}

#[inline(always)]
fn prefetch_layout(tensor: &Tensor) {
    prefetch(tensor.dims().as_ptr());
    prefetch(tensor.stride().as_ptr());
    prefetch(tensor.device());
}

/// Apart from its caller's loops, which would each have a copy.
#[inline(never)]
fn prefetch_heads<T>(first: *const T, heads: &Slices) {
    (0..heads.count).for_each(|head| prefetch(first.wrapping_add(head * heads.stride)));
}

struct Call<'a, T> {
    level: Level,
    rotary: &'a Rotary,
    jobs: &'a [Job<'a>],
    new: &'a mut [Option<Tensor>],
    /// A job that is done in place has no source here, and a joined table has no sines.
    reads: [Option<Slices<'a>>; READS],
    /// Each job's destination, unless it makes a new tensor.
    writes: [Option<(Slices<'a>, &'a RwLock<Storage>)>; OPERANDS],
    /// The first element of each of those, which is valid while its storage is locked.
    read_from: [*const u8; READS],
    written_to: [*mut T; OPERANDS],
}

impl<'a, T: Value<Float: Value>> Call<'a, T> {
    /// Notes the slices of a job whose tensors fit each other. Nothing is locked yet, as `lock_of` asks.
    #[inline(always)]
    fn describe(&mut self, index: usize, job: &Job<'a>) -> Option<()> {
        let rotary = self.rotary;
        let src = Slices::of_heads(job.src, job.heads, rotary.layout, None)?;
        if job.src.dtype() != T::DTYPE || (job.rotates && src.len != rotary.channels.head_dim) {
            return None;
        }
        if let Some(Norm {
            weight,
            across_heads,
            ..
        }) = job.norm
        {
            match (weight.dims(), weight.stride(), across_heads) {
                (&[len], [1], false) if len == src.len && len <= MAX_NORMED => {
                    self.reads[WEIGHTS + index] = Some(Slices::new(weight, 0, [1, len, 0])?)
                }
                _ => return None,
            }
        }
        let dst = match job.dst {
            Some(_) if job.is_in_place() => src,
            dst => {
                self.reads[SOURCES + index] = Some(src);
                let Some(dst) = dst else { return Some(()) };
                let flat_heads = match (job.offset, dst.rank() == job.src.rank()) {
                    (None, true) => job.heads,
                    (None, false) if job.heads.is_none() => return None,
                    _ => None,
                };
                Slices::of_heads(dst, flat_heads, rotary.layout, job.offset)?
            }
        };
        if (dst.count, dst.len, dst.tensor.dtype()) != (src.count, src.len, T::DTYPE) {
            return None;
        }
        self.writes[index] = Some((dst, lock_of(dst.tensor)));
        Some(())
    }

    /// Borrows the reads from `first` on, one inside the other, and goes on inside the last.
    fn borrow_and_run(&mut self, first: usize) -> Option<()> {
        let next = (first..READS).find_map(|index| Some((index, self.reads[index]?)));
        let Some((index, read)) = next else {
            return self.lock_and_run();
        };
        borrow(read.tensor, |storage| {
            let first = read.first_in::<T>(storage)?;
            // Angles and weights have left the caches, and can arrive while the rest is locked.
            prefetch(first);
            prefetch(first.cast::<T::Float>().wrapping_add(read.stride));
            self.read_from[index] = first;
            self.borrow_and_run(index + 1)
        })?
    }

    /// Writes nothing until every destination is locked.
    #[inline(never)]
    fn lock_and_run(&mut self) -> Option<()> {
        let mut guards = [const { None::<StorageMutRef> }; OPERANDS];
        for (index, guard) in guards.iter_mut().enumerate() {
            if let Some((dst, lock)) = &self.writes[index] {
                let storage = guard.insert(lock.try_write()?);
                self.written_to[index] = dst.first_in_mut(storage)?;
            }
        }
        self.prefetch_destinations();
        for (index, job) in self.jobs.iter().enumerate() {
            // SAFETY: `borrow_and_run` and the loop above have found every pointer, and both the
            // borrows and the guards outlive this loop.
            unsafe { self.run_job(index, job) };
        }
        Some(())
    }

    /// A cache's next rows are far from the CPU, each head's in a page of its own. Stores would wait
    /// for those pages one after another.
    #[inline(always)]
    fn prefetch_destinations(&self) {
        // The first line of every head comes first, so that all pages are looked up at once.
        let bytes =
            PREFETCHED_BYTES.min(self.rotary.channels.head_dim.saturating_mul(size_of::<T>()));
        for line in (0..bytes).step_by(CACHE_LINE) {
            for index in 0..OPERANDS {
                if let (Some((dst, _)), Some(_)) =
                    (&self.writes[index], &self.reads[SOURCES + index])
                {
                    prefetch_heads(self.written_to[index].wrapping_byte_add(line), dst);
                }
            }
        }
    }

    /// # Safety
    ///
    /// Each of `reads` and `writes` must have its pointer, and its storage must still be locked.
    #[inline(never)]
    unsafe fn run_job(&mut self, index: usize, job: &Job) {
        let heads = |first: *const T, head| Heads {
            first: first.cast_mut(),
            head,
            token: 0,
        };
        let dst = self.writes[index].map(|(dst, _)| (dst, self.written_to[index].cast_const()));
        let src =
            self.reads[SOURCES + index].map(|src| (src, self.read_from[SOURCES + index].cast()));
        let (Some((src, first)), Some(cos)) = (src.or(dst), &self.reads[COS]) else {
            unreachable!("a call has its angles, and each job a source")
        };
        let from = heads(first, src.stride);
        let mut values = Vec::<T>::new();
        let to = match dst {
            Some((dst, first)) => heads(first, dst.stride),
            None => {
                values = Vec::with_capacity(src.count * src.len);
                heads(values.as_mut_ptr(), src.len)
            }
        };
        let cosines = self.read_from[COS].cast::<T::Float>();
        let tile = Tile::<T> {
            heads: src.count,
            tokens: 1,
            channels: match job.rotates {
                true => self.rotary.channels,
                false => Channels::copied(src.len),
            },
            src: from,
            dst: to,
            cos: cosines,
            sin: match self.reads[SIN] {
                Some(_) => self.read_from[SIN].cast(),
                None => cosines.wrapping_add(cos.stride),
            },
            row_stride: 0,
            scales: [self.rotary.cos_scale, self.rotary.sin_scale].map(Float::nearest),
            weights: std::ptr::null(),
            token_factors: std::ptr::null(),
            eps: Float::nearest(0.0),
            prefetches: false,
        };
        // SAFETY: the channels have been checked, and each pointer begins a slice of its type that
        // spans its heads. The destination is the source itself, is new, or is in a storage whose
        // write guard keeps every other slice out.
        unsafe {
            match (job.norm, job.rotates) {
                (Some(norm), _) => {
                    run_normed(self.level, tile, norm, self.read_from[WEIGHTS + index])
                }
                // Unlike the tile's own loop, the system's is always in the cache.
                (None, false) => {
                    (0..src.count).for_each(|i| to.at(0, i).copy_from(from.at(0, i), src.len))
                }
                (None, true) if T::FORMAT == Format::F64 => run_in_groups(self.level, tile),
                (None, true) => tile.run(self.level),
            }
        }
        if dst.is_none() {
            // SAFETY: that is the capacity asked for, and the tile has written all of it.
            unsafe { values.set_len(src.count * src.len) };
            let shape = job.new_shape([1, 1, src.len], self.rotary.layout);
            let storage = Storage::Cpu(T::to_cpu_storage_owned(values));
            self.new[index] = Some(into_tensor((storage, shape)));
        }
    }
}

/// Runs a tile a few heads at a time, with a prefetch. In f64 a token and its result overflow the
/// first-level cache, where stores that straddle two lines are slow.
///
/// # Safety
///
/// The tile's contract, with one token.
#[inline(always)]
unsafe fn run_in_groups<T: Element>(level: Level, mut tile: Tile<T>) {
    const GROUP: usize = 8;
    const HEADS_AHEAD: usize = 2;

    debug_assert_eq!(tile.tokens, 1);
    let Tile {
        heads, src, dst, ..
    } = tile;
    // There is no next token, so its stride only says how far ahead to prefetch.
    tile.src.token = HEADS_AHEAD.wrapping_mul(src.head);
    tile.dst.token = HEADS_AHEAD.wrapping_mul(dst.head);
    tile.prefetches = true;
    for first in (0..heads).step_by(GROUP) {
        (tile.src.first, tile.dst.first) = (src.at(0, first), dst.at(0, first));
        tile.heads = GROUP.min(heads - first);
        // SAFETY: these are some of the heads of a valid tile.
        unsafe { tile.run(level) }
    }
}

/// Runs `tile` after `norm`. Its scratch memory stays out of the stack frames of other calls.
///
/// # Safety
///
/// The tile's contract, with a head of at most [`MAX_NORMED`]. `weights` must hold a value for each
/// channel, in f32 if the norm's weight is, and otherwise in `T`.
#[inline(never)]
unsafe fn run_normed<T: Element>(level: Level, mut tile: Tile<T>, norm: &Norm, weights: *const u8) {
    let mut widened = [MaybeUninit::<T::Float>::uninit(); MAX_NORMED];
    let to = widened.as_mut_ptr().cast();
    let plan = NormPlan {
        eps: norm.eps,
        adds_one: norm.adds_one,
        across_heads: false,
        weight_is_f32: norm.weight.dtype() == DType::F32,
        weight_offset: 0,
        weight_stride: 1,
    };
    let widen = WidenWeights::<T> {
        norm: &plan,
        len: tile.channels.head_dim,
        storage: weights,
        to,
    };
    (tile.weights, tile.eps) = (to, Float::nearest(norm.eps));
    debug_assert!(tile.channels.head_dim <= MAX_NORMED);
    // SAFETY: `widened` has room for a head, and is written before the tile reads it.
    unsafe {
        level.run(widen);
        tile.run(level);
    }
}
