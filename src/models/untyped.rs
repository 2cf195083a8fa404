//! The formats that have no `model_type`, and how each is told by its keys.

use super::layers::Rotated::ByNoRopeLayers;
use super::row::Head::{AlwaysSplit, Fixed};
use super::row::Then::{Change, Refuse, Scale};
use super::row::{Family, ScaleRule, own_code};
use super::shared::GPT_OSS;
use super::when::When::{
    self, All, Always, Any, Architecture, Exceeds, Has, Is, IsNot, Lacks, Off, On,
};
use crate::{Pairing, RotarySlice};

/// The first that fits names a row below.
#[rustfmt::skip]
pub static SIGNATURES: &[(When, &str)] = &[
    (Any(&[Has("initial_context_length"), Has("rope_ntk_alpha")]), "gpt_oss_original"),
    (All(&[Has("dim"), Has("n_heads"), Any(&[Has("moe_args"), Has("nope_layer_interval")])]), "meta_llama4_params"),
    (All(&[Has("dim"), Has("n_heads"), Lacks("use_scaled_rope"), Any(&[Has("head_dim"), Has("yarn")])]), "mistral_params"),
    (All(&[Has("dim"), Has("n_heads"), Has("qk_rope_head_dim")]), "deepseek_inference"),
    (All(&[Has("dim"), Has("n_heads")]), "meta_params"),
    (MOSHI, "moshi_original"),
    (All(&[Architecture("xlmroberta"), ROTARY]), "jina_xlm_roberta"),
    (All(&[Has("use_rotary_positional_embeddings"), Has("attention_head_dim"), Has("temporal_compression_ratio")]),
        "CogVideoXTransformer3DModel"),
];

/// The shape of a `params.json`, in which no model of transformers keeps its sizes.
pub const PARAMS: When = All(&[Has("dim"), Has("n_heads"), Lacks("hidden_size")]);
#[rustfmt::skip]
const SMALL_LLAMA_3_2: When = Any(&[All(&[Is("dim", "2048"), Is("n_layers", "16")]), All(&[Is("dim", "3072"), Is("n_layers", "28")])]);
const ROTARY: When = Is("position_embedding_type", "rotary");
const MOSHI: When = All(&[Has("positional_embedding"), Has("dim"), Has("num_heads")]);

/// The types that converters add to a maker's own file, whose weights keep their order. The first
/// row that fits names one below.
#[rustfmt::skip]
pub static ADDED_TYPES: &[(&str, When, &str)] = &[
    ("deepseek_v2 deepseek_v3", All(&[PARAMS, Has("qk_rope_head_dim")]), "deepseek_inference"),
    ("gpt_oss", All(&[Any(&[Has("rope_ntk_alpha"), Has("rope_scaling_factor")]), Lacks("rope_scaling"), Lacks("rope_parameters")]),
        "gpt_oss_original"),
    ("llama llama4", All(&[PARAMS, Any(&[Has("moe_args"), Has("nope_layer_interval")])]), "meta_llama4_params"),
    ("llama", PARAMS, "meta_params"),
    ("mistral mixtral", PARAMS, "mistral_params"),
    ("hibiki moshi stt tts", MOSHI, "moshi_original"),
    ("xlm-roberta", ROTARY, "jina_xlm_roberta"),
];

/// Of Meta and Mistral, and of ExecuTorch, torchchat and MLX, which read their files.
const OTHER_PARAMS_KEYS: &str = "attention_qkv_bias block_size bos_token_id causal dropout dtype eos_token_id \
    ffn_dim_multiplier ffn_exp hidden_dim kv_lora_rank llama_4_scaling lora lora_args max_batch_size max_context_len \
    max_position_embeddings max_seq_len model_parallel moe moe_args multimodal multiple_of n_kv_heads n_local_heads norm_eps \
    attention_chunk_size attn_scale attn_temperature_tuning floor_scale pad_token_id q_lora_rank qk_nope_head_dim quantization \
    qk_norm_before_rope quantization_args quantization_config ragged_attention sliding_window softmax_tempering \
    tie_word_embeddings tied_embeddings torch_dtype use_biases use_flash use_qk_norm use_tiktoken v_head_dim vision_args \
    vision_chunk_size vision_encoder vision_max_num_chunks vision_num_cross_attention_layers vocab_size yarn";
const OTHER_DEEPSEEK_KEYS: &str = "dtype index_head_dim index_n_heads index_topk inter_dim kv_lora_rank max_batch_size \
    moe_inter_dim n_activated_experts n_dense_layers n_expert_groups n_limited_groups n_routed_experts n_shared_experts \
    q_lora_rank qk_nope_head_dim route_scale scale_fmt score_func v_head_dim vocab_size";
const OTHER_GPT_OSS_KEYS: &str = "experts_per_token intermediate_size max_position_embeddings num_experts \
    num_key_value_heads sliding_window swiglu_limit vocab_size";

/// The `architectures` that are not named after their model type.
pub static ARCHITECTURES: &[(&str, &str)] = &[("LongcatFlashNgram", "longcat_flash")];

