//! The length and the address of a storage on CUDA, whatever its dtype.

use candle_core::CudaStorage;
use candle_core::cuda::CudaStorageSlice;
use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};

/// A device address, and a guard that records cudarc's events when it is dropped after the launch.
pub(super) type Address<'a> = (u64, SyncOnDrop<'a>);

macro_rules! with_slice {
    ($storage:expr, |$slice:ident| $body:expr) => {
        with_slice!(
            $storage, $slice, $body,
            U8 U32 I16 I32 I64 BF16 F16 F32 F64 F8E4M3 F6E2M3 F6E3M2 F4 F8E8M0
        )
    };
    ($storage:expr, $slice:ident, $body:expr, $($dtype:ident)*) => {
        match $storage {
            $(CudaStorageSlice::$dtype($slice) => $body,)*
        }
    };
}

pub(super) fn len(storage: &CudaStorage) -> usize {
    with_slice!(&storage.slice, |slice| slice.len())
}

pub(super) fn to_read<'a>(storage: &'a CudaStorage, stream: &'a CudaStream) -> Address<'a> {
    with_slice!(&storage.slice, |slice| slice.device_ptr(stream))
}

pub(super) fn to_write<'a>(storage: &'a mut CudaStorage, stream: &'a CudaStream) -> Address<'a> {
    with_slice!(&mut storage.slice, |slice| slice.device_ptr_mut(stream))
}
