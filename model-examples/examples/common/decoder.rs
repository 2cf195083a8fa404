//! One decoder for Llama and its kin, and for Qwen2-VL, with plain or quantized weights.

use candle_core::quantized::QMatMul;
use candle_core::{DType, Device, Module, Result, Tensor, bail};
use candle_nn::RmsNorm;
use candle_rope::{
    Destination, HeadNorm, LayerEmbeddings, LayerRotations, Operand, Positions, QueryScale,
    RopeConfig,
};

use super::attention::{Mask, attend};
use super::decoder_config::DecoderConfig;
use super::kv_cache::KvCache;
use super::weights::{Linear, Weights};

/// All that the decoder knows of positions.
pub struct Rope {
    /// Unlike one `RotaryEmbedding`, these also serve SmolLM3, which leaves some layers unrotated.
    pub layers: LayerEmbeddings,
    /// Ministral 3 scales q by its position. In the other models this is 1, and costs nothing.
    pub scale: QueryScale,
}

impl Rope {
    pub fn new(config: &RopeConfig, device: &Device) -> Result<Self> {
        let (config, scale) = config.clone().take_query_scale()?;
        let layers = LayerEmbeddings::new(&config, device)?;
        Ok(Self { layers, scale })
    }
}

/// The step between the projections and attention. It is a trait only so that `llama --bench` can
/// time candle-nn's version beside ours.
pub trait BeforeAttention {
    /// Takes q, k and v as `[1, tokens, heads * head_dim]`, and the norms of q and k if there are
    /// any. Returns rotated q as `[1, heads, tokens, head_dim]`, and stores rotated k and v.
    fn prepare(
        &self,
        layer: usize,
        qkv: [Tensor; 3],
        norms: Option<&[HeadNorm; 2]>,
        cache: &mut KvCache,
    ) -> Result<Tensor>;
}

impl BeforeAttention for LayerRotations {
    fn prepare(
        &self,
        layer: usize,
        [q, k, v]: [Tensor; 3],
        norms: Option<&[HeadNorm; 2]>,
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let (k_heads, v_heads) = (cache.keys.dim(1)?, cache.values.dim(1)?);
        let head_dim = cache.head_dim()?;
        let (tokens, heads) = (q.dim(1)?, q.dim(2)? / head_dim);
        let start = cache.grow(tokens)?;

        // One call reads the projections as they are. It normalises and rotates q in place, does
        // the same to k on its way into the cache, and stores v. In a layer that is not rotated, it
        // does all the rest.
        let (keys, values) = (
            Destination::at(&cache.keys, start),
            Destination::at(&cache.values, start),
        );
        let mut q = Operand::rotated(&q)
            .with_heads(heads)
            .to(Destination::view(&q));
        let mut k = Operand::rotated(&k).with_heads(k_heads).to(keys);
        let v = Operand::copied(&v).with_heads(v_heads).to(values);
        if let Some([q_norm, k_norm]) = norms {
            (q, k) = (q.with_norm(q_norm), k.with_norm(k_norm));
        }
        let [q, _, _] = self.get(layer)?.run([q, k, v])?;

        // With no destination, q would come back in this shape, but a view costs less than a tensor.
        match tokens {
            1 => q.reshape((1, heads, 1, head_dim)),
            _ => q.reshape((1, tokens, heads, head_dim))?.transpose(1, 2),
        }
    }
}

