//! A short path for the call that a model makes most: one token, in f32.
//!
//! The matmuls between two such calls push the op's code out of the caches, and fetching the general
//! path again takes several times as long as the rotation. This one runs the same tiles, so it gives
//! the same bits. It needs no plan, because each tile is made of slices: their bounds are checked,
//! and the lock of one that is written rules out any overlap.
//!
//! It reports no error. Whatever it does not recognise, or cannot lock at once, it leaves unwritten
//! for the general path.

use std::ops::Range;

use candle_core::{CpuStorage, DType, Storage, Tensor};
use parking_lot::RwLock;

use super::level::Level;
use super::memory::{CACHE_LINE, prefetch};
use super::tile::{Heads, MAX_HEADS, Tile};
use crate::HeadLayout;
use crate::ops::lock::lock_of;
use crate::ops::output::into_tensor;
use crate::ops::plan::OPERANDS;
use crate::ops::{Channels, Job, Table, Turn, Window};

/// How much of each head of a destination is asked for ahead: all of a small one.
const PREFETCHED_BYTES: usize = 256;

/// Does all of `jobs` and leaves their new tensors in `new`, or does nothing and returns `None`.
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
    if jobs.is_empty() || jobs.len() > OPERANDS || turn.channels.check().is_err() {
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
    let (cos, sin) = Rows::of_angles(table, first, pairs)?;
    let (cos_guard, sin_guard) = (cos.lock.try_read()?, sin.lock.try_read()?);
    let mut call = Call {
        level,
        turn,
        operands: &operands,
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

/// `count` rows of `len` adjacent elements, which begin `stride` apart and do not overlap.
#[derive(Clone, Copy)]
struct Rows<'a> {
    lock: &'a RwLock<Storage>,
    offset: usize,
    count: usize,
    len: usize,
    stride: usize,
}

impl<'a> Rows<'a> {
    /// They begin `skipped` elements into `tensor`, which must be an untracked f32 on the CPU.
    #[inline(never)]
    fn new(tensor: &'a Tensor, skipped: usize, [count, len, stride]: [usize; 3]) -> Option<Self> {
        let is_plain =
            tensor.dtype() == DType::F32 && tensor.device().is_cpu() && !tensor.track_op();
        let are_apart = count == 1 || stride >= len;
        if !(is_plain && are_apart && len > 0 && (1..=MAX_HEADS).contains(&count)) {
            return None;
        }
        Some(Self {
            lock: lock_of(tensor),
            offset: tensor.layout().start_offset().checked_add(skipped)?,
            count,
            len,
            stride,
        })
    }

    /// The heads of token `place` of a cache, or else of the only token of `tensor`.
    #[inline(never)]
    fn of_heads(
        tensor: &'a Tensor,
        flat_heads: Option<usize>,
        layout: HeadLayout,
        place: Option<usize>,
    ) -> Option<Self> {
        use HeadLayout::{HeadsFirst, TokensFirst};
        let (tokens, token, heads) = match (flat_heads, layout, tensor.dims(), tensor.stride()) {
            (Some(count @ 1..), _, &[1, 1, width] | &[1, width], &[.., 1])
                if width % count == 0 =>
            {
                (1, 0, [count, width / count, width / count])
            }
            (None, HeadsFirst, &[1, count, tokens, len], &[_, head, token, 1])
            | (
                None,
                TokensFirst,
                &[1, tokens, count, len] | &[tokens, count, len],
                &[.., token, head, 1],
            ) => (tokens, token, [count, len, head]),
            _ => return None,
        };
        match place {
            Some(place) if place < tokens => Self::new(tensor, place.checked_mul(token)?, heads),
            None if tokens == 1 => Self::new(tensor, 0, heads),
            _ => None,
        }
    }

    /// The cosines and the sines in `row` of a table.
    #[inline(always)]
    fn of_angles(table: Table<'a>, row: usize, pairs: usize) -> Option<(Self, Self)> {
        let [cos, sin] = table.tensors();
        let (rows, len, plane, stride) = match (table, cos.dims(), cos.stride()) {
            (Table::Joined(_), &[2, 1, rows, len], &[plane, _, stride, 1]) => {
                (rows, len, plane, stride)
            }
            (Table::Apart { .. }, &[1, rows, len] | &[rows, len], &[.., stride, 1])
                if (sin.dims(), sin.stride()) == (cos.dims(), cos.stride()) =>
            {
                (rows, len, 0, stride)
            }
            _ => return None,
        };
        if row >= rows || len != pairs {
            return None;
        }
        let row = |tensor| Self::new(tensor, row.checked_mul(stride)?, [1, pairs, 0]);
        let cos = row(cos)?;
        match table {
            Table::Joined(_) => Some((
                cos,
                Self {
                    offset: cos.offset.checked_add(plane)?,
                    ..cos
                },
            )),
            Table::Apart { .. } => Some((cos, row(sin)?)),
        }
    }

    #[inline(always)]
    fn range(&self) -> Option<Range<usize>> {
        let last = (self.count - 1).checked_mul(self.stride)?;
        Some(self.offset..self.offset.checked_add(last)?.checked_add(self.len)?)
    }

    #[inline(always)]
    fn in_storage<'s>(&self, storage: &'s Storage) -> Option<&'s [f32]> {
        match storage {
            Storage::Cpu(CpuStorage::F32(values)) => values.get(self.range()?),
            _ => None,
        }
    }

    #[inline(always)]
    fn in_storage_mut<'s>(&self, storage: &'s mut Storage) -> Option<&'s mut [f32]> {
        match storage {
            Storage::Cpu(CpuStorage::F32(values)) => values.get_mut(self.range()?),
            _ => None,
        }
    }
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
        if job.slots.is_some() || job.scale.is_some() {
            return None;
        }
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
        let weights = match job.norm.map(|norm| (&norm.weight, norm.adds_one)) {
            None => None,
            Some((weight, false)) if matches!((weight.dims(), weight.stride()), (&[len], [1]) if len == src.len) => {
                Some(Rows::new(weight, 0, [1, src.len, 0])?)
            }
            Some(_) => return None,
        };
        let fits = (!job.turns || src.len == turn.channels.head_dim)
            && dst.is_none_or(|dst| (dst.count, dst.len) == (src.count, src.len));
        fits.then_some(Self {
            job,
            src,
            dst,
            weights,
        })
    }
}

