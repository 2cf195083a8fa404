//! Keeps compiled kernels for the life of the process.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, DefaultHasher, Hash};

use candle_core::Result;
use parking_lot::{Mutex, RwLock};

/// A map that only grows. It holds a few kernels for each GPU.
pub(in crate::ops) struct Cache<K, V: 'static> {
    values: RwLock<HashMap<K, &'static V, BuildHasherDefault<DefaultHasher>>>,
    /// Held while a value is made, so that each is made once, and finding another does not wait.
    growing: Mutex<()>,
}

impl<K: Eq + Hash, V> Cache<K, V> {
    pub const fn new() -> Self {
        Self {
            values: RwLock::new(HashMap::with_hasher(BuildHasherDefault::new())),
            growing: Mutex::new(()),
        }
    }

    /// The value of `key`, from `make` if it is new. A failure is not kept.
    pub fn get(&self, key: K, make: impl FnOnce() -> Result<V>) -> Result<&'static V> {
        let known = || self.values.read().get(&key).copied();
        if let Some(value) = known() {
            return Ok(value);
        }
        let _growing = self.growing.lock();
        if let Some(value) = known() {
            return Ok(value);
        }
        let value = Box::leak(Box::new(make()?));
        self.values.write().insert(key, value);
        Ok(value)
    }

    /// The first answer that `look` gives for an entry.
    pub fn find<T>(&self, look: impl Fn(&K, &'static V) -> Option<T>) -> Option<T> {
        let values = self.values.read();
        values.iter().find_map(|(key, value)| look(key, value))
    }
}
