//! The storage of a new tensor, which skips the zero fill.

#[cfg(any(feature = "cuda", feature = "metal"))]
use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{CpuStorage, Device, Result, Shape, Storage, Tensor};

use super::error::refuse;
use super::plan::Format;

/// Memory that a back end has yet to write. On the CPU it is the spare capacity of an empty vector.
pub(super) struct Output {
    storage: Storage,
    shape: Shape,
}

impl Output {
    #[inline]
    pub fn new(shape: Shape, format: Format, device: &Device) -> Result<Self> {
        let (dims, dtype) = (shape.dims(), format.dtype());
        let bytes = dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &dim| {
            bytes.checked_mul(dim.max(1))
        });
        if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
            refuse!("rope: a {dtype:?} tensor of shape {dims:?} does not fit in memory")
        }
        let len = dims.iter().product();
        let storage = match (device, format) {
            (Device::Cpu, Format::F32) => Storage::Cpu(CpuStorage::F32(reserve(len)?)),
            (Device::Cpu, Format::BF16) => Storage::Cpu(CpuStorage::BF16(reserve(len)?)),
            (Device::Cpu, Format::F16) => Storage::Cpu(CpuStorage::F16(reserve(len)?)),
            (Device::Cpu, Format::F64) => Storage::Cpu(CpuStorage::F64(reserve(len)?)),
            #[cfg(feature = "cuda")]
            (Device::Cuda(device), _) => Storage::Cuda(reserve_on(device, len, dtype)?),
            #[cfg(feature = "metal")]
            (Device::Metal(_), Format::F64) => refuse!("rope: Metal has no f64"),
            #[cfg(feature = "metal")]
            (Device::Metal(device), _) => Storage::Metal(reserve_on(device, len, dtype)?),
            _ => return Err(super::missing_back_end(device)),
        };
        Ok(Self { storage, shape })
    }

    /// For a back end to write to, and never to read.
    pub fn unwritten(&mut self) -> &mut Storage {
        &mut self.storage
    }

    /// # Safety
    ///
    /// A back end must have written every element.
    #[inline]
    pub unsafe fn assume_written(mut self) -> (Storage, Shape) {
        let len = self.shape.dims().iter().product();
        // SAFETY: `new` reserved `len` elements, and a back end has written each of them.
        unsafe {
            match &mut self.storage {
                Storage::Cpu(CpuStorage::F32(vec)) => vec.set_len(len),
                Storage::Cpu(CpuStorage::BF16(vec)) => vec.set_len(len),
                Storage::Cpu(CpuStorage::F16(vec)) => vec.set_len(len),
                Storage::Cpu(CpuStorage::F64(vec)) => vec.set_len(len),
                Storage::Cpu(_) => unreachable!("`new` makes no other dtype"),
                _ => {}
            }
        }
        (self.storage, self.shape)
    }
}

/// A contiguous tensor that records no gradient.
#[inline]
pub(super) fn into_tensor((storage, shape): (Storage, Shape)) -> Tensor {
    Tensor::from_storage(storage, shape, BackpropOp::none(), false)
}

#[cfg(any(feature = "cuda", feature = "metal"))]
#[inline(never)]
fn reserve_on<D: BackendDevice>(
    device: &D,
    len: usize,
    dtype: candle_core::DType,
) -> Result<D::Storage> {
    // SAFETY: the storage stays in an `Output` until it is written. It is never empty, because GPU
    // allocators may refuse zero bytes.
    unsafe { device.alloc_uninit(&len.max(1).into(), dtype) }
}

#[inline]
pub(super) fn reserve<T>(len: usize) -> Result<Vec<T>> {
    let mut vec: Vec<T> = Vec::new();
    if vec.try_reserve_exact(len).is_err() {
        refuse!(
            "rope: {len} elements of {} bytes do not fit in memory",
            size_of::<T>()
        )
    }
    #[cfg(target_os = "linux")]
    advise_huge_pages(vec.as_mut_ptr().cast(), len * size_of::<T>());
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
