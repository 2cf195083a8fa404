//! Files that have no `model_type`, and how each kind is told by its keys.

use super::layers::Rotated::ByNoRopeLayers;
use super::row::Head::Fixed;
use super::row::Then::{Accept, Change, Refuse, Remind, Scale};
use super::row::{Family, family, own_code};
use super::shared::GPT_OSS;
use super::when::When::{self, All, Always, Any, Exceeds, Has, Lacks, Off, On};

/// The first that fits names a row below.
#[rustfmt::skip]
pub static SIGNATURES: &[(When, &str)] = &[
    (Any(&[Has("initial_context_length"), Has("rope_ntk_alpha")]), "gpt_oss_original"),
    (All(&[Has("dim"), Has("n_heads"), Any(&[Has("head_dim"), Has("yarn")])]), "mistral_params"),
    (All(&[Has("dim"), Has("n_heads"), Has("qk_rope_head_dim")]), "deepseek_inference"),
    (All(&[Has("dim"), Has("n_heads"), Any(&[Has("moe_args"), Has("nope_layer_interval")])]), "meta_llama4_params"),
    (All(&[Has("dim"), Has("n_heads")]), "meta_params"),
];

/// The `architectures` that are not named after their model type.
pub static ARCHITECTURES: &[(&str, &str)] = &[("LongcatFlashNgram", "longcat_flash")];

#[rustfmt::skip]
pub static FORMATS: &[Family] = &[
    own_code("deepseek_inference").interleaved().latent(64).theta(1e4).length(16384)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("max_position_embeddings", "max_seq_len"), ("original_max_position_embeddings", "original_seq_len"),
            ("factor", "rope_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("mscale_all_dim", "mscale")])
        .cases(&[(Exceeds([("max_seq_len", 16384), ("original_seq_len", 4096)]), Scale(r#"{"rope_type": "yarn",
            "factor": 40, "original_max_position_embeddings": 4096, "attention_factor": 1, "mscale_all_dim": 1}"#))]),
    own_code("gpt_oss_original").head(Fixed(64)).theta(1.5e5)
        .keys(&[("factor", "rope_scaling_factor"), ("original_max_position_embeddings", "initial_context_length"),
            ("beta_fast", "rope_ntk_beta"), ("beta_slow", "rope_ntk_alpha")])
        .cases(&[(Always, Scale(GPT_OSS))]),
    own_code("meta_llama4_params").interleaved().theta(5e5)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("no_rope_layer_interval", "nope_layer_interval"), ("factor", "rope_scaling_factor"),
            ("high_freq_factor", "rope_high_freq_factor")])
        .cases(&[
            (Has("nope_layer_interval"), Change(|row| row.rotated(ByNoRopeLayers))),
            (On("use_scaled_rope"), Scale(r#"{"rope_type": "llama3", "factor": 16, "low_freq_factor": 1,
                "high_freq_factor": 1, "original_max_position_embeddings": 8192}"#)),
        ]),
    own_code("meta_params").interleaved().theta(1e4)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("max_position_embeddings", "max_seq_len")])
        .cases(&[
            (Lacks("rope_theta"), Remind("rope_theta is missing, so the base is 10000, as in Llama 1 and 2")),
            (On("use_scaled_rope"), Scale(r#"{"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                "high_freq_factor": 4, "original_max_position_embeddings": 8192}"#)),
            (On("use_scaled_rope"), Remind("use_scaled_rope gives a factor of 8, as in Meta's code; the config.json of \
                Llama 3.2 1B and 3B states 32: for that, override with RopeParameters::with_factor")),
        ]),
    own_code("mistral_params").interleaved().theta(1e6)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("factor", "yarn.factor"), ("original_max_position_embeddings", "yarn.original_max_position_embeddings"),
            ("beta_fast", "yarn.beta"), ("beta_slow", "yarn.alpha")])
        .cases(&[
            // For a file with a window and no base, Mistral's code has had both 1e4 and 1e6.
            (Has("sliding_window"), Change(|row| row.no_theta())),
            (Has("qk_rope_head_dim"), Change(|row| row.latent(64))),
            (Has("yarn"), Scale(r#"{"rope_type": "yarn"}"#)),
            (All(&[Has("yarn"), Has("qk_rope_head_dim")]),
                Scale(r#"{"rope_type": "yarn", "attention_factor": 1, "mscale_all_dim": 1}"#)),
            (All(&[Has("yarn"), Off("yarn.apply_scale")]), Scale(r#"{"rope_type": "yarn", "attention_factor": 1}"#)),
            (Has("llama_4_scaling.original_max_position_embeddings"), Accept),
            (Has("llama_4_scaling"), Remind("this model also scales q by its position, with llama_4_scaling")),
        ]),
];

/// Any other file is a Llama, with the older spellings that are unambiguous.
#[rustfmt::skip]
pub static LLAMA: Family = family("").generic().channels(None)
    .keys(&[("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"), ("hidden_size", "n_embd"),
        ("num_attention_heads", "n_head")])
    .cases(&[
        (All(&[Has("n_embd"), Has("rotary_dim")]), Refuse("with rotary_dim and no model_type, that may be GPT-J, \
            whose pairs are interleaved, or Phi, whose pairs are half-split")),
        (All(&[Has("n_embd"), Lacks("rope_theta"), Lacks("rope_parameters"), Lacks("rotary_emb_base"), Lacks("rotary_pct")]),
            Refuse("Llama has no such key, and the file has no model_type or base to show that it uses RoPE")),
    ]);

/// A config without a file, which has no layers and no length until it is given them.
pub static BUILT_IN_CODE: Family = family("").generic().layers(0).no_length();
