//! The decoder of Llama and of Qwen2-VL, which differ only in their biases and their position ids.

use anyhow::ensure;
use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Linear, RmsNorm, VarBuilder};
use candle_rope::Rotation;

use super::attention::{Mask, attend};
use super::kv_cache::KvCache;
use super::settings::Settings;

#[derive(Clone, Copy)]
pub struct DecoderConfig {
    vocab_size: usize,
    pub hidden_size: usize,
    intermediate_size: usize,
    layers: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    rms_norm_eps: f64,
    tie_word_embeddings: bool,
}

impl DecoderConfig {
    /// Reads a whole config.json, whose text keys are at the top or under `text_config`.
    pub fn read(config: &Settings, default_rms_norm_eps: f64) -> anyhow::Result<Self> {
        let nested = config.section("text_config")?;
        let text = nested.as_ref().unwrap_or(config);
        text.expect("hidden_act", "silu")?;
        text.expect("use_sliding_window", false)?;

        let hidden_size = text.size("hidden_size", None)?;
        let heads = text.size("num_attention_heads", None)?;
        let kv_heads = text.size("num_key_value_heads", heads)?;
        ensure!(
            heads % kv_heads == 0,
            "{} must divide num_attention_heads {heads}, got {kv_heads}",
            text.name("num_key_value_heads")
        );
        let rms_norm_eps = text.get("rms_norm_eps")?.unwrap_or(default_rms_norm_eps);
        ensure!(
            rms_norm_eps >= 0.,
            "{} must not be negative, got {rms_norm_eps}",
            text.name("rms_norm_eps")
        );
        let ties = |settings: &Settings| settings.get("tie_word_embeddings");
        Ok(Self {
            vocab_size: text.size("vocab_size", None)?,
            hidden_size,
            intermediate_size: text.size("intermediate_size", None)?,
            layers: text.size("num_hidden_layers", None)?,
            heads,
            kv_heads,
            head_dim: text.size("head_dim", hidden_size / heads)?,
            rms_norm_eps,
            tie_word_embeddings: ties(config)? == Some(true) || ties(text)? == Some(true),
        })
    }
}

/// A linear layer, with a bias if the checkpoint has one.
fn linear(inputs: usize, outputs: usize, vb: VarBuilder) -> Result<Linear> {
    candle_nn::linear_b(inputs, outputs, vb.contains_tensor("bias"), vb)
}

pub struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    head_dim: usize,
}

impl Attention {
    fn load(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let (hidden, head_dim) = (config.hidden_size, config.head_dim);
        let (q_width, kv_width) = (config.heads * head_dim, config.kv_heads * head_dim);
        Ok(Self {
            q_proj: linear(hidden, q_width, vb.pp("q_proj"))?,
            k_proj: linear(hidden, kv_width, vb.pp("k_proj"))?,
            v_proj: linear(hidden, kv_width, vb.pp("v_proj"))?,
            o_proj: linear(q_width, hidden, vb.pp("o_proj"))?,
            head_dim,
        })
    }

    fn forward(&self, x: &Tensor, rotation: &Rotation, cache: &mut KvCache) -> Result<Tensor> {
        let (batch, tokens, _) = x.dims3()?;
        let heads = |projection: &Linear| {
            x.apply(projection)?
                .reshape((batch, tokens, (), self.head_dim))?
                .transpose(1, 2)
        };
        let (q, k, v) = (
            heads(&self.q_proj)?,
            heads(&self.k_proj)?,
            heads(&self.v_proj)?,
        );
        let k_slot = cache.append(&v)?;

        // All of RoPE: one call reads the transposed views, returns rotated q, and writes rotated k
        // into the cache.
        let q = rotation.apply_into(&q, &k, &k_slot)?;

        attend(&q, &cache.keys()?, &cache.values()?, Mask::Causal)?.apply(&self.o_proj)
    }
}

struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
}

impl Mlp {
    fn load(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        Ok(Self {
            gate_proj: linear(hidden, inner, vb.pp("gate_proj"))?,
            up_proj: linear(hidden, inner, vb.pp("up_proj"))?,
            down_proj: linear(inner, hidden, vb.pp("down_proj"))?,
        })
    }
}

impl Module for Mlp {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        (x.apply(&self.gate_proj)?.silu()? * x.apply(&self.up_proj)?)?.apply(&self.down_proj)
    }
}

