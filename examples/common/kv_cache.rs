//! One layer's keys and values, in buffers that the rotation can write into.

use candle_core::{Result, Tensor};

/// Enough for a short conversation, so that most runs allocate once.
const MIN_CAPACITY: usize = 512;

pub struct KvCache {
    /// Both are `[1, kv_heads, capacity, head_dim]`.
    keys: Tensor,
    values: Tensor,
    len: usize,
}

impl KvCache {
    /// An empty cache with the dtype and device of `like`.
    pub fn new(kv_heads: usize, head_dim: usize, like: &Tensor) -> Result<Self> {
        let shape = (1, kv_heads, MIN_CAPACITY, head_dim);
        let buffer = || Tensor::zeros(shape, like.dtype(), like.device());
        Ok(Self {
            keys: buffer()?,
            values: buffer()?,
            len: 0,
        })
    }

    /// Stores the values of new tokens, and returns the slot into which their keys must be written.
    pub fn append(&mut self, values: &Tensor) -> Result<Tensor> {
        let (start, tokens) = (self.len, values.dim(2)?);
        self.len += tokens;
        let capacity = self.keys.dim(2)?;
        if self.len > capacity {
            let extra = self.len.next_power_of_two() - capacity;
            self.keys = self.keys.pad_with_zeros(2, 0, extra)?;
            self.values = self.values.pad_with_zeros(2, 0, extra)?;
        }
        self.values.slice_set(&values.contiguous()?, 2, start)?;
        self.keys.narrow(2, start, tokens)
    }

    pub fn keys(&self) -> Result<Tensor> {
        self.keys.narrow(2, 0, self.len)
    }

    pub fn values(&self) -> Result<Tensor> {
        self.values.narrow(2, 0, self.len)
    }
}
