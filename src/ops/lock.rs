//! The two ways to reach a tensor's storage.
//!
//! Candle hands out one storage at a time, and a launch needs several, some of them for writing.
//! Its only public way to the lock is `storage_and_layout`, which waits behind a waiting writer. On
//! the CPU that can deadlock a reader, because a thread that holds a matmul's inputs runs other rayon
//! tasks meanwhile, and the writer may be waiting for that thread. A custom op's read passes the
//! writer, so a CPU tensor that is only read is borrowed inside one.

use std::cell::Cell;

use candle_core::{
    CpuStorage, CustomOp1, Error, Layout, Result, Shape, Storage, StorageRef, Tensor,
};
use parking_lot::RwLock;

/// The lock of a tensor that is written, or that is on a GPU, whose ops run no other task while they
/// hold a lock. This can wait behind a writer, so call it before anything is held.
#[inline]
pub(super) fn lock_of(tensor: &Tensor) -> &RwLock<Storage> {
    StorageRef::rwlock(&tensor.storage_and_layout().0)
}

/// Calls `read` while a tensor's storage is locked for reading, or returns `None` off the CPU.
///
/// It waits only for a writer that has the lock. Calls can be nested, even on one storage.
#[inline]
pub(super) fn borrow<T>(tensor: &Tensor, read: impl FnOnce(&CpuStorage) -> T) -> Option<T> {
    let op = Borrow {
        read: Cell::new(Some(read)),
        outcome: Cell::new(None),
    };
    if tensor.device().is_cpu() {
        // The error owns nothing, and its destructor would be more code to fetch.
        std::mem::forget(tensor.apply_op1_no_bwd(&op));
    }
    op.outcome.into_inner()
}

/// An op that lends its input to a closure, and then fails so as to make no tensor.
struct Borrow<F, T> {
    read: Cell<Option<F>>,
    outcome: Cell<Option<T>>,
}

impl<F: FnOnce(&CpuStorage) -> T, T> CustomOp1 for Borrow<F, T> {
    fn name(&self) -> &'static str {
        "rope-borrow"
    }

    #[inline]
    fn cpu_fwd(&self, storage: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.outcome.set(self.read.take().map(|read| read(storage)));
        Err(Error::UnwrapNone)
    }
}
