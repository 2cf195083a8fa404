//! The storage behind the tensors of one launch, while it is locked.

use std::mem::ManuallyDrop;
use std::ops::Deref;

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, DType, Result, Storage, StorageMutRef, StorageRef, Tensor};

use super::cpu;
use super::error::refuse;

/// The most buffers that a launch has.
pub(super) const BUFFERS: usize = super::plan::buffer::COUNT;

/// Some buffers, by number. A call uses few of them, and its loops visit only those.
#[derive(Clone, Copy)]
pub(super) struct BufferSet(u16);

impl BufferSet {
    pub const EMPTY: Self = {
        assert!(BUFFERS <= u16::BITS as usize);
        Self(0)
    };

    #[inline(always)]
    pub fn insert(&mut self, buffer: usize) {
        self.0 |= 1 << buffer;
    }

    #[inline(always)]
    pub fn contains(self, buffer: usize) -> bool {
        self.0 & (1 << buffer) != 0
    }
}

impl Iterator for BufferSet {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        let first = (self.0 != 0).then_some(self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(first)
    }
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
    pub held: ManuallyDrop<[Option<Held<'a>>; BUFFERS]>,
    /// By owner, each CPU storage that is only read.
    pub borrowed: &'a [Option<&'a CpuStorage>; BUFFERS],
    /// For each buffer, the buffer under which its storage is found. One that is not in use has none.
    pub owner: &'a [usize; BUFFERS],
    /// No other owner has anything in `held` or in `borrowed`.
    pub in_use: BufferSet,
    /// The owners in `held` whose storage several tensors view.
    shared: BufferSet,
}

impl Drop for Buffers<'_> {
    #[inline]
    fn drop(&mut self) {
        self.in_use.for_each(|owner| self.held[owner] = None);
    }
}

impl<'a> Buffers<'a> {
    #[inline(always)]
    pub fn new(
        owner: &'a [usize; BUFFERS],
        borrowed: &'a [Option<&'a CpuStorage>; BUFFERS],
        in_use: BufferSet,
        shared: BufferSet,
    ) -> Self {
        Self {
            held: ManuallyDrop::new([const { None }; BUFFERS]),
            borrowed,
            owner,
            in_use,
            shared,
        }
    }

    #[inline(always)]
    pub fn hold(&mut self, owner: usize, held: Held<'a>) {
        self.held[owner] = Some(held);
        self.in_use.insert(owner);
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
        self.shared.contains(owner) || (cfg!(feature = "metal") && is_on_metal())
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
