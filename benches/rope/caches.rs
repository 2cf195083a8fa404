//! Rotating k into a cache of another dtype, against a cache of its own dtype.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::{Destination, Operand, Pairing, RopeConfig, RopeParameters, RotaryEmbedding};

use crate::row::{Row, Times, label};
use crate::timing::Call;
use crate::workload::cycling;

const HEADS: usize = 8;
const HEAD_DIM: usize = 128;
const CACHE_TOKENS: usize = 2000;
const BLOCK_SIZE: usize = 16;

#[derive(Clone, Copy)]
pub struct Conversion {
    dtype: DType,
    cache_dtype: DType,
    /// Whether the cache is vLLM's, with packed keys, and not `[1, heads, tokens, head_dim]`.
    is_packed: bool,
    tokens: usize,
}

impl Row for Conversion {
    fn label(&self) -> String {
        let cache = if self.is_packed {
            "packed pages"
        } else {
            "cache"
        };
        let call = format!("k into {} {cache}", self.cache_dtype.as_str());
        label(&call, self.dtype, Pairing::HalfSplit, self.tokens)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        let cache_dtype = self.dtype;
        let peer = Self {
            cache_dtype,
            ..*self
        }
        .ours(device)?;
        Times::of(
            self.ours(device)?,
            ("into its own dtype", peer),
            self.bytes(),
            device,
        )
    }
}

impl Conversion {
    pub fn all() -> Vec<Self> {
        use DType::{BF16, F8E4M3, F16, F32};
        let mut rows = Vec::new();
        for (dtype, cache_dtype) in [
            (F32, F16),
            (F32, BF16),
            (F32, F8E4M3),
            (BF16, F16),
            (BF16, F8E4M3),
        ] {
            for (is_packed, tokens) in [(false, 1), (false, 512), (true, 512)] {
                rows.push(Self {
                    dtype,
                    cache_dtype,
                    is_packed,
                    tokens,
                });
            }
        }
        rows
    }

    fn ours(&self, device: &Device) -> Result<Call> {
        let Self {
            dtype,
            cache_dtype,
            is_packed,
            tokens,
        } = *self;
        let config = RopeConfig::new(HEAD_DIM, RopeParameters::default())?;
        let rotation = RotaryEmbedding::new(&config, device)?.at(0..tokens)?;
        // Made on the CPU, since Candle has few fp8 kernels for GPUs.
        let ones =
            |dims: &[usize]| Tensor::ones(dims, cache_dtype, &Device::Cpu)?.to_device(device);
        let (blocks, x) = (CACHE_TOKENS / BLOCK_SIZE, 16 / cache_dtype.size_in_bytes());
        let cache = match is_packed {
            true => {
                ones(&[blocks, HEADS, HEAD_DIM / x, BLOCK_SIZE, x])?.permute((0, 3, 1, 2, 4))?
            }
            false => ones(&[1, HEADS, CACHE_TOKENS, HEAD_DIM])?.narrow(2, 0, tokens)?,
        };
        let slots = Tensor::from_iter(0..tokens as u32, device)?;
        let project = || {
            let k = Tensor::rand(-1f32, 1.0, (1, tokens, HEADS, HEAD_DIM), device)?;
            k.to_dtype(dtype)?.transpose(1, 2)
        };
        cycling(self.bytes(), device, project, move |k| {
            let destination = match is_packed {
                true => Destination::paged(&cache, &slots),
                false => Destination::view(&cache),
            };
            rotation.run([Operand::rotated(k).to(match cache_dtype {
                DType::F8E4M3 => destination.with_scale(0.01),
                _ => destination,
            })])
        })
    }

    fn bytes(&self) -> usize {
        HEADS * self.tokens * HEAD_DIM * self.dtype.size_in_bytes()
    }
}
