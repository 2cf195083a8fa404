//! A short path for the call that a model makes most: one token of one sequence.
//!
//! The matmuls between two such calls push the op's code out of the caches, and fetching the general
//! path again takes several times as long as the rotation. This one runs the same tiles, so it gives
//! the same bits. It needs no plan, because each tile is made of slices: their bounds are checked,
//! and the lock of one that is written rules out any overlap.
//!
//! It reports no error. Whatever it does not recognise, or cannot lock at once, it leaves unwritten
//! for the general path.

mod rows;

use std::mem::MaybeUninit;

use candle_core::{DType, Storage, Tensor};
use half::{bf16, f16};

use super::level::Level;
use super::memory::{CACHE_LINE, prefetch};
use super::norm::WidenWeights;
use super::tile::{Heads, Tile};
use super::vector::{Element, Float};
use crate::ops::output::into_tensor;
use crate::ops::plan::{Format, NormPlan, OPERANDS};
use crate::ops::{Channels, Job, Norm, Table, Turn, Window};
use rows::{Rows, Value};

/// How much of each head of a destination is asked for ahead: all of a small one.
const PREFETCHED_BYTES: usize = 256;

/// The widest head that it norms.
const MAX_NORMED: usize = 512;

/// Does all of `jobs` and leaves their new tensors in `new`, or does nothing and returns `None`.
#[inline(always)]
pub(in crate::ops) fn rotate_token(
    level: Level,
    turn: &Turn,
    table: Table,
    jobs: &[Job],
    new: &mut [Option<Tensor>],
) -> Option<()> {
    let Window::Tokens { first, count: 1 } = turn.window else {
        return None;
    };
    if jobs
        .iter()
        .any(|job| job.slots.is_some() || job.scale.is_some() || job.in_cache)
    {
        return None;
    }
    let src = jobs
        .first()
        .map(|job| job.src)
        .filter(|src| src.device().is_cpu())?;
    let row = (table, first);
    match Format::of(src.dtype())? {
        Format::F32 => run::<f32>(level, turn, row, jobs, new),
        Format::BF16 => run::<bf16>(level, turn, row, jobs, new),
        Format::F16 => run::<f16>(level, turn, row, jobs, new),
        Format::F64 => run::<f64>(level, turn, row, jobs, new),
    }
}

#[inline(never)]
fn run<T: Value<Float: Value>>(
    level: Level,
    turn: &Turn,
    (table, row): (Table, usize),
    jobs: &[Job],
    new: &mut [Option<Tensor>],
) -> Option<()> {
    if jobs.len() > OPERANDS || turn.channels.check().is_err() {
        return None;
    }
    // No layer has touched these since the last token. Asked for together, they arrive together.
    prefetch_layout(table.tensors()[0]);
    for job in jobs {
        job.dst.inspect(|dst| prefetch_layout(dst));
        job.norm.inspect(|norm| prefetch_layout(&norm.weight));
    }
    // Finding a lock may wait, so all are found before the first is taken.
    let mut operands = [None; OPERANDS];
    for (operand, job) in std::iter::zip(&mut operands, jobs) {
        *operand = Some(Operand::new(job, turn)?);
    }
    let pairs = turn.channels.pairs;
    let (cos, sin) = Rows::of_angles(table, row, pairs)?;
    let (cos_guard, sin_guard) = (cos.lock.try_read()?, sin.lock.try_read()?);
    let mut call = Call::<T> {
        level,
        turn,
        operands: &operands[..jobs.len()],
        cos: cos.in_storage(&cos_guard)?,
        sin: sin.in_storage(&sin_guard)?,
        targets: [std::ptr::null(); OPERANDS],
    };
    call.lock_and_run(0, new)
}

#[inline(always)]
fn prefetch_layout(tensor: &Tensor) {
    prefetch(tensor.dims().as_ptr());
    prefetch(tensor.stride().as_ptr());
    prefetch(tensor.device());
}

/// A job whose tensors fit each other.
#[derive(Clone, Copy)]
struct Operand<'a> {
    job: &'a Job<'a>,
    src: Rows<'a>,
    /// Absent for a new tensor, and in place.
    dst: Option<Rows<'a>>,
    weights: Option<Rows<'a>>,
}

impl<'a> Operand<'a> {
    #[inline(always)]
    fn new(job: &'a Job<'a>, turn: &Turn) -> Option<Self> {
        let src = Rows::of_heads(job.src, job.heads, turn.layout, None)?;
        let dst = match job.dst.filter(|_| !job.is_in_place()) {
            None => None,
            Some(dst) => {
                let flat_heads = match (job.offset, dst.rank() == job.src.rank()) {
                    (None, true) => job.heads,
                    (None, false) if job.heads.is_none() => return None,
                    _ => None,
                };
                Some(Rows::of_heads(dst, flat_heads, turn.layout, job.offset)?)
            }
        };
        let weights = match job.norm {
            None => None,
            Some(norm) if norm.across_heads => return None,
            Some(Norm { weight, .. }) => match (weight.dims(), weight.stride()) {
                (&[len], [1]) if len == src.len && len <= MAX_NORMED => {
                    Some(Rows::new(weight, 0, [1, len, 0])?)
                }
                _ => return None,
            },
        };
        let fits = (!job.turns || src.len == turn.channels.head_dim)
            && dst.is_none_or(|dst| {
                (dst.count, dst.len, dst.dtype) == (src.count, src.len, src.dtype)
            });
        fits.then_some(Self {
            job,
            src,
            dst,
            weights,
        })
    }
}

