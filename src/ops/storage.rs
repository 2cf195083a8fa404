//! Locks and tells apart the storage behind the tensors of one launch.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::time::Duration;

use candle_core::{Result, Storage, StorageMutRef, StorageRef, Tensor};
use parking_lot::RwLock;

use super::cpu;
use super::error::refuse;
use super::lock::{lock_of, lock_to_write};
use super::output::Output;

/// The most buffers that a launch has.
pub(super) const BUFFERS: usize = super::plan::buffer::COUNT;

/// How long a call that holds a lock waits for another. It grows with each attempt, so that it
/// outlasts whoever has that one.
const FIRST_PATIENCE: Duration = Duration::from_micros(500);
const PATIENCE_GROWTH: u32 = 4;
/// An op of Candle's that waits for our lock in turn is stalled for as long.
const MAX_PATIENCE: Duration = Duration::from_secs(1);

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
///
/// Name each buffer with [`Self::read`], [`Self::write`] or [`Self::fill`], and then [`Self::lock`].
pub(super) struct Buffers<'a> {
    /// Each distinct storage, in the first `count` places.
    pub held: ManuallyDrop<[Option<Held<'a>>; BUFFERS]>,
    /// For each buffer, where in `held` its storage is. That place is empty if it is not in use.
    pub owner: [usize; BUFFERS],
    count: usize,
    /// For each place in `held`, unless its storage is new.
    requests: [Option<Request<'a>>; BUFFERS],
}

/// What the tensors that view one storage need of it.
#[derive(Clone, Copy)]
struct Request<'a> {
    lock: &'a RwLock<Storage>,
    /// The one that reaches furthest. All have its dtype.
    tensor: &'a Tensor,
    len: usize,
    writes: bool,
    /// Whether it was asked for more than once.
    is_shared: bool,
}

impl Drop for Buffers<'_> {
    #[inline]
    fn drop(&mut self) {
        self.held[..self.count].fill_with(|| None);
    }
}

