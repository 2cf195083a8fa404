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

/// Cosines and sines for candle-nn, in the dtype of q. Their values do not affect its time.
pub fn tables(
    tokens: usize,
    head_dim: usize,
    dtype: DType,
    device: &Device,
) -> Result<(Tensor, Tensor)> {
    let angles = Tensor::rand(0f32, 6.0, (tokens, head_dim / 2), device)?;
    Ok((
        angles.cos()?.to_dtype(dtype)?,
        angles.sin()?.to_dtype(dtype)?,
    ))
}

/// Ways to copy `bytes` between buffers that are already mapped. The fastest is the yardstick.
pub fn copies(bytes: usize, device: &Device) -> Result<Vec<Call>> {
    let zeros = || Tensor::zeros(bytes, DType::U8, device);
    match device {
        Device::Cpu => {}
        // A real copy, into memory from the pool. `slice_set` would run a slower kernel.
        Device::Cuda(_) => return Ok(vec![cycling(bytes, device, zeros, Tensor::copy)?]),
        // Here `Tensor::copy` only shares the buffer, and `slice_set` is a blit.
        Device::Metal(_) => {
            let blit = |(from, to): &(Tensor, Tensor)| to.slice_set(from, 0, 0);
            return Ok(vec![cycling(
                bytes,
                device,
                || Ok((zeros()?, zeros()?)),
                blit,
            )?]);
        }
    }
    let mut whole = Memcpy::new(bytes);
    let serial = move || {
        whole.run();
        Ok(())
    };
    let threads = barrier_pool().n_workers() + 1;
    let share = |_| Mutex::new(Memcpy::new(bytes / threads));
    let shares: Vec<_> = (0..threads).map(share).collect();
    let parallel = move || {
        barrier_pool().execute(|thread| shares[thread].lock().unwrap().run());
        Ok(())
    };
    Ok(vec![Box::new(serial), Box::new(parallel)])
}

/// A source and a destination that each begin on a page.
///
/// Two vectors from `malloc` often begin 16 bytes apart within their pages. That slows `memcpy`, by
/// ten times or more on some of AMD's CPUs, and would flatter the op.
struct Memcpy {
    memory: Vec<u8>,
    bytes: usize,
}

impl Memcpy {
    const PAGE: usize = 4096;

    fn new(bytes: usize) -> Self {
        let memory = vec![1; 2 * bytes.next_multiple_of(Self::PAGE) + Self::PAGE];
        Self { memory, bytes }
    }

    fn run(&mut self) {
        let start = self.memory.as_ptr().align_offset(Self::PAGE);
        let apart = self.bytes.next_multiple_of(Self::PAGE);
        let (from, to) = self.memory[start..].split_at_mut(apart);
        black_box(&mut to[..self.bytes]).copy_from_slice(&from[..self.bytes]);
    }
}
