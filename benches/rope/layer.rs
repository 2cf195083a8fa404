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

/// Those of Qwen3-8B: for q, and for each of k and v.
const Q_HEADS: usize = 32;
const KV_HEADS: usize = 8;
const HEAD_DIM: usize = 128;
const EPS: f64 = 1e-6;
const MIN_CACHE_TOKENS: usize = 2000;
const OFFSET: usize = 100;
const BLOCK_SIZE: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Cache {
    /// `[1, heads, tokens, head_dim]`.
    Buffer,
    /// The same, given whole with an offset, and with projections that are not split into heads.
    WholeBuffer,
    /// `[blocks, block_size, heads, head_dim]`.
    Pages,
    /// vLLM's packed keys and transposed values.
    PackedPages,
}

#[derive(Clone, Copy)]
pub struct Layer {
    cache: Cache,
    dtype: DType,
    tokens: usize,
}

impl Row for Layer {
    fn label(&self) -> String {
        let call = match self.cache {
            Cache::Buffer => "before attention",
            Cache::WholeBuffer => "before attention, no views",
            Cache::Pages => "before attention, pages",
            Cache::PackedPages => "before attention, packed pages",
        };
        label(call, self.dtype, Pairing::HalfSplit, self.tokens)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        let peer = match self.cache {
            Cache::Buffer | Cache::WholeBuffer => ("candle-nn", self.candle_nn(device)?),
            Cache::Pages | Cache::PackedPages => {
                let cache = Cache::Buffer;
                ("into a buffer", Self { cache, ..*self }.ours(device)?)
            }
        };
        Times::of(self.ours(device)?, peer, self.bytes(), device)
    }
}

impl Layer {
    pub fn all(device: &Device) -> Vec<Self> {
        // On a GPU, 512 tokens take no longer than the launch.
        let sizes: &[usize] = if device.is_cpu() {
            &[1, 512]
        } else {
            &[1, 512, 8192]
        };
        let mut layers = Vec::new();
        for cache in [
            Cache::Buffer,
            Cache::WholeBuffer,
            Cache::Pages,
            Cache::PackedPages,
        ] {
            for dtype in [DType::F32, DType::BF16] {
                layers.extend(sizes.iter().map(|&tokens| Self {
                    cache,
                    dtype,
                    tokens,
                }));
            }
        }
        layers
    }

    fn ours(&self, device: &Device) -> Result<Call> {
        let tokens = self.tokens;
        let config = RopeConfig::new(HEAD_DIM, RopeParameters::default())?;
        let rotation = RotaryEmbedding::new(&config, device)?.at(OFFSET..OFFSET + tokens)?;
        let norm = HeadNorm::rms(&self.weight(device)?, EPS)?;
        if matches!(self.cache, Cache::Pages | Cache::PackedPages) {
            return self.ours_paged(rotation.with_layout(HeadLayout::TokensFirst), norm, device);
        }
        let (keys, values) = (self.buffer(device)?, self.buffer(device)?);
        if self.cache == Cache::WholeBuffer {
            return cycling(
                self.bytes(),
                device,
                || self.projections(device),
                move |[q, k, v]| {
                    rotation.run([
                        Operand::rotated(q).with_heads(Q_HEADS).with_norm(&norm),
                        Operand::rotated(k)
                            .with_heads(KV_HEADS)
                            .with_norm(&norm)
                            .to(Destination::at(&keys, OFFSET)),
                        Operand::copied(v)
                            .with_heads(KV_HEADS)
                            .to(Destination::at(&values, OFFSET)),
                    ])
                },
            );
        }
        self.on_projections(device, move |[q, k, v]| {
            let (q, k, v) = (q.transpose(1, 2)?, k.transpose(1, 2)?, v.transpose(1, 2)?);
            rotation.run([
                Operand::rotated(&q).with_norm(&norm),
                Operand::rotated(&k)
                    .with_norm(&norm)
                    .to(Destination::view(&keys.narrow(2, OFFSET, tokens)?)),
                Operand::copied(&v).to(Destination::view(&values.narrow(2, OFFSET, tokens)?)),
            ])
        })
    }

