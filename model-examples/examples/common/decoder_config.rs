//! The sizes of a decoder, and the little in which the supported models differ.

use anyhow::{Result, ensure};

use super::settings::Settings;

#[derive(Clone, Copy)]
pub struct DecoderConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub layers: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub rms_norm_eps: f64,
    pub tie_word_embeddings: bool,
    /// Whether each head of q and k is normalised before the rotation, as in Qwen3.
    pub has_head_norms: bool,
    /// The decoder has no sliding window, so it refuses to run more tokens than this.
    pub sliding_window: Option<usize>,
}

impl DecoderConfig {
    /// Reads a whole config.json, whose text keys are at the top or under `text_config`. The
    /// defaults are those of transformers.
    pub fn read(config: &Settings, model_type: &str) -> Result<Self> {
        let nested = config.section("text_config")?;
        let text = nested.as_ref().unwrap_or(config);
        text.expect("hidden_act", "silu")?;

        let hidden_size = text.size("hidden_size", None)?;
        let heads = text.size("num_attention_heads", None)?;
        let layers = text.size("num_hidden_layers", None)?;
        let (kv_heads, head_dim, rms_norm_eps) = match model_type {
            "mistral" => (8, hidden_size / heads, 1e-6),
            "ministral3" => (8, 128, 1e-5),
            "smollm3" => (4, hidden_size / heads, 1e-6),
            "qwen2" => (32, hidden_size / heads, 1e-6),
            "qwen3" => (32, 128, 1e-6),
            "qwen2_vl" => (heads, hidden_size / heads, 1e-5),
            _ => (heads, hidden_size / heads, 1e-6),
        };
        const KV_HEADS: &str = "num_key_value_heads";
        let kv_heads = if text.is_null(KV_HEADS) {
            heads
        } else {
            kv_heads
        };
        let ties = |settings: &Settings| -> Result<bool> {
            Ok((settings.get("tie_word_embeddings")?).unwrap_or(model_type == "smollm3"))
        };
        Ok(Self {
            vocab_size: text.size("vocab_size", None)?,
            hidden_size,
            intermediate_size: text.size("intermediate_size", None)?,
            layers,
            heads,
            kv_heads: kv_heads_of(text, KV_HEADS, kv_heads, heads)?,
            head_dim: text.size("head_dim", head_dim)?,
            rms_norm_eps: epsilon(text, "rms_norm_eps", rms_norm_eps)?,
            tie_word_embeddings: ties(config)? || ties(text)?,
            has_head_norms: model_type == "qwen3",
            sliding_window: sliding_window(text, model_type, layers)?,
        })
    }
}

pub fn kv_heads_of(settings: &Settings, key: &str, default: usize, heads: usize) -> Result<usize> {
    let kv_heads = settings.size(key, default)?;
    ensure!(
        heads.is_multiple_of(kv_heads),
        "{} must divide the {heads} attention heads, got {kv_heads}",
        settings.name(key)
    );
    Ok(kv_heads)
}

pub fn epsilon(settings: &Settings, key: &str, default: f64) -> Result<f64> {
    let epsilon = settings.get(key)?.unwrap_or(default);
    ensure!(
        epsilon >= 0.,
        "{} must not be negative, got {epsilon}",
        settings.name(key)
    );
    Ok(epsilon)
}

/// The window, if any layer has one.
fn sliding_window(text: &Settings, model_type: &str, layers: usize) -> Result<Option<usize>> {
    let is_listed = || -> Result<Option<bool>> {
        let types = text.get::<Vec<String>>("layer_types")?;
        Ok(types.map(|types| types.iter().any(|name| name == "sliding_attention")))
    };
    let is_on = || Ok::<_, anyhow::Error>(text.get("use_sliding_window")? == Some(true));
    let slides = match model_type {
        "llama" => false,
        "mistral" => true,
        // These two have no window unless the file gives its size.
        "ministral3" => return text.get("sliding_window"),
        "smollm3" if is_listed()?.unwrap_or(is_on()?) => return text.get("sliding_window"),
        "smollm3" => false,
        _ => {
            is_on()?
                && is_listed()?.unwrap_or(text.get("max_window_layers")?.unwrap_or(28) < layers)
        }
    };
    if !slides || text.is_null("sliding_window") {
        return Ok(None);
    }
    Ok(Some(text.get("sliding_window")?.unwrap_or(4096)))
}
