//! Finds the lock around a tensor's storage.
//!
//! Candle hands out one storage at a time, and a launch needs several, some of them for writing.
//! Its only door to the lock itself is `storage_and_layout`, whose guard waits behind a waiting
//! writer. On the CPU that can deadlock, because a thread that holds a matmul's inputs runs other
//! rayon tasks meanwhile. A custom op's read does not wait so, and shows where the storage is.

use std::cell::Cell;

use candle_core::{
    CpuStorage, CustomOp1, Error, Layout, Result, Shape, Storage, StorageRef, Tensor,
};
use parking_lot::RwLock;

/// For a tensor that is about to be written. This way is quicker, and it can wait only behind
/// another writer, as the caller will anyway.
#[inline]
pub(super) fn lock_to_write(tensor: &Tensor) -> &RwLock<Storage> {
    StorageRef::rwlock(&tensor.storage_and_layout().0)
}

/// Never waits behind a writer that is itself waiting, if the tensor is on the CPU.
#[inline]
pub(super) fn lock_of(tensor: &Tensor) -> &RwLock<Storage> {
    let probe = Probe(Cell::new(None));
    if tensor.device().is_cpu() {
        // Its error owns nothing.
        std::mem::forget(tensor.apply_op1_no_bwd(&probe));
    }
    match probe.0.get() {
        // SAFETY: Candle lent the op the `CpuStorage` inside this tensor's `RwLock<Storage>`, which
        // `storage_offset` leads back to. The tensor keeps that lock alive and in its place.
        Some(address) => unsafe { &*std::ptr::with_exposed_provenance(address - storage_offset()) },
        // A GPU op runs no other task while it holds a lock.
        None => lock_to_write(tensor),
    }
}

/// How many bytes into its lock a CPU storage lies. It compiles to a constant.
#[inline(always)]
fn storage_offset() -> usize {
    let mut lock = RwLock::new(Storage::Cpu(CpuStorage::U8(Vec::new())));
    let start = (&raw const lock).addr();
    match &*lock.get_mut() {
        Storage::Cpu(storage) => std::ptr::from_ref(storage).addr() - start,
        Storage::Cuda(_) | Storage::Metal(_) => unreachable!("it was made for the CPU"),
    }
}

/// An op that notes the address of its input's storage, and fails so as to make no tensor.
struct Probe(Cell<Option<usize>>);

impl CustomOp1 for Probe {
    fn name(&self) -> &'static str {
        "rope-probe"
    }

    #[inline]
    fn cpu_fwd(&self, storage: &CpuStorage, _: &Layout) -> Result<(CpuStorage, Shape)> {
        self.0
            .set(Some(std::ptr::from_ref(storage).expose_provenance()));
        Err(Error::UnwrapNone)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;

    #[test]
    fn it_is_the_lock_that_candle_takes() -> Result<()> {
        for dtype in [DType::U32, DType::BF16, DType::F64, DType::F8E4M3] {
            let whole = Tensor::zeros((3, 4), dtype, &Device::Cpu)?;
            let wanted = StorageRef::rwlock(&whole.storage_and_layout().0);
            for view in [&whole, &whole.t()?, &whole.narrow(0, 1, 0)?] {
                assert!(std::ptr::eq(lock_of(view), wanted));
            }
        }
        Ok(())
    }
}
