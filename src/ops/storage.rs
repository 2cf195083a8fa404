//! Locks, allocates and tells apart the storage behind the tensors of one launch.

use std::ops::Deref;
use std::time::{Duration, Instant};

use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Result, Storage, StorageMutRef, StorageRef, Tensor, bail};

use super::cpu;

/// The most buffers that a launch has.
pub(super) const BUFFERS: usize = super::plan::buffer::COUNT;

/// How long a call that holds a lock waits for another. It grows with each attempt, until it
/// outlasts the readers that are ahead.
const FIRST_PATIENCE: Duration = Duration::from_micros(500);
const PATIENCE_GROWTH: u32 = 4;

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

/// The buffers of one launch, each storage locked once however many buffers view it.
pub(super) struct Buffers<'a> {
    /// Each storage, at the first buffer that uses it.
    pub held: [Option<Held<'a>>; BUFFERS],
    /// For each buffer, where in `held` its storage is.
    pub owner: [usize; BUFFERS],
}

/// How long to wait for a lock.
#[derive(Clone, Copy)]
enum Wait {
    Never,
    Until(Instant),
    Forever,
}

impl<'a> Buffers<'a> {
    /// Locks every storage, and checks that each tensor lies inside its own.
    ///
    /// While this holds a lock it waits for another only so long, and then lets go of all, so it
    /// cannot be part of a deadlock. An order of locking alone would not do: Candle's own ops, such
    /// as `slice_set`, lock in argument order.
    #[inline]
    pub fn lock(accesses: [Access<'a>; BUFFERS]) -> Result<Self> {
        let mut buffers = Self {
            held: [const { None }; BUFFERS],
            owner: std::array::from_fn(|buffer| buffer),
        };
        let Self { held, owner } = &mut buffers;
        let mut tensors: [Option<&Tensor>; BUFFERS] = [None; BUFFERS];
        // Each distinct lock with its owner, in the first `count` places.
        let (mut locks, mut count) = ([None; BUFFERS], 0);
        let mut writes = [false; BUFFERS];
        for (buffer, access) in accesses.into_iter().enumerate() {
            let (tensor, is_written) = match access {
                Access::Unused => continue,
                Access::Read(tensor) => (tensor, false),
                Access::Write(tensor) => (tensor, true),
                Access::New(storage) => {
                    held[buffer] = Some(Held::New(storage));
                    continue;
                }
            };
            // In place, the destination is the source, one buffer earlier.
            if buffer > 0 && tensors[buffer - 1].is_some_and(|last| std::ptr::eq(last, tensor)) {
                owner[buffer] = owner[buffer - 1];
            } else {
                // A read guard leads to the lock itself. Candle's `inplace_op1` would also give
                // write access, but to one storage at a time, and it allocates.
                let lock = StorageRef::rwlock(&tensor.storage_and_layout().0);
                let mut known = locks[..count].iter().flatten();
                match known.find(|(other, _): &&(&_, usize)| std::ptr::eq(*other, lock)) {
                    Some(&(_, first)) => owner[buffer] = first,
                    None => {
                        locks[count] = Some((lock, buffer));
                        count += 1;
                    }
                }
                tensors[buffer] = Some(tensor);
            }
            writes[owner[buffer]] |= is_written;
        }

        let locks = &mut locks[..count];
        let (mut wait, mut patience) = (Wait::Never, Duration::ZERO);
        'attempt: loop {
            for place in 0..count {
                let Some((lock, buffer)) = locks[place] else {
                    continue;
                };
                held[buffer] = match (wait, writes[buffer]) {
                    (Wait::Never, true) => lock.try_write().map(Held::Write),
                    (Wait::Never, false) => lock.try_read().map(Held::Read),
                    (Wait::Until(end), true) => lock.try_write_until(end).map(Held::Write),
                    (Wait::Until(end), false) => lock.try_read_until(end).map(Held::Read),
                    (Wait::Forever, true) => Some(Held::Write(lock.write())),
                    (Wait::Forever, false) => Some(Held::Read(lock.read())),
                };
                if held[buffer].is_none() {
                    for (_, taken) in locks.iter().flatten() {
                        held[*taken] = None;
                    }
                    match wait {
                        // With one order, calls of this op do not run into each other.
                        Wait::Never => locks.sort_unstable_by_key(|lock| {
                            lock.map(|(lock, _)| std::ptr::from_ref(lock))
                        }),
                        _ => locks.rotate_left(place),
                    }
                    patience = FIRST_PATIENCE.max(patience * PATIENCE_GROWTH);
                    wait = Wait::Forever;
                    continue 'attempt;
                }
                if !patience.is_zero() {
                    wait = Wait::Until(Instant::now() + patience);
                }
            }
            break;
        }

        for (buffer, tensor) in tensors.iter().enumerate() {
            if let Some(tensor) = tensor {
                check_storage(tensor, buffers.get(buffer)?)?;
            }
        }
        Ok(buffers)
    }

    #[inline]
    pub fn get(&self, buffer: usize) -> Result<&Storage> {
        match &self.held[self.owner[buffer]] {
            Some(held) => Ok(held),
            None => bail!("rope: buffer {buffer} is not in use"),
        }
    }

    /// Whether two buffers that are in use are the same memory.
    #[inline]
    pub fn are_shared(&self, a: usize, b: usize) -> bool {
        let memory = |buffer: usize| self.held[self.owner[buffer]].as_deref().map(identity);
        self.owner[a] == self.owner[b] || (cfg!(feature = "metal") && memory(a) == memory(b))
    }
}

/// Whether two tensors are views of the same memory.
pub(super) fn are_shared(a: &Tensor, b: &Tensor) -> bool {
    let [a, b] = [a, b].map(|tensor| identity(&tensor.storage_and_layout().0));
    a == b
}

fn identity(storage: &Storage) -> *const () {
    // There, `Tensor::copy` makes a second storage, with a lock of its own, of the same buffer.
    #[cfg(feature = "metal")]
    if let Storage::Metal(storage) = storage {
        return std::ptr::from_ref(storage.buffer().as_ref()).cast();
    }
    std::ptr::from_ref(storage).cast()
}

/// Kernels trust a tensor's dtype and shape, and safe Candle code can make either one false.
fn check_storage(tensor: &Tensor, storage: &Storage) -> Result<()> {
    if storage.dtype() != tensor.dtype() {
        bail!(
            "rope: a {:?} tensor must have storage of that dtype, got {:?}",
            tensor.dtype(),
            storage.dtype()
        )
    }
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

/// Storage that is not initialised.
///
/// # Safety
///
/// Every element must be written before it is read.
pub(super) unsafe fn allocate(dims: &[usize], dtype: DType, device: &Device) -> Result<Storage> {
    let bytes = dims.iter().try_fold(dtype.size_in_bytes(), |bytes, &dim| {
        bytes.checked_mul(dim.max(1))
    });
    if bytes.is_none_or(|bytes| bytes > isize::MAX as usize) {
        bail!("rope: a {dtype:?} tensor of shape {dims:?} does not fit in memory")
    }
    let len: usize = dims.iter().product();
    // GPU allocators may refuse zero bytes.
    let at_least_one = || len.max(1).into();
    // SAFETY: the caller's contract.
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
