//! The rows that stand for no model in particular, and what shows that a file is not a Llama.

use super::row::{Family, family};
use super::when::When::{self, All, Any, Has, Lacks, Not};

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

/// Where these rows find a base, and the number of channels that rotate.
#[rustfmt::skip]
pub const HAS_BASE: When = Any(&[Has("rope_theta"), Has("rotary_emb_base"), Has("rope_parameters"), Has("rope_scaling.rope_theta")]);
#[rustfmt::skip]
pub const HAS_WIDTH: When = Any(&[Has("partial_rotary_factor"), Has("rotary_pct"), Has("rotary_dim"),
    Has("rope_parameters.partial_rotary_factor")]);

/// What a file with no type may have besides rope keys and sizes, and still be taken for a Llama.
pub const OTHER_BARE_KEYS: &str = "max_position_embeddings model_type num_key_value_heads";

/// Signs that even such a file is of a model that rotates otherwise than Llama, or not at all.
#[rustfmt::skip]
pub static ROTATES_OTHERWISE: &[(When, &str)] = &[
    (All(&[Has("n_embd"), Has("rotary_dim")]),
        "with rotary_dim may be GPT-J, whose pairs are interleaved, or Phi, whose pairs are half-split"),
    (All(&[Has("n_embd"), Lacks("rotary_pct"), Not(&HAS_BASE)]), "with no base may be GPT-2, which does not rotate"),
];