struct Call<'a> {
    level: Level,
    turn: &'a Turn,
    operands: &'a [Option<Operand<'a>>; OPERANDS],
    cos: &'a [f32],
    sin: &'a [f32],
    /// The first row of each destination that has been locked.
    targets: [*const f32; OPERANDS],
}

impl Call<'_> {
    /// A cache's next rows are far from the CPU, each head's in a page of its own. Stores would wait
    /// for those pages one after another.
    #[inline(always)]
    fn prefetch_targets(&self) {
        for line in (0..PREFETCHED_BYTES).step_by(CACHE_LINE) {
            for (operand, first) in std::iter::zip(self.operands, self.targets) {
                let Some(Operand { dst: Some(dst), .. }) = operand else {
                    continue;
                };
                for head in 0..dst.count {
                    prefetch(
                        first
                            .wrapping_add(head * dst.stride)
                            .wrapping_byte_add(line),
                    );
                }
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
        let mut values = Vec::<f32>::new();
        let heads = |first: *const f32, head| Heads {
            first: first.cast_mut(),
            head,
            token: 0,
        };

        let (from, to);
        if job.is_in_place() {
            writing = src.lock.try_write()?;
            from = heads(src.in_storage_mut(&mut writing)?.as_mut_ptr(), src.stride);
            to = from;
        } else {
            reading = src.lock.try_read()?;
            from = heads(src.in_storage(&reading)?.as_ptr(), src.stride);
            if let Some(dst) = &operand.dst {
                writing = dst.lock.try_write()?;
                to = heads(dst.in_storage_mut(&mut writing)?.as_mut_ptr(), dst.stride);
                self.targets[index] = to.first;
            } else {
                values = Vec::with_capacity(src.count * src.len);
                to = heads(values.as_mut_ptr(), src.len);
            }
        }
        let mut weights = std::ptr::null();
        if let Some(rows) = &operand.weights {
            reading_weights = rows.lock.try_read()?;
            weights = rows.in_storage(&reading_weights)?.as_ptr();
        }
        self.lock_and_run(index + 1, new)?;

        let tile = Tile::<f32> {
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
            scales: [self.turn.cos_scale as f32, self.turn.sin_scale as f32],
            weights,
            eps: job.norm.map_or(0.0, |norm| norm.eps as f32),
            prefetches: false,
        };
        // SAFETY: the channels have been checked, and each pointer is to a slice that spans its rows
        // and whose guard is held. The destination is the source itself, is new, or is in a storage
        // that its write guard keeps every other slice out of.
        unsafe {
            match tile.is_copy() {
                // Unlike the tile's own loop, the system's is always in the cache.
                true => (0..src.count).for_each(|i| to.at(0, i).copy_from(from.at(0, i), src.len)),
                false => tile.run(self.level),
            }
        }
        if job.dst.is_none() {
            // SAFETY: that is the capacity asked for, and the tile has written all of it.
            unsafe { values.set_len(src.count * src.len) };
            let shape = job.new_shape([1, 1, src.len], self.turn.layout);
            new[index] = Some(into_tensor((Storage::Cpu(CpuStorage::F32(values)), shape)));
        }
        Some(())
    }
}
