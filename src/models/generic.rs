//! The rows that stand for no model in particular, and what shows that a file is not a Llama.

use super::row::{Family, family};
use super::when::When::{self, All, Any, Has, Holds, IsNot, Lacks};
use crate::convention::{FULL, SLIDING};

/// A file with no type and no known format, with the older spellings that are unambiguous.
#[rustfmt::skip]
pub static LLAMA: Family = family("").generic().channels(None)
    .keys(&[("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"), ("hidden_size", "n_embd"),
        ("num_attention_heads", "n_head")]);

/// An unknown model whose user has stated how it rotates. Nothing has a default.
#[rustfmt::skip]
pub static STATED: Family = Family { sizes: None, ..family("") }.generic().channels(None).layers(0).no_length().no_theta()
    .keys(&[("rope_theta", "rope_theta"), ("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"),
        ("hidden_size", "hidden_size"), ("hidden_size", "n_embd"), ("hidden_size", "d_model"), ("hidden_size", "dim"),
        ("num_attention_heads", "n_head"), ("num_attention_heads", "n_heads"), ("num_attention_heads", "num_heads"),
        ("num_hidden_layers", "n_layer"), ("num_hidden_layers", "n_layers"), ("num_hidden_layers", "num_layers")]);

/// A config without a file, which has no layers and no length until it is given them.
pub static BUILT_IN_CODE: Family = family("").generic().layers(0).no_length();

/// Where these rows find a base, and the number of channels that turn.
#[rustfmt::skip]
pub const HAS_BASE: When = Any(&[Has("rope_theta"), Has("rotary_emb_base"), Has("rope_parameters"), Has("rope_scaling.rope_theta")]);
#[rustfmt::skip]
pub const HAS_WIDTH: When = Any(&[Has("partial_rotary_factor"), Has("rotary_pct"), Has("rotary_dim"),
    Has("rope_parameters.partial_rotary_factor")]);

/// Signs that a file with no type is of a model that rotates otherwise than Llama.
#[rustfmt::skip]
pub static ROTATES_OTHERWISE: &[(When, &str)] = &[
    (All(&[Has("n_embd"), Has("rotary_dim")]),
        "with rotary_dim may be GPT-J, whose pairs are interleaved, or Phi, whose pairs are half-split"),
    (Any(&[Has("logit_scale"), Has("multi_query_group_num"), Has("multi_query_attention"), Has("add_qkv_bias"),
        Has("kv_lora_rank"), Has("attention_chunk_size"), Has("moe_k")]),
        "is a key of models whose pairs are interleaved"),
    (Any(&[Has("cross_attention_layers"), Has("full_attn_idxs"), Has("attn_layer_indices"), Has("block_types"),
        Has("hybrid_override_pattern"), Has("attn_layer_period"), Has("full_attention_interval"), Has("mamba_d_state"),
        Has("attn_type_list")]),
        "is a key of models that rotate only some layers, or none"),
    (All(&[Holds("layer_types", SLIDING), Holds("layer_types", FULL), Has("sliding_window"),
        Lacks("rope_parameters.full_attention")]),
        "mixes two kinds of layer, which some models rotate alike and others do not"),
    (All(&[Any(&[Has("patch_size"), Has("num_channels"), Has("in_channels")]), Lacks("vocab_size"),
        Lacks("rope_parameters.axial_layout"), Lacks("rope_parameters.axes_dims")]),
        "is a key of models of images or sound"),
];

/// Signs that a file with no type and no base is of a model that may have any base, or no RoPE.
#[rustfmt::skip]
pub static MAY_NOT_ROTATE: &[(When, &str)] = &[
    (Has("auto_map"), "names code of the model's own"),
    (All(&[Has("n_embd"), Lacks("rotary_pct")]), "is not a key of Llama's"),
    (All(&[IsNot("hidden_act", "silu"), IsNot("hidden_act", "swish")]), "is not Llama's"),
];

/// The words of keys that show the same. They are those of BERT, GPT-2, OPT, T5, CLIP and their kin.
pub const WORDS_OF_OTHER_MODELS: &str = "pdrop prob probs layerdrop layernorm epsilon ctx position positions pos relative \
    encoder decoder activation embedding embed projection proj image patch channels mel conv mamba ssm state pooler \
    classifier parallel qkv";
/// Keys that show the same, though their words are also in Llama's keys.
pub const KEYS_OF_OTHER_MODELS: &str =
    "type_vocab_size layer_norm_eps do_layer_norm_before ffn_dim";