struct Layer {
    attention_norm: RmsNorm,
    attention: Attention,
    mlp_norm: RmsNorm,
    mlp: Mlp,
}

impl Layer {
    fn load(config: &DecoderConfig, vb: VarBuilder) -> Result<Self> {
        let norm = |name| candle_nn::rms_norm(config.hidden_size, config.rms_norm_eps, vb.pp(name));
        Ok(Self {
            attention_norm: norm("input_layernorm")?,
            attention: Attention::load(config, vb.pp("self_attn"))?,
            mlp_norm: norm("post_attention_layernorm")?,
            mlp: Mlp::load(config, vb.pp("mlp"))?,
        })
    }

    fn forward(&self, x: &Tensor, rotation: &Rotation, cache: &mut KvCache) -> Result<Tensor> {
        let x = (x + self
            .attention
            .forward(&x.apply(&self.attention_norm)?, rotation, cache)?)?;
        &x + x.apply(&self.mlp_norm)?.apply(&self.mlp)?
    }
}

pub struct Decoder {
    config: DecoderConfig,
    embed_tokens: Embedding,
    layers: Vec<Layer>,
    norm: RmsNorm,
    lm_head: Linear,
}

impl Decoder {
    pub fn load(config: DecoderConfig, weights: &VarBuilder) -> Result<Self> {
        // transformers has used both names for the decoder of a multimodal model.
        let nested = weights.contains_tensor("model.language_model.norm.weight");
        let vb = weights.pp(if nested {
            "model.language_model"
        } else {
            "model"
        });
        let (vocab, hidden) = (config.vocab_size, config.hidden_size);
        let embed_tokens = candle_nn::embedding(vocab, hidden, vb.pp("embed_tokens"))?;
        // As in transformers, a head that is in the file wins over the config.
        let lm_head = if config.tie_word_embeddings && !weights.contains_tensor("lm_head.weight") {
            Linear::new(embed_tokens.embeddings().clone(), None)
        } else {
            linear(hidden, vocab, weights.pp("lm_head"))?
        };
        Ok(Self {
            embed_tokens,
            layers: (0..config.layers)
                .map(|i| Layer::load(&config, vb.pp("layers").pp(i)))
                .collect::<Result<_>>()?,
            norm: candle_nn::rms_norm(hidden, config.rms_norm_eps, vb.pp("norm"))?,
            lm_head,
            config,
        })
    }

    pub fn device(&self) -> &Device {
        self.embed_tokens.embeddings().device()
    }

    /// An empty cache for each layer.
    pub fn new_caches(&self) -> Result<Vec<KvCache>> {
        let like = self.embed_tokens.embeddings();
        let cache = |_| KvCache::new(self.config.kv_heads, self.config.head_dim, like);
        self.layers.iter().map(cache).collect()
    }

    /// Looks up `[1, tokens, hidden]`.
    pub fn embed(&self, tokens: &[u32]) -> Result<Tensor> {
        let vocab_size = self.config.vocab_size;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocab_size) {
            candle_core::bail!("token ids must be below vocab_size {vocab_size}, got {token}")
        }
        Tensor::new(tokens, self.device())?
            .unsqueeze(0)?
            .apply(&self.embed_tokens)
    }

    /// Runs `[1, tokens, hidden]` through every layer, all of which share one `rotation`.
    pub fn forward(
        &self,
        x: &Tensor,
        rotation: &Rotation,
        caches: &mut [KvCache],
    ) -> Result<Tensor> {
        let mut x = x.clone();
        for (layer, cache) in self.layers.iter().zip(caches) {
            x = layer.forward(&x, rotation, cache)?;
        }
        x.apply(&self.norm)
    }

    /// Turns the output of [`Self::forward`] into f32 `[1, tokens, vocab]`.
    pub fn logits(&self, hidden: &Tensor) -> Result<Tensor> {
        let logits = hidden.apply(&self.lm_head)?.to_dtype(DType::F32)?;
        if !logits.sum_all()?.to_scalar::<f32>()?.is_finite() {
            candle_core::bail!(
                "the logits hold NaN or infinity: the weights are damaged, or overflow {:?}",
                hidden.dtype()
            )
        }
        Ok(logits)
    }
}
