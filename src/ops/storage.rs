//! Locks, allocates and tells apart the storage behind the tensors of one launch.

use std::ops::Deref;

use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Storage, StorageMutRef, StorageRef, Tensor, bail};

use super::cpu;

/// The most buffers that a launch has.
pub(super) const SLOTS: usize = super::plan::slot::COUNT;

/// What a launch does with one of its buffers.
pub(super) enum Access<'a> {
    Unused,
    Read(&'a Tensor),
    Write(&'a Tensor),
    /// Fills an output from [`allocate`].
    New(&'a mut Storage),
}

/// Access to one storage, for as long as this lives.
pub(super) enum Held<'a> {
    Read(StorageRef<'a>),
    Write(StorageMutRef<'a>),
    New(&'a mut Storage),
}

impl Deref for Held<'_> {
    type Target = Storage;

    fn deref(&self) -> &Storage {
        match self {
            Self::Read(guard) => guard,
            Self::Write(guard) => guard,
            Self::New(storage) => storage,
        }
    }
}

impl Held<'_> {
    /// The storage, if it is held for writing.
    pub fn writable(&mut self) -> Option<&mut Storage> {
        match self {
            Self::Read(_) => None,
            Self::Write(guard) => Some(guard),
            Self::New(storage) => Some(storage),
        }
    }
}

/// The buffers of one launch, each storage locked once however many slots view it.
pub(super) struct Buffers<'a> {
    /// Each storage, at the first slot that uses it.
    pub held: [Option<Held<'a>>; SLOTS],
    /// For each slot, where in `held` its storage is.
    pub owner: [usize; SLOTS],
}

impl<'a> Buffers<'a> {
    /// Locks every storage, and checks that each tensor lies inside its own.
    ///
    /// This never waits while it holds a lock, so it cannot be part of a deadlock. An order of
    /// locking would not do: Candle's own ops, such as `slice_set`, lock in argument order.
    #[inline]
    pub fn lock(accesses: [Access<'a>; SLOTS]) -> Result<Self> {
        let mut buffers = Self {
            held: [const { None }; SLOTS],
            owner: std::array::from_fn(|slot| slot),
        };
        let Self { held, owner } = &mut buffers;
        let mut tensors: [Option<&Tensor>; SLOTS] = [None; SLOTS];
        let mut locks = [None; SLOTS];
        let mut writes = [false; SLOTS];
        for (slot, access) in accesses.into_iter().enumerate() {
            let (tensor, is_written) = match access {
                Access::Unused => continue,
                Access::Read(tensor) => (tensor, false),
                Access::Write(tensor) => (tensor, true),
                Access::New(storage) => {
                    held[slot] = Some(Held::New(storage));
                    continue;
                }
            };
            // In place, the destination is the source, one slot earlier.
            if slot > 0 && tensors[slot - 1].is_some_and(|last| std::ptr::eq(last, tensor)) {
                owner[slot] = owner[slot - 1];
            } else {
                // A read guard leads to the lock itself. Candle's `inplace_op1` would also give
                // write access, but to one storage at a time, and it allocates.
                let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
                let is_same = |other: &Option<&_>| other.is_some_and(|l| std::ptr::eq(l, lock));
                owner[slot] = locks[..slot].iter().position(is_same).unwrap_or(slot);
                locks[owner[slot]] = Some(lock);
                tensors[slot] = Some(tensor);
            }
            writes[owner[slot]] |= is_written;
        }

        let mut contended = 0;
        'attempt: loop {
            for slot in (contended..SLOTS).chain(0..contended) {
                let Some(lock) = locks[slot] else { continue };
                held[slot] = match (writes[slot], slot == contended) {
                    (true, true) => Some(Held::Write(lock.write())),
                    (false, true) => Some(Held::Read(lock.read())),
                    (true, false) => lock.try_write().map(Held::Write),
                    (false, false) => lock.try_read().map(Held::Read),
                };
                if held[slot].is_none() {
                    for taken in (0..SLOTS).filter(|&slot| locks[slot].is_some()) {
                        held[taken] = None;
                    }
                    contended = slot;
                    continue 'attempt;
                }
            }
            break;
        }

        for (slot, tensor) in tensors.iter().enumerate() {
            if let Some(tensor) = tensor {
                check_bounds(tensor, buffers.get(slot)?)?;
            }
        }
        Ok(buffers)
    }

    pub fn get(&self, slot: usize) -> Result<&Storage> {
        match &self.held[self.owner[slot]] {
            Some(held) => Ok(held),
            None => bail!("rope: buffer {slot} is not in use"),
        }
    }

    pub fn are_shared(&self, a: usize, b: usize) -> bool {
        self.owner[a] == self.owner[b]
    }
}

/// Safe Candle code can give a tensor a shape larger than its storage, and kernels trust shapes.
fn check_bounds(tensor: &Tensor, storage: &Storage) -> Result<()> {
    if tensor.dims().contains(&0) {
        return Ok(());
    }
    let len = match storage {
        Storage::Cpu(storage) => cpu::len(storage),
        #[cfg(feature = "cuda")]
        Storage::Cuda(storage) => super::cuda::len(storage),
        #[cfg(feature = "metal")]
        Storage::Metal(storage) => storage.buffer().length() / tensor.dtype().size_in_bytes(),
        _ => return super::missing_back_end(tensor.device()),
    };
    let layout = tensor.layout();
    let last = std::iter::zip(layout.dims(), layout.stride())
        .try_fold(layout.start_offset(), |last, (dim, stride)| {
            last.checked_add((dim - 1).checked_mul(*stride)?)
        });
    if last.is_none_or(|last| last >= len) {
        bail!("rope: a tensor must lie inside its storage of {len} elements, got {layout:?}")
    }
    Ok(())
}

/// Storage that is not initialised: the caller's kernel writes all of it before it is shown.
pub(super) fn allocate(dims: &[usize], dtype: DType, device: &Device) -> Result<Storage> {
    let bytes = dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &dim| {
        bytes.checked_mul(dim.max(1))
    });
    if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
        bail!("rope: a {dtype:?} tensor of shape {dims:?} does not fit in memory")
    }
    let len: usize = dims.iter().product();
    // GPU allocators may refuse zero bytes.
    let at_least_one = || len.max(1).into();
    // SAFETY: every bit pattern is a float, and nothing reads the elements before they are written.
    unsafe {
        Ok(match device {
            Device::Cpu => Storage::Cpu(cpu::allocate(len, dtype)?),
            Device::Cuda(device) => Storage::Cuda(device.alloc_uninit(&at_least_one(), dtype)?),
            Device::Metal(_) if dtype == DType::F64 => bail!("rope: Metal has no f64"),
            Device::Metal(device) => Storage::Metal(device.alloc_uninit(&at_least_one(), dtype)?),
        })
    }
}

/// A contiguous tensor that records no gradient.
pub(super) fn into_tensor(storage: Storage, dims: &[usize]) -> Tensor {
    Tensor::from_storage(storage, dims, BackpropOp::none(), false)
}
