//! Qwen2-VL's vision tower: a transformer over patches, whose only position signal is axial RoPE.

use anyhow::ensure;
use candle_core::{IndexOp, Result, Tensor};
use candle_nn::{LayerNorm, Linear, VarBuilder, layer_norm, linear};
use candle_rope::positions::{Grid, Numbering};
use candle_rope::{RotaryEmbedding, Rotation};

use crate::common::attention::{Mask, attend};
use crate::common::progress::Progress;
use crate::common::settings::Settings;
use crate::media::Pixels;

const LAYER_NORM_EPS: f64 = 1e-6;
/// Published models have 2. Each is a copy of the image in memory.
const MAX_FRAMES_IN_PATCH: usize = 16;

pub struct VisionConfig {
    depth: usize,
    embed_dim: usize,
    mlp_dim: usize,
    heads: usize,
    /// The width of the decoder, into which merged patches are projected.
    output_dim: usize,
    pub patch_size: usize,
    pub temporal_patch_size: usize,
    pub merge_size: usize,
}

impl VisionConfig {
    /// Reads `vision_config`, with the defaults of transformers, for a decoder `output_dim` wide.
    pub fn read(config: &Settings, output_dim: usize) -> anyhow::Result<Self> {
        let vision = config.section("vision_config")?.unwrap_or_default();
        vision.expect("hidden_act", "quick_gelu")?;
        vision.expect("in_channels", 3)?;
        let embed_dim = vision.size("embed_dim", 1280)?;
        let heads = vision.size("num_heads", 16)?;
        ensure!(
            embed_dim % heads == 0,
            "{} must divide embed_dim {embed_dim}, got {heads}",
            vision.name("num_heads")
        );
        let temporal_patch_size = vision.size("temporal_patch_size", 2)?;
        ensure!(
            temporal_patch_size <= MAX_FRAMES_IN_PATCH,
            "{} must be at most {MAX_FRAMES_IN_PATCH}, got {temporal_patch_size}",
            vision.name("temporal_patch_size")
        );
        vision.expect("hidden_size", output_dim)?;
        Ok(Self {
            depth: vision.size("depth", 32)?,
            embed_dim,
            mlp_dim: (embed_dim as f64 * vision.get("mlp_ratio")?.unwrap_or(4.)) as usize,
            heads,
            output_dim,
            patch_size: vision.size("patch_size", 14)?,
            temporal_patch_size,
            merge_size: vision.size("spatial_merge_size", 2)?,
        })
    }
}

struct Block {
    norm1: LayerNorm,
    qkv: Linear,
    proj: Linear,
    norm2: LayerNorm,
    fc1: Linear,
    fc2: Linear,
    heads: usize,
}

impl Block {
    fn load(config: &VisionConfig, vb: VarBuilder) -> Result<Self> {
        let dim = config.embed_dim;
        Ok(Self {
            norm1: layer_norm(dim, LAYER_NORM_EPS, vb.pp("norm1"))?,
            qkv: linear(dim, 3 * dim, vb.pp("attn.qkv"))?,
            proj: linear(dim, dim, vb.pp("attn.proj"))?,
            norm2: layer_norm(dim, LAYER_NORM_EPS, vb.pp("norm2"))?,
            fc1: linear(dim, config.mlp_dim, vb.pp("mlp.fc1"))?,
            fc2: linear(config.mlp_dim, dim, vb.pp("mlp.fc2"))?,
            heads: config.heads,
        })
    }

    fn attention(&self, x: &Tensor, rotation: &Rotation) -> Result<Tensor> {
        let (frames, patches, _) = x.dims3()?;
        let qkv = x
            .apply(&self.qkv)?
            .reshape((frames, patches, 3, self.heads, ()))?;
        let qkv = qkv.permute((2, 0, 3, 1, 4))?;

        // q and k are read where they lie in the packed projection.
        let (q, k) = rotation.apply(&qkv.i(0)?, &qkv.i(1)?)?;

        attend(&q, &k, &qkv.i(2)?.contiguous()?, Mask::None)?.apply(&self.proj)
    }

