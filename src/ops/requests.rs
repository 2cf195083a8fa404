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

use super::error::{refusal, refuse};
use super::lock::borrow;
use super::output::Output;
use super::storage::{BUFFERS, Buffers, Held};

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
    /// A bit for each buffer that is written.
    written: u16,
    /// A bit for each owner whose storage several tensors view.
    shared: u16,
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
        const { assert!(BUFFERS <= u16::BITS as usize) };
        Self {
            tensors: [None; BUFFERS],
            new: [const { None }; BUFFERS],
            owner: std::array::from_fn(|buffer| buffer),
            written: 0,
            shared: 0,
            locks: [None; BUFFERS],
            lock_count: 0,
            timeout: FIRST_TIMEOUT,
        }
    }

    #[inline(always)]
    pub fn read(&mut self, buffer: usize, tensor: &'a Tensor) {
        self.tensors[buffer] = Some(tensor);
    }

    #[inline(always)]
    pub fn write(&mut self, buffer: usize, tensor: &'a Tensor) {
        self.tensors[buffer] = Some(tensor);
        self.written |= 1 << buffer;
    }

    /// Writes to the very tensor that the earlier buffer `source` reads.
    #[inline(always)]
    pub fn overwrite(&mut self, buffer: usize, source: usize) {
        self.reread(buffer, source);
        self.written |= 1 << source;
    }

    /// Reads the very tensor that the earlier buffer `other` does.
    #[inline(always)]
    pub fn reread(&mut self, buffer: usize, other: usize) {
        self.owner[buffer] = self.owner[other];
    }

    #[inline(always)]
    pub fn fill(&mut self, buffer: usize, output: &'a mut Output) {
        self.new[buffer] = Some(output.unwritten());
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
        for buffer in 0..BUFFERS {
            if let Some(tensor) = self.tensors[buffer]
                && !self.is_borrowed(buffer, tensor)
            {
                self.find_lock(buffer, tensor);
            }
        }
        loop {
            match self.borrow_from(0, &[None; BUFFERS], work) {
                Ok(outcome) => return outcome,
                Err(missed) => self.wait_for(missed),
            }
        }
    }

    fn writes(&self, buffer: usize) -> bool {
        self.written & 1 << buffer != 0
    }

    fn is_borrowed(&self, buffer: usize, tensor: &Tensor) -> bool {
        self.owner[buffer] == buffer && !self.writes(buffer) && tensor.device().is_cpu()
    }

    fn locks(&self) -> impl Iterator<Item = Lock<'a>> {
        self.locks[..self.lock_count].iter().flatten().copied()
    }

    /// Lets `buffer`, and those that reread it, use the storage that `owner` holds.
    #[inline(never)]
    fn share(&mut self, buffer: usize, owner: usize) {
        for other in self.owner.iter_mut().filter(|other| **other == buffer) {
            *other = owner;
        }
        self.shared |= 1 << owner;
        self.written |= u16::from(self.writes(buffer)) << owner;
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
        self.locks.copy_within(place..self.lock_count, place + 1);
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

    /// Borrows the buffers from `first` on, and goes on inside the last of them.
    fn borrow_from(&mut self, first: usize, borrowed: &Borrowed, work: Work) -> Attempt<'a> {
        for buffer in first..BUFFERS {
            let Some(tensor) = self.tensors[buffer].filter(|x| self.is_borrowed(buffer, x)) else {
                continue;
            };
            let inside = borrow(tensor, |storage| {
                let address = std::ptr::from_ref(storage).addr();
                let written = self.locks().find(|lock| lock.address == address);
                if let Some(lock) = written {
                    // This borrow must end, or the write lock could never be taken.
                    self.share(buffer, lock.owner);
                    return None;
                }
                let mut borrowed = *borrowed;
                borrowed[buffer] = Some(storage);
                Some(self.borrow_from(buffer + 1, &borrowed, work))
            });
            match inside {
                Some(Some(attempt)) => return attempt,
                Some(None) => {}
                None => {
                    return Ok(Err(refusal(format_args!(
                        "rope: a CPU tensor must have CPU storage"
                    ))));
                }
            }
        }
        self.take_locks(borrowed, work)
    }

    #[inline(never)]
    fn take_locks(&mut self, borrowed: &Borrowed, work: Work) -> Attempt<'a> {
        let mut buffers = Buffers::new(self.owner, self.shared, borrowed);
        for lock in self.locks() {
            let held = match self.writes(lock.owner) {
                true => lock.lock.try_write_for(self.timeout).map(Held::Write),
                false => (lock.lock.try_read_recursive_for(self.timeout)).map(Held::Read),
            };
            buffers.held[lock.owner] = Some(held.ok_or(lock)?);
        }
        for (buffer, new) in self.new.iter_mut().enumerate() {
            if let Some(storage) = new {
                buffers.held[buffer] = Some(Held::New(storage));
            } else if let Some(tensor) = self.tensors[buffer]
                && let Err(error) = buffers.check(buffer, tensor)
            {
                return Ok(Err(error));
            }
        }
        Ok(work(&mut buffers))
    }

    /// Whoever had that lock may have wanted one of ours, and finishes before we try again.
    #[cold]
    fn wait_for(&mut self, missed: Lock) {
        match self.writes(missed.owner) {
            true => drop(missed.lock.write()),
            false => drop(missed.lock.read_recursive()),
        }
        self.timeout = (self.timeout * TIMEOUT_GROWTH).min(MAX_TIMEOUT);
    }
}
