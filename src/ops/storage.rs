//! The storage behind the tensors of one launch, while it is locked.

use std::ops::Deref;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Result, Storage, StorageMutRef, StorageRef, Tensor};

use super::cpu;
use super::error::refuse;

/// The most buffers that a launch has.
pub(super) const BUFFERS: usize = super::plan::buffer::COUNT;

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

/// A storage to read. Candle lends that of a borrowed tensor without the enum around it.
#[derive(Clone, Copy)]
pub(super) enum Contents<'a> {
    Cpu(&'a CpuStorage),
    Gpu(&'a Storage),
}

impl<'a> From<&'a Storage> for Contents<'a> {
    #[inline]
    fn from(storage: &'a Storage) -> Self {
        match storage {
            Storage::Cpu(storage) => Self::Cpu(storage),
            _ => Self::Gpu(storage),
        }
    }
}

impl Contents<'_> {
    #[inline]
    pub fn dtype(self) -> DType {
        match self {
            Self::Cpu(storage) => storage.dtype(),
            Self::Gpu(storage) => storage.dtype(),
        }
    }
}

/// The buffers of one launch, from [`Requests::lock`](super::requests::Requests::lock).
pub(super) struct Buffers<'a> {
    /// By owner, each storage that is new, is written, or is on a GPU.
    pub held: [Option<Held<'a>>; BUFFERS],
    /// By owner, each CPU storage that is only read.
    pub borrowed: &'a [Option<&'a CpuStorage>; BUFFERS],
    /// For each buffer, the buffer under which its storage is found. One that is not in use has none.
    pub owner: [usize; BUFFERS],
    /// A bit for each owner in `held` whose storage several tensors view.
    shared: u16,
}

impl<'a> Buffers<'a> {
    #[inline(always)]
    pub fn new(
        owner: [usize; BUFFERS],
        shared: u16,
        borrowed: &'a [Option<&'a CpuStorage>; BUFFERS],
    ) -> Self {
        Self {
            held: [const { None }; BUFFERS],
            borrowed,
            owner,
            shared,
        }
    }

    #[inline]
    pub fn get(&self, buffer: usize) -> Result<Contents<'_>> {
        let owner = self.owner[buffer];
        match (self.borrowed[owner], self.held[owner].as_deref()) {
            (Some(storage), _) => Ok(Contents::Cpu(storage)),
            (None, Some(storage)) => Ok(storage.into()),
            (None, None) => refuse!("rope: buffer {buffer} is not in use"),
        }
    }

    /// False only if no other tensor of the launch is in the memory of the written `buffer`.
    #[inline]
    pub fn may_have_neighbours(&self, buffer: usize) -> bool {
        let owner = self.owner[buffer];
        let is_on_metal = || matches!(self.held[owner].as_deref(), Some(Storage::Metal(_)));
        self.shared & 1 << owner != 0 || (cfg!(feature = "metal") && is_on_metal())
    }

    /// Whether the written buffer `a` is the same memory as `b`.
    #[inline]
    pub fn are_shared(&self, a: usize, b: usize) -> bool {
        let memory = |buffer: usize| self.held[self.owner[buffer]].as_deref().map(identity);
        self.owner[a] == self.owner[b] || (cfg!(feature = "metal") && memory(a) == memory(b))
    }

    /// Kernels trust a tensor's dtype and shape, and safe Candle code can make either one false.
    #[inline(always)]
    pub fn check(&self, buffer: usize, tensor: &Tensor) -> Result<()> {
        let storage = self.get(buffer)?;
        let dtype = storage.dtype();
        if dtype != tensor.dtype() {
            refuse!(
                "rope: a {:?} tensor must have storage of that dtype, got {dtype:?}",
                tensor.dtype()
            )
        }
        let len = match storage {
            Contents::Cpu(storage) => cpu::len(storage),
            #[cfg(feature = "cuda")]
            Contents::Gpu(Storage::Cuda(storage)) => super::cuda_memory::len(storage),
            #[cfg(feature = "metal")]
            Contents::Gpu(Storage::Metal(storage)) => {
                storage.buffer().length() / dtype.size_in_bytes()
            }
            _ => return Err(super::missing_back_end(tensor.device())),
        };
        if reach(tensor) > len {
            refuse!(
                "rope: a tensor must lie inside its storage of {len} elements, got {:?}",
                tensor.layout()
            )
        }
        Ok(())
    }
}

fn identity(storage: &Storage) -> *const () {
    // There, `Tensor::copy` makes a second storage, with a lock of its own, of the same buffer.
    #[cfg(feature = "metal")]
    if let Storage::Metal(storage) = storage {
        return std::ptr::from_ref(storage.buffer().as_ref()).cast();
    }
    std::ptr::from_ref(storage).cast()
}

/// How many elements a storage needs to hold `tensor`.
#[inline(always)]
fn reach(tensor: &Tensor) -> usize {
    let layout = tensor.layout();
    let mut last = layout.start_offset();
    for (&dim, &stride) in std::iter::zip(layout.dims(), layout.stride()) {
        let Some(steps) = dim.checked_sub(1) else {
            return 0;
        };
        last = last.saturating_add(steps.saturating_mul(stride));
    }
    last.saturating_add(1)
}