    fn forward(&self, x: &Tensor, rotation: &Rotation) -> Result<Tensor> {
        let x = (x + self.attention(&x.apply(&self.norm1)?, rotation)?)?;
        &x + quick_gelu(&x.apply(&self.norm2)?.apply(&self.fc1)?)?.apply(&self.fc2)?
    }
}

fn quick_gelu(x: &Tensor) -> Result<Tensor> {
    x * candle_nn::ops::sigmoid(&(x * 1.702)?)?
}

pub struct VisionTower {
    rope: RotaryEmbedding,
    numbering: Numbering,
    patch_embed: Linear,
    blocks: Vec<Block>,
    merger_norm: LayerNorm,
    merger_fc1: Linear,
    merger_fc2: Linear,
}

impl VisionTower {
    pub fn load(
        config: &VisionConfig,
        rope: RotaryEmbedding,
        numbering: Numbering,
        weights: &VarBuilder,
    ) -> Result<Self> {
        // transformers has used both names.
        let nested = weights.contains_tensor("model.visual.patch_embed.proj.weight");
        let vb = weights.pp(if nested { "model.visual" } else { "visual" });
        let (dim, patch) = (config.embed_dim, config.patch_size);
        // A convolution whose stride is its size is a linear layer over flattened patches.
        let kernel_shape = (dim, 3, config.temporal_patch_size, patch, patch);
        let kernel = vb.get(kernel_shape, "patch_embed.proj.weight")?;
        let merged_dim = dim * config.merge_size.pow(2);
        Ok(Self {
            rope,
            numbering,
            patch_embed: Linear::new(kernel.flatten_from(1)?, None),
            blocks: (0..config.depth)
                .map(|i| Block::load(config, vb.pp("blocks").pp(i)))
                .collect::<Result<_>>()?,
            merger_norm: layer_norm(dim, LAYER_NORM_EPS, vb.pp("merger.ln_q"))?,
            merger_fc1: linear(merged_dim, merged_dim, vb.pp("merger.mlp.0"))?,
            merger_fc2: linear(merged_dim, config.output_dim, vb.pp("merger.mlp.2"))?,
        })
    }

    /// One embedding for each placeholder token, as `[tokens, hidden]`.
    pub fn forward(&self, pixels: &Pixels) -> Result<Tensor> {
        let kernel = self.patch_embed.weight();
        let frame_len = |grid: &Grid| grid.rows() * grid.columns();
        let patches = pixels
            .grids
            .iter()
            .map(|grid| grid.frames() * frame_len(grid))
            .sum();
        let (expected, found) = ([patches, kernel.dim(1)?], pixels.values.dims());
        if found != expected {
            let name = pixels.medium.tensor_name();
            candle_core::bail!("{name} must be {expected:?} for these grids, got {found:?}")
        }
        let pixel_values = pixels.values.to_dtype(kernel.dtype())?;
        let embedded = pixel_values
            .to_device(kernel.device())?
            .apply(&self.patch_embed)?;

        let progress = Progress::new("vision", patches * self.blocks.len());
        let mut outputs = Vec::new();
        let mut start = 0;
        for grid in &pixels.grids {
            let (frame, len) = (Grid::image(grid.rows(), grid.columns()), frame_len(grid));
            let rotation = self.rope.at(self.numbering.patches([frame])?.ids())?;
            // Attention never leaves a frame, so each runs alone and needs no mask.
            for _ in 0..grid.frames() {
                let mut x = embedded.narrow(0, start, len)?.unsqueeze(0)?;
                for block in &self.blocks {
                    x = block.forward(&x, &rotation)?;
                    progress.advance(len);
                }
                outputs.push(self.merge(&x)?);
                start += len;
            }
        }
        Tensor::cat(&outputs, 0)
    }

    /// Turns each block of patches, which are already adjacent, into one token.
    fn merge(&self, x: &Tensor) -> Result<Tensor> {
        let blocks = x
            .apply(&self.merger_norm)?
            .reshape(((), self.merger_fc1.weight().dim(1)?))?;
        blocks
            .apply(&self.merger_fc1)?
            .gelu_erf()?
            .apply(&self.merger_fc2)
    }
}
