//! All that a layer does from the projections' outputs to rotated q and a filled KV cache.

use candle_core::{DType, Device, Result, Tensor};
use candle_nn::ops::rms_norm;
use candle_nn::rotary_emb::rope;
use candle_rope::{
    Destination, HeadLayout, HeadNorm, Operand, Pairing, RopeConfig, RopeParameters,
    RotaryEmbedding, Rotation,
};

use crate::row::{Row, Times, label};
use crate::timing::Call;
use crate::workload::{cycling, tables};

const EPS: f64 = 1e-6;
const CACHE_TOKENS: usize = 2000;
const OFFSET: usize = 100;
const BLOCK_SIZE: usize = 16;

#[derive(Clone, Copy)]
pub struct Model {
    /// Of q, k and v.
    heads: [usize; 3],
    head_dim: usize,
    has_norms: bool,
}

pub const QWEN3_8B: Model = Model {
    heads: [32, 8, 8],
    head_dim: 128,
    has_norms: true,
};
pub const SMOLLM2: Model = Model {
    heads: [9, 3, 3],
    head_dim: 64,
    has_norms: false,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Cache {
    /// `[1, heads, tokens, head_dim]`.
    Buffer,
    /// `[blocks, block_size, heads, head_dim]`.
    Pages,
    /// vLLM's packed keys and transposed values.
    PackedPages,
}

#[derive(Clone, Copy)]
pub struct Layer {
    pub model: Model,
    pub cache: Cache,
    pub dtype: DType,
    pub tokens: usize,
}

impl Row for Layer {
    fn label(&self) -> String {
        let call = match self.cache {
            Cache::Buffer => "before attention",
            Cache::Pages => "before attention, pages",
            Cache::PackedPages => "before attention, packed pages",
        };
        label(call, self.dtype, Pairing::HalfSplit, self.tokens)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        let peer = match self.cache {
            Cache::Buffer => ("candle-nn", self.candle_nn(device)?),
            _ => {
                let cache = Cache::Buffer;
                ("into a buffer", Self { cache, ..*self }.ours(device)?)
            }
        };
        Times::of(self.ours(device)?, peer, self.bytes(), device)
    }
}

impl Layer {
    pub fn all() -> Vec<Self> {
        let mut layers = Vec::new();
        for cache in [Cache::Buffer, Cache::Pages, Cache::PackedPages] {
            for dtype in [DType::F32, DType::BF16] {
                layers.extend([1, 512].map(|tokens| Self {
                    model: QWEN3_8B,
                    cache,
                    dtype,
                    tokens,
                }));
            }
        }
        layers
    }

    pub fn ours(&self, device: &Device) -> Result<Call> {
        let Self { model, tokens, .. } = *self;
        let config = RopeConfig::new(model.head_dim, RopeParameters::default())?;
        let rotation = RotaryEmbedding::new(&config, device)?.at(OFFSET..OFFSET + tokens)?;
        let norm = HeadNorm::rms(&self.weight(device)?, EPS)?;
        let norm = model.has_norms.then_some(norm);
        if self.cache != Cache::Buffer {
            return self.ours_paged(rotation.with_layout(HeadLayout::TokensFirst), norm, device);
        }
        let (keys, values) = (self.buffer(device)?, self.buffer(device)?);
        self.on_projections(device, move |[q, k, v]| {
            let (q, k, v) = (q.transpose(1, 2)?, k.transpose(1, 2)?, v.transpose(1, 2)?);
            rotation.run([
                rotated(&q, &norm),
                rotated(&k, &norm).to(Destination::view(&keys.narrow(2, OFFSET, tokens)?)),
                Operand::copied(&v).to(Destination::view(&values.narrow(2, OFFSET, tokens)?)),
            ])
        })
    }

    fn ours_paged(
        &self,
        rotation: Rotation,
        norm: Option<HeadNorm>,
        device: &Device,
    ) -> Result<Call> {
        let (blocks, heads, dim) = (
            CACHE_TOKENS / BLOCK_SIZE,
            self.model.heads[1],
            self.model.head_dim,
        );
        let x = 16 / self.dtype.size_in_bytes();
        let cache = |dims: &[usize]| Tensor::ones(dims, self.dtype, device);
        let (keys, values) = match self.cache {
            Cache::PackedPages => (
                cache(&[blocks, heads, dim / x, BLOCK_SIZE, x])?.permute((0, 3, 1, 2, 4))?,
                cache(&[blocks, heads, dim, BLOCK_SIZE])?.permute((0, 3, 1, 2))?,
            ),
            _ => {
                let dims = [blocks, BLOCK_SIZE, heads, dim];
                (cache(&dims)?, cache(&dims)?)
            }
        };
        // One request, whose blocks lie in no order.
        let slot =
            |token| (token / BLOCK_SIZE * 37 % blocks * BLOCK_SIZE + token % BLOCK_SIZE) as i64;
        let slots = Tensor::from_iter((OFFSET..OFFSET + self.tokens).map(slot), device)?;
        self.on_projections(device, move |[q, k, v]| {
            rotation.run([
                rotated(&q, &norm),
                rotated(&k, &norm).to(Destination::paged(&keys, &slots)),
                Operand::copied(&v).to(Destination::paged(&values, &slots)),
            ])
        })
    }

    /// The quickest way with candle-nn: its norm needs contiguous input, so it comes first.
    pub fn candle_nn(&self, device: &Device) -> Result<Call> {
        let (cos, sin) = tables(self.tokens, self.model.head_dim, self.dtype, device)?;
        let weight = self.model.has_norms.then_some(self.weight(device)?);
        let (keys, values) = (self.buffer(device)?, self.buffer(device)?);
        self.on_projections(device, move |[q, k, v]| {
            let rotated = |x: Tensor| {
                let x = match &weight {
                    Some(weight) => rms_norm(&x, weight, EPS as f32)?,
                    None => x,
                };
                rope(&x.transpose(1, 2)?.contiguous()?, &cos, &sin)
            };
            keys.slice_set(&rotated(k)?, 2, OFFSET)?;
            values.slice_set(&v.transpose(1, 2)?.contiguous()?, 2, OFFSET)?;
            rotated(q)
        })
    }

    /// Each call splits the projections' outputs into `[1, tokens, heads, head_dim]` for `step`.
    fn on_projections<Output>(
        &self,
        device: &Device,
        step: impl Fn([Tensor; 3]) -> Result<Output> + 'static,
    ) -> Result<Call> {
        let (Self { model, tokens, .. }, dtype) = (*self, self.dtype);
        let project = |heads: usize| {
            Tensor::rand(-1f32, 1.0, (1, tokens, heads * model.head_dim), device)?.to_dtype(dtype)
        };
        let [q_heads, k_heads, v_heads] = model.heads;
        let make = || Ok([project(q_heads)?, project(k_heads)?, project(v_heads)?]);
        cycling(self.bytes(), device, make, move |[q, k, v]| {
            let split = |x: &Tensor, heads| x.reshape((1, tokens, heads, model.head_dim));
            step([split(q, q_heads)?, split(k, k_heads)?, split(v, v_heads)?])
        })
    }

    fn bytes(&self) -> usize {
        let channels = self.model.heads.iter().sum::<usize>() * self.model.head_dim;
        self.tokens * channels * self.dtype.size_in_bytes()
    }

    fn weight(&self, device: &Device) -> Result<Tensor> {
        Tensor::rand(0.5f32, 1.5, self.model.head_dim, device)?.to_dtype(self.dtype)
    }

    fn buffer(&self, device: &Device) -> Result<Tensor> {
        let dims = (1, self.model.heads[1], CACHE_TOKENS, self.model.head_dim);
        Tensor::ones(dims, self.dtype, device)
    }
}

fn rotated<'a>(x: &'a Tensor, norm: &'a Option<HeadNorm>) -> Operand<'a> {
    match norm {
        Some(norm) => Operand::rotated(x).with_norm(norm),
        None => Operand::rotated(x),
    }
}