impl<'a> Buffers<'a> {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            held: ManuallyDrop::new([const { None }; BUFFERS]),
            owner: [BUFFERS - 1; BUFFERS],
            count: 0,
            requests: [None; BUFFERS],
        }
    }

    #[inline(always)]
    pub fn read(&mut self, buffer: usize, tensor: &'a Tensor) {
        self.request(buffer, tensor, false)
    }

    #[inline(always)]
    pub fn write(&mut self, buffer: usize, tensor: &'a Tensor) {
        self.request(buffer, tensor, true)
    }

    /// Writes to the very tensor that is named as `source`.
    #[inline(always)]
    pub fn overwrite(&mut self, buffer: usize, source: usize) {
        self.owner[buffer] = self.owner[source];
        if let Some(request) = &mut self.requests[self.owner[source]] {
            request.writes = true;
        }
    }

    /// Reads the very tensor that is named as `other`.
    #[inline(always)]
    pub fn reread(&mut self, buffer: usize, other: usize) {
        self.owner[buffer] = self.owner[other];
    }

    #[inline(always)]
    pub fn fill(&mut self, buffer: usize, output: &'a mut Output) {
        let storage = output.unwritten();
        (self.owner[buffer], self.held[self.count]) = (self.count, Some(Held::New(storage)));
        self.count += 1;
    }

    fn request(&mut self, buffer: usize, tensor: &'a Tensor, writes: bool) {
        let lock = match writes {
            true => lock_to_write(tensor),
            false => lock_of(tensor),
        };
        let len = reach(tensor);
        for (place, request) in self.requests[..self.count].iter_mut().enumerate() {
            if let Some(request) = request.as_mut().filter(|r| std::ptr::eq(r.lock, lock)) {
                if len > request.len {
                    (request.tensor, request.len) = (tensor, len);
                }
                request.writes |= writes;
                request.is_shared = true;
                self.owner[buffer] = place;
                return;
            }
        }
        self.requests[self.count] = Some(Request {
            lock,
            tensor,
            len,
            writes,
            is_shared: false,
        });
        self.owner[buffer] = self.count;
        self.count += 1;
    }

    /// Locks every storage, and checks that each tensor lies inside its own.
    ///
    /// Reads pass a waiting writer, as Candle's own do. The writer may be waiting for this very
    /// thread, which holds a matmul's inputs while rayon gives it other tasks.
    #[inline(always)]
    pub fn lock(&mut self) -> Result<()> {
        for place in 0..self.count {
            let Some(Request { lock, writes, .. }) = self.requests[place] else {
                continue;
            };
            self.held[place] = match writes {
                true => lock.try_write().map(Held::Write),
                false => lock.try_read_recursive().map(Held::Read),
            };
            if self.held[place].is_none() {
                self.wait_for_locks();
                break;
            }
        }
        for (request, held) in std::iter::zip(&self.requests[..self.count], &*self.held) {
            if let (Some(request), Some(held)) = (request, held) {
                request.check(held)?;
            }
        }
        Ok(())
    }

    /// While this holds a lock it waits for another only so long, and then lets go of all, so it
    /// cannot be part of a deadlock. An order of locking alone would not do: Candle's own ops, such
    /// as `slice_set`, lock in argument order.
    #[cold]
    fn wait_for_locks(&mut self) {
        let requests = self.requests.iter().enumerate();
        let mut order: Vec<_> = requests
            .filter_map(|(place, r)| Some((place, (*r)?)))
            .collect();
        // With one order, calls of this op never wait for each other in a circle.
        order.sort_unstable_by_key(|(_, request)| std::ptr::from_ref(request.lock));
        let mut patience = FIRST_PATIENCE;
        let mut missed: Option<Request> = None;
        loop {
            order.iter().for_each(|(place, _)| self.held[*place] = None);
            // Whoever had that lock may want one of ours, and finishes before we try again.
            drop(missed.map(|request| request.wait(None)));
            let mut attempts = order.iter().enumerate();
            missed = attempts.find_map(|(i, &(place, request))| {
                self.held[place] = request.wait((i > 0).then_some(patience));
                self.held[place].is_none().then_some(request)
            });
            if missed.is_none() {
                return;
            }
            patience = (patience * PATIENCE_GROWTH).min(MAX_PATIENCE);
        }
    }

    #[inline]
    pub fn get(&self, buffer: usize) -> Result<&Storage> {
        match &self.held[self.owner[buffer]] {
            Some(held) => Ok(held),
            None => refuse!("rope: buffer {buffer} is not in use"),
        }
    }

    /// False only if no other tensor of the launch is in the memory of `buffer`.
    #[inline]
    pub fn may_have_neighbours(&self, buffer: usize) -> bool {
        let request = self.requests[self.owner[buffer]].as_ref();
        request.is_some_and(|r| {
            r.is_shared || (cfg!(feature = "metal") && r.tensor.device().is_metal())
        })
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
    let [a, b] = [a, b].map(|tensor| identity(&lock_of(tensor).read_recursive()));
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

impl<'a> Request<'a> {
    /// Takes the lock, unless `patience` runs out first.
    fn wait(&self, patience: Option<Duration>) -> Option<Held<'a>> {
        match (patience, self.writes) {
            (None, true) => Some(Held::Write(self.lock.write())),
            (None, false) => Some(Held::Read(self.lock.read_recursive())),
            (Some(time), true) => self.lock.try_write_for(time).map(Held::Write),
            (Some(time), false) => self.lock.try_read_recursive_for(time).map(Held::Read),
        }
    }

    /// Kernels trust a tensor's dtype and shape, and safe Candle code can make either one false.
    #[inline(always)]
    fn check(&self, storage: &Storage) -> Result<()> {
        let (tensor, dtype) = (self.tensor, storage.dtype());
        if dtype != tensor.dtype() {
            refuse!(
                "rope: a {:?} tensor must have storage of that dtype, got {dtype:?}",
                tensor.dtype()
            )
        }
        let len = match storage {
            Storage::Cpu(storage) => cpu::len(storage),
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => super::cuda_memory::len(storage),
            #[cfg(feature = "metal")]
            Storage::Metal(storage) => storage.buffer().length() / dtype.size_in_bytes(),
            _ => return super::missing_back_end(tensor.device()),
        };
        if self.len > len {
            refuse!(
                "rope: a tensor must lie inside its storage of {len} elements, got {:?}",
                tensor.layout()
            )
        }
        Ok(())
    }
}
