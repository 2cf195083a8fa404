//! Locks the storage behind the tensors of one launch, in a way that cannot deadlock.
//!
//! 1. With nothing held, find the lock of each tensor that is written or is on a GPU.
//! 2. Borrow each other tensor, one inside the other, unless its address shows that it shares one of
//!    those storages. Such a read waits only for a writer that has its lock.
//! 3. Take the locks of step 1, with a timeout. If it runs out, release everything, wait for that
//!    one lock, and go back to step 2 with a longer timeout.
//!
//! An order of locking alone would not do, since Candle's own ops, such as `slice_set`, lock in
//! argument order.

use std::time::Duration;

use candle_core::{CpuStorage, Result, Storage, StorageRef, Tensor};
use parking_lot::RwLock;

use super::error::refuse;
use super::lock::borrow;
use super::output::Output;
use super::storage::{BUFFERS, BufferSet, Buffers, Held};

/// It grows with each attempt, so that it outlasts whoever has the lock.
const FIRST_TIMEOUT: Duration = Duration::from_micros(500);
const TIMEOUT_GROWTH: u32 = 4;
/// An op of Candle's that waits for our lock in turn is stalled for as long.
const MAX_TIMEOUT: Duration = Duration::from_secs(1);

/// What a launch needs of each buffer. Name the buffers, and then [`Self::lock`] them.
pub(super) struct Requests<'a> {
    tensors: [Option<&'a Tensor>; BUFFERS],
    new: [Option<&'a mut Storage>; BUFFERS],
    /// For each buffer, the buffer that holds its storage, which is often itself.
    owner: [usize; BUFFERS],
    /// The buffers that have a tensor, and those that have a new storage.
    named: BufferSet,
    filled: BufferSet,
    written: BufferSet,
    /// The buffers of step 2.
    to_borrow: BufferSet,
    /// The owners whose storage several tensors view.
    shared: BufferSet,
    /// The locks of step 1, in the first `lock_count` places and in the order of their addresses.
    locks: [Option<Lock<'a>>; BUFFERS],
    lock_count: usize,
    timeout: Duration,
}

#[derive(Clone, Copy)]
struct Lock<'a> {
    lock: &'a RwLock<Storage>,
    owner: usize,
    /// Where the `CpuStorage` inside it is, or 0 on a GPU. It is only ever compared.
    address: usize,
}

type Work<'w> = &'w mut dyn FnMut(&mut Buffers) -> Result<()>;
type Borrowed<'s> = [Option<&'s CpuStorage>; BUFFERS];

/// The work's result, or the lock whose timeout ran out before the work began.
type Attempt<'a> = std::result::Result<Result<()>, Lock<'a>>;

impl<'a> Requests<'a> {
    #[inline(always)]
    pub fn new() -> Self {
        Self {
            tensors: [None; BUFFERS],
            new: [const { None }; BUFFERS],
            owner: std::array::from_fn(|buffer| buffer),
            named: BufferSet::EMPTY,
            filled: BufferSet::EMPTY,
            written: BufferSet::EMPTY,
            to_borrow: BufferSet::EMPTY,
            shared: BufferSet::EMPTY,
            locks: [None; BUFFERS],
            lock_count: 0,
            timeout: FIRST_TIMEOUT,
        }
    }

    #[inline(always)]
    pub fn read(&mut self, buffer: usize, tensor: &'a Tensor) {
        self.tensors[buffer] = Some(tensor);
        self.named.insert(buffer);
    }

    #[inline(always)]
    pub fn write(&mut self, buffer: usize, tensor: &'a Tensor) {
        self.read(buffer, tensor);
        self.written.insert(buffer);
    }

    /// Writes to the very tensor that the earlier buffer `source` reads.
    #[inline(always)]
    pub fn overwrite(&mut self, buffer: usize, source: usize) {
        self.reread(buffer, source);
        self.written.insert(source);
    }

    /// Reads the very tensor that the earlier buffer `other` does.
    #[inline(always)]
    pub fn reread(&mut self, buffer: usize, other: usize) {
        self.owner[buffer] = self.owner[other];
    }

    #[inline(always)]
    pub fn fill(&mut self, buffer: usize, output: &'a mut Output) {
        self.new[buffer] = Some(output.unwritten());
        self.filled.insert(buffer);
    }

    /// Calls `work` once, with every storage locked and every tensor checked to lie inside its own.
    #[inline(always)]
    pub fn lock(&mut self, work: impl FnOnce(&mut Buffers) -> Result<()>) -> Result<()> {
        let mut work = Some(work);
        self.lock_and_run(&mut |buffers| match work.take() {
            Some(work) => work(buffers),
            None => refuse!("rope: a launch runs only once"),
        })
    }

