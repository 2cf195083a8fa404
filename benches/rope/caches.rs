//! Rotating k into a cache of another dtype, and moving the keys that a cache holds.

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::{
    Destination, HeadLayout, Operand, Pairing, RopeConfig, RopeParameters, RotaryEmbedding,
    SlotMapping,
};

use crate::row::{Row, Times, label};
use crate::timing::Call;
use crate::workload::cycling;

const HEADS: usize = 8;
const HEAD_DIM: usize = 128;
const CACHE_TOKENS: usize = 2000;
const BLOCK_SIZE: usize = 16;
const MOVED_KEYS: usize = 4096;
const FP8_SCALE: f32 = 0.01;

/// Against a cache of k's own dtype.
#[derive(Clone, Copy)]
pub struct Conversion {
    dtype: DType,
    cache_dtype: DType,
    /// Whether the cache is vLLM's, with packed keys, and not `[1, heads, tokens, head_dim]`.
    is_packed: bool,
    /// Whether k is contiguous, and not a transposed view of a projection.
    is_contiguous: bool,
    tokens: usize,
}

impl Row for Conversion {
    fn label(&self) -> String {
        let cache = match (self.is_packed, self.is_contiguous) {
            (true, _) => "packed pages",
            (false, true) => "cache, contiguous",
            (false, false) => "cache",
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
            for (is_packed, is_contiguous, tokens) in [
                (false, false, 1),
                (false, false, 512),
                (false, true, 512),
                (true, false, 512),
            ] {
                rows.push(Self {
                    dtype,
                    cache_dtype,
                    is_packed,
                    is_contiguous,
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
            is_contiguous,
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
            let k = k.to_dtype(dtype)?.transpose(1, 2)?;
            if is_contiguous { k.contiguous() } else { Ok(k) }
        };
        cycling(self.bytes(), device, project, move |k| {
            let destination = match is_packed {
                true => Destination::paged(&cache, &slots),
                false => Destination::view(&cache),
            };
            rotation.run([Operand::rotated(k).to(match cache_dtype {
                DType::F8E4M3 => destination.with_scale(FP8_SCALE),
                _ => destination,
            })])
        })
    }

    fn bytes(&self) -> usize {
        HEADS * self.tokens * HEAD_DIM * self.dtype.size_in_bytes()
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Slots {
    /// Whole blocks in no order, of `[blocks, block_size, heads, head_dim]`.
    Blocks,
    /// The same cache, where no two tokens are neighbours.
    Scattered,
    /// Whole blocks in no order, of vLLM's packed keys.
    Packed,
}

/// A move by slots, against a move in place of as many contiguous keys, in bf16 for an fp8 cache.
#[derive(Clone, Copy)]
pub struct Move {
    slots: Slots,
    dtype: DType,
}

impl Row for Move {
    fn label(&self) -> String {
        let call = match self.slots {
            Slots::Blocks => "move by slots",
            Slots::Scattered => "move by slots, scattered",
            Slots::Packed => "move by slots, packed pages",
        };
        label(call, self.dtype, Pairing::HalfSplit, MOVED_KEYS)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        let Self { slots, dtype } = *self;
        let config = RopeConfig::new(HEAD_DIM, RopeParameters::default())?;
        let shift = RotaryEmbedding::new(&config, device)?.shift(-64)?;
        let shift = shift.with_layout(HeadLayout::TokensFirst);
        let bytes = MOVED_KEYS * HEADS * HEAD_DIM * dtype.size_in_bytes();
        let keys =
            |dims: &[usize], dtype| Tensor::ones(dims, dtype, &Device::Cpu)?.to_device(device);

        let (blocks, x) = (MOVED_KEYS / BLOCK_SIZE, 16 / dtype.size_in_bytes());
        let cache = || match slots {
            Slots::Packed => {
                keys(&[blocks, HEADS, HEAD_DIM / x, BLOCK_SIZE, x], dtype)?.permute((0, 3, 1, 2, 4))
            }
            _ => keys(&[blocks, BLOCK_SIZE, HEADS, HEAD_DIM], dtype),
        };
        let run = if slots == Slots::Scattered {
            1
        } else {
            BLOCK_SIZE
        };
        let slot = |token| (token / run * 37 * run % MOVED_KEYS + token % run) as i64;
        let mapping = SlotMapping::new(&Vec::from_iter((0..MOVED_KEYS).map(slot)), device)?;
        let by_slots = shift.clone();
        let ours = cycling(bytes, device, cache, move |cache| {
            let keys = Destination::mapped(cache, &mapping);
            by_slots.apply_in_cache(match dtype {
                DType::F8E4M3 => keys.with_scale(FP8_SCALE),
                _ => keys,
            })
        })?;

        let (peer_name, float) = match dtype {
            DType::F8E4M3 => ("in place, bf16", DType::BF16),
            _ => ("in place", dtype),
        };
        let plain = || keys(&[MOVED_KEYS, HEADS, HEAD_DIM], float);
        let peer = cycling(bytes, device, plain, move |keys| {
            shift.apply_one_in_place(keys)
        })?;
        Times::of(ours, (peer_name, peer), bytes, device)
    }
}

impl Move {
    pub fn all() -> Vec<Self> {
        let dtypes = [DType::F32, DType::BF16, DType::F8E4M3];
        let rows = |slots| dtypes.map(|dtype| Self { slots, dtype });
        [Slots::Blocks, Slots::Scattered, Slots::Packed]
            .map(rows)
            .concat()
    }
}
