//! The tensors that are rotated, and the copy that is the yardstick.

use std::hint::black_box;
use std::sync::Mutex;

use candle_core::utils::barrier_pool;
use candle_core::{DType, Device, Result, Tensor};

use crate::timing::Call;

/// Several times any GPU's cache. On the CPU, q and k are as warm as a projection leaves them.
const GPU_WORKING_SET: usize = 512 << 20;
const MAX_GPU_BUFFERS: usize = 512;

/// q and k, with 32 and 8 heads.
#[derive(Clone, Copy)]
pub struct Shape {
    pub batch: usize,
    pub tokens: usize,
    pub head_dim: usize,
    pub dtype: DType,
}

impl Shape {
    pub fn bytes(&self) -> usize {
        self.batch * self.tokens * (32 + 8) * self.head_dim * self.dtype.size_in_bytes()
    }

    /// Token-major memory seen as `[batch, heads, tokens, head_dim]`, as a projection leaves it.
    pub fn projected(&self, device: &Device) -> Result<(Tensor, Tensor)> {
        let head = Tensor::rand(-1f32, 1.0, self.head_dim, device)?.to_dtype(self.dtype)?;
        let tensor = |heads: usize| {
            let shape = (self.batch, self.tokens, heads, self.head_dim);
            head.broadcast_as(shape)?.contiguous()?.transpose(1, 2)
        };
        Ok((tensor(32)?, tensor(8)?))
    }
}

/// Calls `call` on inputs from `make`. On a GPU it takes turns among enough to defeat the cache.
pub fn cycling<Input: 'static, Output>(
    bytes: usize,
    device: &Device,
    make: impl Fn() -> Result<Input>,
    call: impl Fn(&Input) -> Result<Output> + 'static,
) -> Result<Call> {
    let count = if device.is_cpu() {
        1
    } else {
        GPU_WORKING_SET.div_ceil(bytes).min(MAX_GPU_BUFFERS)
    };
    let inputs = (0..count).map(|_| make()).collect::<Result<Vec<_>>>()?;
    let mut next = 0;
    Ok(Box::new(move || {
        next = if next + 1 == count { 0 } else { next + 1 };
        black_box(call(&inputs[next])?);
        Ok(())
    }))
}

/// Ways to copy `bytes` between buffers that are already mapped. The fastest is the yardstick.
pub fn copies(bytes: usize, device: &Device) -> Result<Vec<Call>> {
    if !device.is_cpu() {
        let make = || Tensor::zeros(bytes, DType::U8, device);
        return Ok(vec![cycling(bytes, device, make, Tensor::copy)?]);
    }
    let (from, mut to) = (vec![1u8; bytes], vec![2u8; bytes]);
    let serial = move || {
        black_box(&mut to).copy_from_slice(&from);
        Ok(())
    };
    let threads = barrier_pool().n_workers() + 1;
    let share = |_| Mutex::new((vec![1u8; bytes / threads], vec![2u8; bytes / threads]));
    let shares: Vec<_> = (0..threads).map(share).collect();
    let parallel = move || {
        barrier_pool().execute(|thread| {
            let (from, to) = &mut *shares[thread].lock().unwrap();
            black_box(to).copy_from_slice(from);
        });
        Ok(())
    };
    Ok(vec![Box::new(serial), Box::new(parallel)])
}