    fn ours_paged(&self, rotation: Rotation, norm: HeadNorm, device: &Device) -> Result<Call> {
        let (blocks, heads, dim) = (self.cache_tokens() / BLOCK_SIZE, KV_HEADS, HEAD_DIM);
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
                Operand::rotated(&q).with_norm(&norm),
                Operand::rotated(&k)
                    .with_norm(&norm)
                    .to(Destination::paged(&keys, &slots)),
                Operand::copied(&v).to(Destination::paged(&values, &slots)),
            ])
        })
    }

    /// The quickest way with candle-nn: its norm needs contiguous input, so it comes first.
    fn candle_nn(&self, device: &Device) -> Result<Call> {
        let (cos, sin) = tables(self.tokens, HEAD_DIM, self.dtype, device)?;
        let weight = self.weight(device)?;
        let (keys, values) = (self.buffer(device)?, self.buffer(device)?);
        self.on_projections(device, move |[q, k, v]| {
            let rotated = |x: Tensor| {
                let x = rms_norm(&x, &weight, EPS as f32)?;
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
        let (tokens, make) = (self.tokens, || self.projections(device));
        cycling(self.bytes(), device, make, move |[q, k, v]| {
            let split = |x: &Tensor, heads| x.reshape((1, tokens, heads, HEAD_DIM));
            step([split(q, Q_HEADS)?, split(k, KV_HEADS)?, split(v, KV_HEADS)?])
        })
    }

    fn projections(&self, device: &Device) -> Result<[Tensor; 3]> {
        let Self { dtype, tokens, .. } = *self;
        let project = |heads: usize| {
            Tensor::rand(-1f32, 1.0, (1, tokens, heads * HEAD_DIM), device)?.to_dtype(dtype)
        };
        Ok([project(Q_HEADS)?, project(KV_HEADS)?, project(KV_HEADS)?])
    }

    fn cache_tokens(&self) -> usize {
        MIN_CACHE_TOKENS.max((OFFSET + self.tokens).next_multiple_of(BLOCK_SIZE))
    }

    fn bytes(&self) -> usize {
        let channels = (Q_HEADS + 2 * KV_HEADS) * HEAD_DIM;
        self.tokens * channels * self.dtype.size_in_bytes()
    }

    fn weight(&self, device: &Device) -> Result<Tensor> {
        Tensor::rand(0.5f32, 1.5, HEAD_DIM, device)?.to_dtype(self.dtype)
    }

    fn buffer(&self, device: &Device) -> Result<Tensor> {
        let dims = (1, KV_HEADS, self.cache_tokens(), HEAD_DIM);
        Tensor::ones(dims, self.dtype, device)
    }
}

/// A norm across the 12 heads of a projection, against a norm for each head.
#[derive(Clone, Copy)]
pub struct AcrossHeads {
    dtype: DType,
    pairing: Pairing,
    tokens: usize,
}

impl Row for AcrossHeads {
    fn label(&self) -> String {
        label("norm across heads", self.dtype, self.pairing, self.tokens)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        const HEADS: usize = 12;
        let Self {
            dtype,
            pairing,
            tokens,
        } = *self;
        let config = RopeConfig::new(HEAD_DIM, RopeParameters::default())?.with_pairing(pairing)?;
        let rotation = RotaryEmbedding::new(&config, device)?.at(0..tokens)?;
        let random = |dims: &[usize]| Tensor::rand(0.5f32, 1.5, dims, device)?.to_dtype(dtype);
        let bytes = tokens * HEADS * HEAD_DIM * dtype.size_in_bytes();
        let call = |norm: HeadNorm| {
            let (rotation, project) = (rotation.clone(), || random(&[1, tokens, HEADS * HEAD_DIM]));
            cycling(bytes, device, project, move |q| {
                rotation.run([Operand::rotated(q).with_heads(HEADS).with_norm(&norm)])
            })
        };
        let ours = call(HeadNorm::rms(&random(&[HEADS * HEAD_DIM])?, EPS)?.across_heads())?;
        let peer = call(HeadNorm::rms(&random(&[HEAD_DIM])?, EPS)?)?;
        Times::of(ours, ("norm for each head", peer), bytes, device)
    }
}

impl AcrossHeads {
    pub fn all(device: &Device) -> Vec<Self> {
        let many = if device.is_cpu() { 2048 } else { 32_768 };
        let mut rows = Vec::new();
        for dtype in [DType::F32, DType::BF16] {
            for (pairing, tokens) in [
                (Pairing::HalfSplit, 1),
                (Pairing::HalfSplit, many),
                (Pairing::Interleaved, many),
            ] {
                rows.push(Self {
                    dtype,
                    pairing,
                    tokens,
                });
            }
        }
        rows
    }
}
