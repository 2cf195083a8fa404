//! Keeps compiled kernels for the life of the process.

use std::sync::{Mutex, OnceLock, PoisonError};

use candle_core::Result;

/// A map that only grows, so that finding a key takes no lock. It holds a few kernels for each GPU.
pub(in crate::ops) struct Cache<K, V> {
    first: Link<K, V>,
    /// Held while a value is made, so that each is made once.
    growing: Mutex<()>,
}

type Link<K, V> = OnceLock<Box<Entry<K, V>>>;

struct Entry<K, V> {
    key: K,
    value: V,
    next: Link<K, V>,
}

impl<K: PartialEq, V> Cache<K, V> {
    pub const fn new() -> Self {
        Self {
            first: OnceLock::new(),
            growing: Mutex::new(()),
        }
    }

    /// The value of `key`, from `make` if it is new. A failure is not kept.
    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<&V> {
        if let Some(entry) = self.link(&key).get().filter(|entry| entry.key == key) {
            return Ok(&entry.value);
        }
        let _growing = self.growing.lock().unwrap_or_else(PoisonError::into_inner);
        let link = self.link(&key);
        if let Some(entry) = link.get() {
            return Ok(&entry.value);
        }
        let (value, next) = (make()?, OnceLock::new());
        let entry = link.get_or_init(|| Box::new(Entry { key, value, next }));
        Ok(&entry.value)
    }

    /// The link that holds `key`, or else the empty one at the end, which another thread may fill.
    fn link(&self, key: &K) -> &Link<K, V> {
        let mut link = &self.first;
        while let Some(entry) = link.get().filter(|entry| entry.key != *key) {
            link = &entry.next;
        }
        link
    }
}
