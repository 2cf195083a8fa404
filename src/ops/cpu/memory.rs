//! Raw access to CPU storage.

use candle_core::{CpuStorage, Storage};

use crate::ops::storage::{BUFFERS, Buffers, Held};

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
    for owner in buffers.in_use {
        let written = buffers.held[owner].as_mut().and_then(Held::writable);
        if let Some(storage) = buffers.borrowed[owner] {
            starts[owner] = with_vec!(storage, |vec| vec.as_ptr() as *mut u8, null);
        } else if let Some(Storage::Cpu(storage)) = written {
            starts[owner] = with_vec!(storage, |vec| vec.as_mut_ptr().cast(), null);
        }
    }
    Addresses {
        starts,
        owner: buffers.owner,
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