struct Call<'a, T: Element> {
    level: Level,
    turn: &'a Turn,
    operands: &'a [Option<Operand<'a>>],
    cos: &'a [T::Float],
    sin: &'a [T::Float],
    /// The first row of each destination that has been locked.
    targets: [*const T; OPERANDS],
}

impl<T: Value<Float: Value>> Call<'_, T> {
    /// A cache's next rows are far from the CPU, each head's in a page of its own. Stores would wait
    /// for those pages one after another.
    #[inline(always)]
    fn prefetch_targets(&self) {
        // The first line of every head comes first, so that all pages are looked up at once.
        let bytes =
            PREFETCHED_BYTES.min(self.turn.channels.head_dim.saturating_mul(size_of::<T>()));
        for line in (0..bytes).step_by(CACHE_LINE) {
            for (operand, first) in std::iter::zip(self.operands, &self.targets) {
                let Some(Operand { dst: Some(dst), .. }) = operand else {
                    continue;
                };
                let first = first.wrapping_byte_add(line);
                (0..dst.count).for_each(|head| prefetch(first.wrapping_add(head * dst.stride)));
            }
        }
    }

    /// Locks an operand, and runs it after the later ones, so nothing is written until all are held.
    fn lock_and_run(&mut self, index: usize, new: &mut [Option<Tensor>]) -> Option<()> {
        let Some(Some(operand)) = self.operands.get(index) else {
            self.prefetch_targets();
            return Some(());
        };
        let Operand { job, src, .. } = operand;
        let (reading, mut writing, reading_weights);
        let mut values = Vec::<T>::new();
        let heads = |first: *const T, head| Heads {
            first: first.cast_mut(),
            head,
            token: 0,
        };

        let (from, to);
        if job.is_in_place() {
            writing = src.lock.try_write()?;
            from = heads(
                src.in_storage_mut::<T>(&mut writing)?.as_mut_ptr(),
                src.stride,
            );
            to = from;
        } else {
            reading = src.lock.try_read()?;
            from = heads(src.in_storage::<T>(&reading)?.as_ptr(), src.stride);
            if let Some(dst) = &operand.dst {
                writing = dst.lock.try_write()?;
                to = heads(
                    dst.in_storage_mut::<T>(&mut writing)?.as_mut_ptr(),
                    dst.stride,
                );
                self.targets[index] = to.first;
            } else {
                values = Vec::with_capacity(src.count * src.len);
                to = heads(values.as_mut_ptr(), src.len);
            }
        }
        let mut weights = std::ptr::null();
        if let Some(rows) = &operand.weights {
            reading_weights = rows.lock.try_read()?;
            weights = match rows.dtype == DType::F32 {
                true => rows.in_storage::<f32>(&reading_weights)?.as_ptr().cast(),
                false => rows.in_storage::<T>(&reading_weights)?.as_ptr().cast(),
            };
        }
        self.lock_and_run(index + 1, new)?;

        let tile = Tile::<T> {
            heads: src.count,
            tokens: 1,
            channels: match job.turns {
                true => self.turn.channels,
                false => Channels::copied(src.len),
            },
            src: from,
            dst: to,
            cos: self.cos.as_ptr(),
            sin: self.sin.as_ptr(),
            row_stride: 0,
            scales: [self.turn.cos_scale, self.turn.sin_scale].map(Float::nearest),
            weights: std::ptr::null(),
            token_factors: std::ptr::null(),
            eps: Float::nearest(0.0),
            prefetches: false,
        };
        // SAFETY: the channels have been checked, and each pointer is to a slice that spans its rows
        // and whose guard is held. The destination is the source itself, is new, or is in a storage
        // that its write guard keeps every other slice out of.
        unsafe {
            match (job.norm, job.turns) {
                (Some(norm), _) => run_normed(self.level, tile, norm, weights),
                // Unlike the tile's own loop, the system's is always in the cache.
                (None, false) => {
                    (0..src.count).for_each(|i| to.at(0, i).copy_from(from.at(0, i), src.len))
                }
                (None, true) => tile.run(self.level),
            }
        }
        if job.dst.is_none() {
            // SAFETY: that is the capacity asked for, and the tile has written all of it.
            unsafe { values.set_len(src.count * src.len) };
            let shape = job.new_shape([1, 1, src.len], self.turn.layout);
            new[index] = Some(into_tensor((
                Storage::Cpu(T::to_cpu_storage_owned(values)),
                shape,
            )));
        }
        Some(())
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
    // SAFETY: the caller's contract, and the weights are written before the tile reads them.
    unsafe {
        level.run(widen);
        tile.run(level);
    }
}