struct Layer {
    index: usize,
    attention_norm: RmsNorm,
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    head_norms: Option<[HeadNorm; 2]>,
    o_proj: Linear,
    mlp_norm: RmsNorm,
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Layer {
    fn load(
        config: &DecoderConfig,
        weights: &dyn Weights,
        root: &str,
        index: usize,
    ) -> Result<Self> {
        let prefix = format!("{root}.layers.{index}");
        let (hidden, inner, eps) = (
            config.hidden_size,
            config.intermediate_size,
            config.rms_norm_eps,
        );
        let head_dim = config.head_dim;
        let (q_width, kv_width) = (config.heads * head_dim, config.kv_heads * head_dim);
        let linear = |name, inputs, outputs| {
            Linear::load(weights, &format!("{prefix}.{name}"), inputs, outputs)
        };
        let scale = |name, len| weights.vector(&format!("{prefix}.{name}.weight"), len);
        let head_norm = |name| HeadNorm::rms(&scale(name, head_dim)?, eps);
        Ok(Self {
            index,
            attention_norm: RmsNorm::new(scale("input_layernorm", hidden)?, eps),
            q_proj: linear("self_attn.q_proj", hidden, q_width)?,
            k_proj: linear("self_attn.k_proj", hidden, kv_width)?,
            v_proj: linear("self_attn.v_proj", hidden, kv_width)?,
            head_norms: match config.has_head_norms {
                true => Some([
                    head_norm("self_attn.q_norm")?,
                    head_norm("self_attn.k_norm")?,
                ]),
                false => None,
            },
            o_proj: linear("self_attn.o_proj", q_width, hidden)?,
            mlp_norm: RmsNorm::new(scale("post_attention_layernorm", hidden)?, eps),
            gate_proj: linear("mlp.gate_proj", hidden, inner)?,
            up_proj: linear("mlp.up_proj", hidden, inner)?,
            down_proj: linear("mlp.down_proj", inner, hidden)?,
        })
    }

    fn forward(
        &self,
        x: &Tensor,
        step: &impl BeforeAttention,
        (scale, positions): (&QueryScale, &Positions),
        cache: &mut KvCache,
    ) -> Result<Tensor> {
        let h = x.apply(&self.attention_norm)?;
        let qkv = [
            h.apply(&self.q_proj)?,
            h.apply(&self.k_proj)?,
            h.apply(&self.v_proj)?,
        ];
        let q = step.prepare(self.index, qkv, self.head_norms.as_ref(), cache)?;
        let q = scale.apply(&q, self.index, positions.clone())?;
        let (k, v) = cache.filled()?;
        let x = (x + attend(&q, &k, &v, Mask::Causal)?.apply(&self.o_proj)?)?;

        let h = x.apply(&self.mlp_norm)?;
        x + (h.apply(&self.gate_proj)?.silu()? * h.apply(&self.up_proj)?)?.apply(&self.down_proj)?
    }
}

pub struct Decoder {
    config: DecoderConfig,
    embed_tokens: QMatMul,
    layers: Vec<Layer>,
    norm: RmsNorm,
    lm_head: Linear,
    dtype: DType,
    pub device: Device,
}

impl Decoder {
    pub fn load(config: DecoderConfig, weights: &dyn Weights) -> Result<Self> {
        // transformers has used both names for the decoder of a multimodal model.
        let root = match weights.has("model.language_model.norm.weight") {
            true => "model.language_model",
            false => "model",
        };
        let (vocab, hidden) = (config.vocab_size, config.hidden_size);
        let embed_tokens =
            weights.matrix(&format!("{root}.embed_tokens.weight"), (vocab, hidden))?;
        // As in transformers, a head that is in the file wins over the config.
        let lm_head = if config.tie_word_embeddings && !weights.has("lm_head.weight") {
            let (weight, bias) = (embed_tokens.clone(), None);
            Linear { weight, bias }
        } else {
            Linear::load(weights, "lm_head", hidden, vocab)?
        };
        let layer = |index| Layer::load(&config, weights, root, index);
        let scale = weights.vector(&format!("{root}.norm.weight"), hidden)?;
        Ok(Self {
            config,
            embed_tokens,
            layers: (0..config.layers).map(layer).collect::<Result<_>>()?,
            dtype: scale.dtype(),
            device: scale.device().clone(),
            norm: RmsNorm::new(scale, config.rms_norm_eps),
            lm_head,
        })
    }

    /// An empty cache for each layer.
    pub fn new_caches(&self) -> Result<Vec<KvCache>> {
        let (heads, head_dim) = (self.config.kv_heads, self.config.head_dim);
        let cache = |_| KvCache::new(heads, head_dim, self.dtype, &self.device);
        self.layers.iter().map(cache).collect()
    }

    /// Fails if a sequence of so many tokens would need the sliding window.
    pub fn check_length(&self, tokens: usize) -> Result<()> {
        match self.config.sliding_window {
            Some(window) if tokens > window => bail!(
                "this example has no sliding window, so the sequence must fit in the model's \
                 sliding_window of {window} tokens, got {tokens}"
            ),
            _ => Ok(()),
        }
    }

    /// Looks up `[1, tokens, hidden]`.
    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let vocab_size = self.config.vocab_size;
        if tokens.is_empty() {
            bail!("the prompt must have at least 1 token, got 0")
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            bail!("token ids must be below vocab_size {vocab_size}, got {token}")
        }
        let ids = Tensor::new(tokens, &self.device)?.unsqueeze(0)?;
        self.embed_tokens.embedding(&ids)?.to_dtype(self.dtype)
    }

    /// Runs `[1, tokens, hidden]` through every layer.
    pub fn forward(
        &self,
        x: &Tensor,
        rope: &Rope,
        positions: Positions,
        caches: &mut [KvCache],
    ) -> Result<Tensor> {
        // Each distinct rotation is made once, for all the layers that have it.
        let rotations = rope.layers.at(positions.clone())?;
        self.forward_with(x, &rotations, (&rope.scale, &positions), caches)
    }

    /// [`Self::forward`] with any version of the step before attention.
    pub fn forward_with(
        &self,
        x: &Tensor,
        step: &impl BeforeAttention,
        scale: (&QueryScale, &Positions),
        caches: &mut [KvCache],
    ) -> Result<Tensor> {
        let mut x = x.clone();
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = layer.forward(&x, step, scale, cache)?;
        }
        x.apply(&self.norm)
    }

    /// Turns the output of [`Self::forward`] into f32 `[1, tokens, vocab]`.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = self.lm_head.forward(hidden)?.to_dtype(DType::F32)?;
        if !logits.sum_all()?.to_scalar::<f32>()?.is_finite() {
            let dtype = self.dtype;
            bail!("the logits hold NaN or infinity: the weights are damaged, or overflow {dtype:?}")
        }
        Ok(logits)
    }
}
