//! Moves data between locked storage and tensors of its own, with Candle's copy kernels.

use std::cmp::Reverse;

use candle_core::backend::{BackendDevice, BackendStorage};
use candle_core::{Device, Layout, Result, Storage, Tensor, bail};

use crate::ops::missing_back_end;
use crate::ops::output::into_tensor;
use crate::ops::storage::{Contents, Held};

/// The size and the stride of each dimension.
type Dims<'a> = &'a [(usize, usize)];

/// Evaluates `$body` on what is inside two storages of one device.
macro_rules! on_one_device {
    ($from:expr, $to:expr, |$a:ident, $b:ident| $body:expr) => {
        match ($from, $to) {
            (Contents::Cpu($a), Storage::Cpu($b)) => $body,
            (Contents::Gpu(Storage::Cuda($a)), Storage::Cuda($b)) => $body,
            (Contents::Gpu(Storage::Metal($a)), Storage::Metal($b)) => $body,
            _ => bail!("rope: a copy must stay on one device"),
        }
    };
}

/// A contiguous copy of a view.
pub(super) fn gather(storage: Contents, offset: usize, dims: Dims) -> Result<Tensor> {
    check_reach(dims)?;
    let (sizes, strides): (Vec<_>, Vec<_>) = dims.iter().copied().unzip();
    let layout = Layout::new(sizes.into(), strides, offset);
    Ok(into_tensor((
        copy(storage, &layout)?,
        layout.shape().clone(),
    )))
}

/// The same, on the host. This waits for the device.
pub(super) fn read_back(storage: Contents, offset: usize, dims: Dims) -> Result<Tensor> {
    let on_host = match storage {
        Contents::Cpu(_) => return gather(storage, offset, dims),
        Contents::Gpu(Storage::Cuda(storage)) => storage.to_cpu_storage()?,
        Contents::Gpu(Storage::Metal(storage)) => storage.to_cpu_storage()?,
        Contents::Gpu(_) => return Err(missing_back_end(&device(storage))),
    };
    gather(Contents::Cpu(&on_host), offset, dims)
}

pub(super) fn device(storage: Contents) -> Device {
    match storage {
        Contents::Cpu(_) => Device::Cpu,
        Contents::Gpu(storage) => storage.device(),
    }
}

fn copy(storage: Contents, layout: &Layout) -> Result<Storage> {
    let (shape, dtype) = (layout.shape(), storage.dtype());
    let mut copy = match storage {
        Contents::Cpu(like) => Storage::Cpu(like.device().zeros_impl(shape, dtype)?),
        Contents::Gpu(Storage::Cuda(like)) => {
            Storage::Cuda(like.device().zeros_impl(shape, dtype)?)
        }
        Contents::Gpu(Storage::Metal(like)) => {
            Storage::Metal(like.device().zeros_impl(shape, dtype)?)
        }
        Contents::Gpu(_) => return Err(missing_back_end(&device(storage))),
    };
    on_one_device!(storage, &mut copy, |from, to| from
        .copy_strided_src(to, 0, layout))?;
    Ok(copy)
}

/// Writes `values` into a view of an existing storage, or makes them the whole of a new one.
pub(super) fn write(
    values: &Tensor,
    dst: &mut Held,
    offset: usize,
    strides: &[usize],
) -> Result<()> {
    let mut order = Vec::from_iter(0..strides.len());
    order.sort_by_key(|&dim| Reverse(strides[dim]));
    let strides = Vec::from_iter(order.iter().map(|&dim| strides[dim]));
    let values = values.permute(order)?;
    match dst {
        Held::New(dst) => {
            let (src, layout) = values.storage_and_layout();
            copy((&*src).into(), layout).map(|copy| **dst = copy)
        }
        Held::Write(dst) => scatter(&values.contiguous()?, dst, offset, &strides),
        Held::Read(_) => bail!("rope: a destination is not held for writing"),
    }
}

/// Candle's one write into a view copies evenly spaced rows of adjacent elements. This finds the
/// longest rows and the most of them in a view whose strides descend, and repeats that copy.
fn scatter(values: &Tensor, dst: &mut Storage, offset: usize, strides: &[usize]) -> Result<()> {
    let mut dims: Vec<(usize, usize)> = Vec::new();
    for (&size, &stride) in std::iter::zip(values.dims(), strides) {
        match dims.last_mut() {
            _ if size == 1 => {}
            Some(outer) if outer.1 == size * stride => *outer = (outer.0 * size, stride),
            _ => dims.push((size, stride)),
        }
    }
    let (width, _) = dims.pop_if(|dim| dim.1 == 1).unwrap_or((1, 1));
    let (rows, row_stride) = dims.pop().unwrap_or((1, width));
    check_reach(&[(rows, row_stride), (width, 1)])?;
    let mut starts = vec![offset];
    for (size, stride) in dims {
        let along = |start: usize| (0..size).map(move |i| start + i * stride);
        starts = starts.into_iter().flat_map(along).collect();
    }

    let (src, layout) = values.storage_and_layout();
    for (i, start) in starts.into_iter().enumerate() {
        let first = layout.start_offset() + i * rows * width;
        on_one_device!(Contents::from(&*src), &mut *dst, |from, to| from
            .copy2d(to, rows, width, width, row_stride, first, start))?;
    }
    Ok(())
}

/// Candle's GPU kernels count in 32 bits, and wrap around in silence.
fn check_reach(dims: Dims) -> Result<()> {
    let count: usize = dims.iter().map(|dim| dim.0).product();
    let last: usize = dims.iter().map(|(size, stride)| (size - 1) * stride).sum();
    if u32::try_from(count.max(last)).is_err() {
        bail!("Candle's copies reach 2^32 elements, got the sizes and strides {dims:?}")
    }
    Ok(())
}
