//! One layer's keys and values, in buffers that the rotation can write into.

use candle_core::{DType, Device, Result, Tensor};

/// Enough for a short conversation, so that most runs allocate once.
const MIN_CAPACITY: usize = 512;

pub struct KvCache {
    /// Both are `[1, kv_heads, capacity, head_dim]`.
    pub keys: Tensor,
    pub values: Tensor,
    len: usize,
}

impl KvCache {
    pub fn new(kv_heads: usize, head_dim: usize, dtype: DType, device: &Device) -> Result<Self> {
        let buffer = || Tensor::zeros((1, kv_heads, MIN_CAPACITY, head_dim), dtype, device);
        Ok(Self {
            keys: buffer()?,
            values: buffer()?,
            len: 0,
        })
    }

    pub fn head_dim(&self) -> Result<usize> {
        self.keys.dim(3)
    }

    /// Makes room for more tokens, and returns the row from which the caller has to write them.
    pub fn grow(&mut self, tokens: usize) -> Result<usize> {
        let (start, capacity) = (self.len, self.keys.dim(2)?);
        self.len += tokens;
        if self.len > capacity {
            let extra = self.len.next_power_of_two() - capacity;
            self.keys = self.keys.pad_with_zeros(2, 0, extra)?;
            self.values = self.values.pad_with_zeros(2, 0, extra)?;
        }
        Ok(start)
    }

    /// The keys and values of all tokens so far.
    pub fn filled(&self) -> Result<(Tensor, Tensor)> {
        let filled = |buffer: &Tensor| buffer.narrow(2, 0, self.len);
        Ok((filled(&self.keys)?, filled(&self.values)?))
    }
}