    fn lock_and_run(&mut self, work: Work) -> Result<()> {
        for buffer in self.named {
            let tensor = self.tensor(buffer);
            match tensor.device().is_cpu() && !self.written.contains(buffer) {
                true => self.to_borrow.insert(buffer),
                false => self.find_lock(buffer, tensor),
            }
        }
        loop {
            match self.borrow_all(self.to_borrow, &[None; BUFFERS], work) {
                Ok(outcome) => return outcome,
                Err(missed) => self.wait_for(missed),
            }
        }
    }

    #[inline(always)]
    fn tensor(&self, buffer: usize) -> &'a Tensor {
        self.tensors[buffer].expect("a named buffer has a tensor")
    }

    fn locks(&self) -> impl Iterator<Item = Lock<'a>> {
        self.locks[..self.lock_count].iter().flatten().copied()
    }

    /// Lets `buffer`, and those that reread it, use the storage that `owner` holds.
    #[inline(never)]
    fn share(&mut self, buffer: usize, owner: usize) {
        for other in &mut self.owner {
            *other = if *other == buffer { owner } else { *other };
        }
        self.shared.insert(owner);
        if self.written.contains(buffer) {
            self.written.insert(owner);
        }
    }

    fn find_lock(&mut self, buffer: usize, tensor: &'a Tensor) {
        let (guard, _) = tensor.storage_and_layout();
        let lock = StorageRef::rwlock(&guard);
        let key = |lock: &RwLock<Storage>| std::ptr::from_ref(lock).addr();
        let place = self.locks().take_while(|x| key(x.lock) < key(lock)).count();
        if let Some(same) = self.locks[place].filter(|x| key(x.lock) == key(lock)) {
            return self.share(buffer, same.owner);
        }
        // With one order, calls of this op that write the same tensors never wait in a circle.
        if place < self.lock_count {
            self.locks.copy_within(place..self.lock_count, place + 1);
        }
        self.lock_count += 1;
        self.locks[place] = Some(Lock {
            lock,
            owner: buffer,
            address: match &*guard {
                Storage::Cpu(storage) => std::ptr::from_ref(storage).addr(),
                _ => 0,
            },
        });
    }

    /// Borrows the buffers that are `left`, and goes on inside the last of them.
    fn borrow_all(&mut self, mut left: BufferSet, borrowed: &Borrowed, work: Work) -> Attempt<'a> {
        while let Some(buffer) = left.next() {
            let inside = borrow(self.tensor(buffer), |storage| {
                let address = std::ptr::from_ref(storage).addr();
                let written = self.locks().find(|lock| lock.address == address);
                if let Some(lock) = written {
                    // This borrow must end, or the write lock could never be taken.
                    self.share(buffer, lock.owner);
                    return None;
                }
                let mut borrowed = *borrowed;
                borrowed[buffer] = Some(storage);
                Some(self.borrow_all(left, &borrowed, work))
            });
            if let Some(Some(attempt)) = inside {
                return attempt;
            }
        }
        self.take_locks(borrowed, work)
    }

    #[inline(never)]
    fn take_locks(&mut self, borrowed: &Borrowed, work: Work) -> Attempt<'a> {
        let locks = &self.locks[..self.lock_count];
        let mut buffers = Buffers::new(&self.owner, borrowed, self.to_borrow, self.shared);
        for &lock in locks.iter().flatten() {
            let held = match self.written.contains(lock.owner) {
                true => lock.lock.try_write_for(self.timeout).map(Held::Write),
                false => (lock.lock.try_read_recursive_for(self.timeout)).map(Held::Read),
            };
            buffers.hold(lock.owner, held.ok_or(lock)?);
        }
        for buffer in self.named {
            if let Err(error) = buffers.check(buffer, self.tensor(buffer)) {
                return Ok(Err(error));
            }
        }
        // No attempt follows this one, so it can have them.
        for buffer in self.filled {
            if let Some(storage) = self.new[buffer].take() {
                buffers.hold(buffer, Held::New(storage));
            }
        }
        Ok(work(&mut buffers))
    }

    /// Whoever had that lock may have wanted one of ours, and finishes before we try again.
    #[cold]
    fn wait_for(&mut self, missed: Lock) {
        match self.written.contains(missed.owner) {
            true => drop(missed.lock.write()),
            false => drop(missed.lock.read_recursive()),
        }
        self.timeout = (self.timeout * TIMEOUT_GROWTH).min(MAX_TIMEOUT);
    }
}
