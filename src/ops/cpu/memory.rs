//! Raw access to CPU storage, and outputs that skip the zero fill.

use candle_core::{CpuStorage, DType, Result, Storage};

use crate::ops::error::refuse;
use crate::ops::storage::{BUFFERS, Buffers};

pub(super) const CACHE_LINE: usize = 64;

/// Evaluates `$body` on the vector inside a storage of a dtype that the kernels take.
macro_rules! with_vec {
    ($storage:expr, |$vec:ident| $body:expr, $otherwise:expr) => {
        match $storage {
            CpuStorage::F32($vec) => $body,
            CpuStorage::BF16($vec) => $body,
            CpuStorage::F16($vec) => $body,
            CpuStorage::F64($vec) => $body,
            CpuStorage::F8E4M3($vec) => $body,
            CpuStorage::U32($vec) => $body,
            CpuStorage::I32($vec) => $body,
            CpuStorage::I64($vec) => $body,
            _ => $otherwise,
        }
    };
}

#[inline]
pub(in crate::ops) fn len(storage: &CpuStorage) -> usize {
    with_vec!(storage, |vec| vec.len(), 0)
}

/// The first byte of each buffer's storage; null for a buffer that is not in use.
pub(super) struct Addresses<'a> {
    starts: [*mut u8; BUFFERS],
    owner: &'a [usize; BUFFERS],
}

// SAFETY: an address alone grants nothing. Whoever dereferences one answers for data races.
unsafe impl Sync for Addresses<'_> {}

impl Addresses<'_> {
    #[inline(always)]
    pub fn of<T>(&self, buffer: usize) -> *mut T {
        self.starts[self.owner[buffer]].cast()
    }
}

/// The addresses are valid for writing only where `buffers` writes.
#[inline]
pub(super) fn addresses<'a>(buffers: &'a mut Buffers) -> Addresses<'a> {
    let null = std::ptr::null_mut();
    let mut starts = [null; BUFFERS];
    for (start, held) in std::iter::zip(&mut starts, &mut *buffers.held) {
        let Some(held) = held else { break };
        *start = match held.writable() {
            Some(Storage::Cpu(storage)) => with_vec!(storage, |vec| vec.as_mut_ptr().cast(), null),
            _ => match &**held {
                Storage::Cpu(storage) => with_vec!(storage, |vec| vec.as_ptr() as *mut u8, null),
                _ => null,
            },
        };
    }
    Addresses {
        starts,
        owner: &buffers.owner,
    }
}

/// Asks for a cache line ahead of its use. Any address will do.
#[inline(always)]
pub(super) fn prefetch<T>(_address: *const T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has this instruction, and it cannot fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(_address.cast())
    }
}

/// # Safety
///
/// Every element must be written before it is read.
pub(in crate::ops) unsafe fn allocate(len: usize, dtype: DType) -> Result<CpuStorage> {
    // SAFETY: the caller's contract.
    unsafe {
        Ok(match dtype {
            DType::F32 => CpuStorage::F32(unwritten(len)?),
            DType::BF16 => CpuStorage::BF16(unwritten(len)?),
            DType::F16 => CpuStorage::F16(unwritten(len)?),
            DType::F64 => CpuStorage::F64(unwritten(len)?),
            _ => refuse!("rope: an output must be f32, bf16, f16 or f64, got {dtype:?}"),
        })
    }
}

/// # Safety
///
/// Every element must be written before it is read.
unsafe fn unwritten<T: Copy>(len: usize) -> Result<Vec<T>> {
    let mut vec: Vec<T> = Vec::new();
    if vec.try_reserve_exact(len).is_err() {
        refuse!(
            "rope: {len} elements of {} bytes do not fit in memory",
            size_of::<T>()
        )
    }
    #[cfg(target_os = "linux")]
    advise_huge_pages(vec.as_mut_ptr().cast(), len * size_of::<T>());
    // SAFETY: the capacity is `len`, `T` has no destructor, and the caller writes every element.
    unsafe { vec.set_len(len) };
    Ok(vec)
}

/// A large output is fresh memory, and faulting it in 4 KiB at a time takes longer than the op.
#[cfg(target_os = "linux")]
fn advise_huge_pages(start: *mut u8, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    if bytes < 2 * HUGE_PAGE {
        return;
    }
    let skipped = start.addr().next_multiple_of(HUGE_PAGE) - start.addr();
    let whole_pages = (bytes - skipped) / HUGE_PAGE * HUGE_PAGE;
    // SAFETY: the range lies inside the allocation, and this advice changes no contents. A kernel
    // without huge pages refuses it, which costs only speed.
    unsafe { libc::madvise(start.add(skipped).cast(), whole_pages, libc::MADV_HUGEPAGE) };
}