#[rustfmt::skip]
pub static FORMATS: &[Family] = &[
    own_code("deepseek_inference").interleaved().latent(64).theta(1e4).layers(27).length(16384).other_keys(OTHER_DEEPSEEK_KEYS)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("max_position_embeddings", "max_seq_len"), ("original_max_position_embeddings", "original_seq_len"),
            ("factor", "rope_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow"), ("mscale_all_dim", "mscale")])
        .cases(&[
            (Exceeds([("max_seq_len", 16384), ("original_seq_len", 4096)]), Scale(r#"{"rope_type": "yarn",
                "factor": 40, "original_max_position_embeddings": 4096, "attention_factor": 1, "mscale_all_dim": 1}"#)),
            (Has("index_head_dim"), Change(|row| row.indexer(Pairing::HalfSplit, RotarySlice::Leading))),
        ]),
    own_code("gpt_oss_original").head(Fixed(64)).theta(1.5e5).layers(36).other_keys(OTHER_GPT_OSS_KEYS)
        .keys(&[("factor", "rope_scaling_factor"), ("original_max_position_embeddings", "initial_context_length"),
            ("beta_fast", "rope_ntk_beta"), ("beta_slow", "rope_ntk_alpha")])
        .cases(&[(Always, Scale(GPT_OSS))]),
    own_code("jina_xlm_roberta").head(AlwaysSplit).theta(1e4).keys(&[("rope_theta", "rotary_emb_base")]),
    own_code("meta_llama4_params").interleaved().theta(5e5).other_keys(OTHER_PARAMS_KEYS)
        // Meta's code leaves the temperature to the caller. transformers and llama.cpp apply it to the same weights.
        .scale(ScaleRule::Temperature)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("no_rope_layer_interval", "nope_layer_interval"), ("factor", "rope_scaling_factor"),
            ("high_freq_factor", "rope_high_freq_factor")])
        .cases(&[
            (Has("nope_layer_interval"), Change(|row| row.rotated(ByNoRopeLayers))),
            (On("use_scaled_rope"), Scale(r#"{"rope_type": "llama3", "factor": 16, "low_freq_factor": 1,
                "high_freq_factor": 1, "original_max_position_embeddings": 8192}"#)),
        ]),
    own_code("meta_params").interleaved().theta(1e4).layers(32).other_keys(OTHER_PARAMS_KEYS)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("max_position_embeddings", "max_seq_len"), ("rope_theta", "rope_theta"), ("rope_theta", "rope_base"),
            ("factor", "rope_scale_factor"), ("factor", "rope_scaling_factor")])
        .cases(&[
            (Off("rope_traditional"), Change(|row| row.half_split())),
            (All(&[Has("rope_scaling.low_freq_factor"), Lacks("rope_scaling.rope_type"), Lacks("rope_scaling.type")]),
                Scale(r#"{"rope_type": "llama3"}"#)),
            (On("use_scaled_rope"), Scale(r#"{"rope_type": "llama3", "factor": 8, "low_freq_factor": 1,
                "high_freq_factor": 4, "original_max_position_embeddings": 8192}"#)),
            // Llama 3.2 1B and 3B were trained with 32, though Meta's code has 8 for every size.
            (All(&[On("use_scaled_rope"), SMALL_LLAMA_3_2]), Scale(r#"{"rope_type": "llama3", "factor": 32,
                "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}"#)),
        ]),
    own_code("mistral_params").interleaved().theta(1e6).other_keys(OTHER_PARAMS_KEYS)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("factor", "yarn.factor"), ("original_max_position_embeddings", "yarn.original_max_position_embeddings"),
            ("beta_fast", "yarn.beta"), ("beta_slow", "yarn.alpha")])
        .cases(&[
            // For a file with a window and no base, Mistral's code has had both 1e4 and 1e6.
            (Has("sliding_window"), Change(|row| row.no_theta())),
            // These are the bases in the code of the converter that adds the type.
            (Is("model_type", "mistral"), Change(|row| row.theta(1e4))),
            (Is("model_type", "mixtral"), Change(|row| row.theta(1e6))),
            (All(&[IsNot("rope_theta", "1e6"), Is("model_type", "mixtral")]),
                Refuse("the code that reads such a file has a base of 1e6 whatever the file says, so either may be meant")),
            (Has("qk_rope_head_dim"), Change(|row| row.latent(64))),
            (Has("yarn"), Scale(r#"{"rope_type": "yarn"}"#)),
            (All(&[Has("yarn"), Has("qk_rope_head_dim")]),
                Scale(r#"{"rope_type": "yarn", "attention_factor": 1, "mscale_all_dim": 1}"#)),
            (All(&[Has("yarn"), Off("yarn.apply_scale")]), Scale(r#"{"rope_type": "yarn", "attention_factor": 1}"#)),
        ]),
    own_code("moshi_original").interleaved().head(AlwaysSplit).theta(1e4)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "num_heads"), ("num_hidden_layers", "num_layers"),
            ("rope_theta", "max_period"), ("max_position_embeddings", "context")])
        .cases(&[(IsNot("positional_embedding", "rope"), Refuse("the only known kind is rope"))]),
];
