//! Values that several rows share, or that are too long for one.

use super::layers::*;
use super::row::{Aliases, Then};
use super::when::When;
use crate::query_scale::Growth;

pub const WINDOW_PATTERN: &str = "sliding_window_pattern";

pub const BLOCK_TYPES: Aliases = &[("layer_types", "layers_block_type")];
pub const DBRX_KEYS: Aliases = &[
    ("hidden_size", "d_model"),
    ("num_attention_heads", "n_heads"),
    ("num_hidden_layers", "n_layers"),
    ("max_position_embeddings", "max_seq_len"),
    ("rope_theta", "attn_config.rope_theta"),
];
pub const GPTJ_KEYS: Aliases = &[
    ("hidden_size", "n_embd"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("max_position_embeddings", "n_positions"),
];
/// The sizes in a `params.json`.
pub const PARAMS_KEYS: Aliases = &[
    ("hidden_size", "dim"),
    ("num_attention_heads", "n_heads"),
    ("num_hidden_layers", "n_layers"),
    ("max_position_embeddings", "max_seq_len"),
];
pub const NEOX_KEYS: Aliases = &[
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_pct"),
];

pub const COMMON_KEYS: &[&str] = &["rope_theta", "partial_rotary_factor"];
/// For models that have a base of 10000 in their code, and read no `rope_parameters`.
pub const FIXED_BASE: &[&str] = &["rope_theta", "partial_rotary_factor", "rope_parameters"];

pub const TWO_CSMS: &str = "Pairing::HalfSplit under transformers' tensor names, and Pairing::Interleaved in Sesame's \
    original, which Candle's csm loads";
pub const ROTATES_V: &str = "this model rotates v as well as q and k";
pub const ROTATES_OUTPUT: &str =
    "this model also rotates the output of attention back by the position of the query";
/// Beam's scale on q, in its unrotated layers.
pub const BEAM_SCALE: Growth = Growth::Power {
    exponent: 0.1,
    period: 2048,
};

pub const YARN_IS_LONGROPE: Aliases = &[("yarn", "longrope")];
pub const NOMIC_KEYS: Aliases = &[
    ("hidden_size", "n_embd"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_emb_fraction"),
    ("factor", "rotary_scaling_factor"),
    ("original_max_position_embeddings", "max_trained_positions"),
    // Where a file has both lengths, transformers reads the first.
    ("max_position_embeddings", "max_position_embeddings"),
    ("max_position_embeddings", "n_positions"),
];
pub const NOMIC_OVERLOOKED: &[&str] =
    &["n_embd", "n_head", "rotary_emb_base", "rotary_emb_fraction"];

pub const HALF: &str = r#"{"partial_rotary_factor": 0.5}"#;
pub const FIXED_HALF: &str = r#"{"rope_theta": 1e4, "partial_rotary_factor": 0.5}"#;
pub const APERTUS: &str = r#"{"rope_type": "llama3", "rope_theta": 1.2e7, "factor": 8,
    "original_max_position_embeddings": 8192, "low_freq_factor": 1, "high_freq_factor": 4}"#;
pub const CWM: &str = r#"{"rope_type": "llama3", "rope_theta": 1e6, "factor": 16,
    "original_max_position_embeddings": 8192, "low_freq_factor": 1, "high_freq_factor": 4}"#;
pub const GPT_OSS: &str = r#"{"rope_type": "yarn", "factor": 32,
    "original_max_position_embeddings": 4096, "truncate": false}"#;
pub const HIGGS: &str = r#"{"rope_type": "llama3", "rope_theta": 5e5, "factor": 32,
    "original_max_position_embeddings": 1024, "low_freq_factor": 0.125, "high_freq_factor": 0.5}"#;
pub const MINISTRAL3: &str = r#"{"rope_type": "yarn", "rope_theta": 1e6, "factor": 16,
    "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}"#;
pub const MISTRAL4: &str = r#"{"rope_type": "yarn", "rope_theta": 1e4, "factor": 128,
    "original_max_position_embeddings": 8192, "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}"#;
pub const MISTRAL_LARGE4: &str = r#"{"rope_type": "yarn", "rope_theta": 1e4, "factor": 2048,
    "original_max_position_embeddings": 512, "attention_factor": 1}"#;

pub const DEEPSEEK_V4: &[LayerType] = &[
    layer("main", 1e4)
        .also(&[SLIDING])
        .theta_key("rope_theta")
        .preset(r#"{"partial_rotary_factor": 0.125}"#),
    layer("compress", 1e4)
        .also(&[
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ])
        .theta_key("compress_rope_theta")
        .preset(r#"{"rope_theta": 1.6e5, "partial_rotary_factor": 0.125}"#)
        .flat(Flat::KeepsTheta(r#"{"attention_factor": 1}"#)),
];
pub const DEEPSEEK_V4_PATTERN: Pattern = pattern(1, |_| "compress")
    .older_list("compress_ratios", ["main", "compress"])
    .allows_extra_layers();

pub const DOTS3: &[LayerType] = &[
    layer(INDEXED, 8e7)
        .also(&[FULL])
        .theta_key("rope_theta")
        .takes_flat(),
    layer(SLIDING, 8e7)
        .theta_key("swa_rope_theta")
        .preset(r#"{"rope_theta": 5e4}"#)
        .own_head(OwnHead::SlidingLatent)
        .takes_flat(),
];
pub const DOTS3_PATTERN: Pattern = pattern(4, |place| match (place.index, place.phase()) {
    (0, _) | (_, 1) => INDEXED,
    _ => SLIDING,
});

pub const GEMMA3: &[LayerType] = &[
    layer(FULL, 1e6).theta_key("rope_theta").takes_flat(),
    layer(SLIDING, 1e4).theta_key("rope_local_base_freq"),
];
pub const GEMMA4: &[LayerType] = &[
    layer(FULL, 1e6)
        .preset(r#"{"rope_type": "proportional", "partial_rotary_factor": 0.25}"#)
        .own_head(OwnHead::Global),
    layer(SLIDING, 1e4).whole_head(),
];
/// ExecuTorch's files give each layer type its values at the top level, under Gemma 3's keys.
#[rustfmt::skip]
pub const GEMMA4_CASES: &[(When, Then)] = &[(
    When::All(&[When::Any(&[When::Has("rope_local_base_freq"), When::Has("partial_rotary_factor")]), When::Lacks("rope_parameters")]),
    Then::Change(|row| row.layer_types(GEMMA4_AT_THE_TOP).overlooked(&["partial_rotary_factor"])),
)];
const GEMMA4_AT_THE_TOP: &[LayerType] = &[
    GEMMA4[0].theta_key("rope_theta").theta_overlooked(),
    GEMMA4[1]
        .theta_key("rope_local_base_freq")
        .theta_overlooked(),
];

pub const LFM3: &[LayerType] = &[
    layer(FULL, 1e6).preset(r#"{"rope_type": "proportional", "partial_rotary_factor": 0.5}"#),
    layer(SLIDING, 1e6)
        .preset(r#"{"rope_theta": 1e4}"#)
        .whole_head(),
];
pub const LFM3_PATTERN: Pattern = pattern(4, |place| match (place.index, place.phase()) {
    (_, 2) => FULL,
    (1.., 0) => SLIDING,
    _ => CONV,
});

pub const MIMO_V2: &[LayerType] = &[
    layer(FULL, 5e6)
        .takes_flat()
        .theta_key("rope_theta")
        .theta_overlooked(),
    layer(SLIDING, 1e4)
        .theta_key("swa_rope_theta")
        .theta_overlooked()
        .own_head(OwnHead::Sliding)
        .flat(Flat::KeepsTheta("{}")),
];
pub const MIMO_V2_PATTERN: Pattern =
    Pattern::UNTYPED.older_list("hybrid_layer_pattern", [FULL, SLIDING]);

pub const MODERNBERT: &[LayerType] = &[
    layer(FULL, 1.6e5)
        .theta_key("global_rope_theta")
        .takes_flat(),
    layer(SLIDING, 1e4)
        .theta_key("local_rope_theta")
        .takes_flat(),
];
pub const NEOMME: &[LayerType] = &[
    layer(FULL, 1e6).theta_key("rope_theta").partial(0.25),
    layer(SLIDING, 1e4).theta_key("rope_theta").whole_head(),
];
pub const OLMO3: &[LayerType] = &[
    layer(FULL, 5e5).theta_key("rope_theta").takes_flat(),
    layer(SLIDING, 5e5)
        .theta_key("rope_theta")
        .theta_overlooked(),
];
pub const STEP3: &[LayerType] = &[
    layer(FULL, 1e4).theta_key("rope_theta").takes_flat(),
    layer(SLIDING, 1e4).theta_key("rope_theta"),
];

pub const QWEN3_NEXT_PATTERN: Pattern = linear_then_full(4).key("full_attention_interval");
pub const QWEN4_PATTERN: Pattern = pattern(
    4,
    |place| if place.ends_period() { INDEXED } else { LINEAR },
)
.key("full_attention_interval");

/// `c c A c A c`
pub fn between_convolutions(place: Place, attention: &'static str) -> &'static str {
    let is_inner = place.index > 0 && !place.is_last();
    if is_inner && place.phase() == 0 {
        attention
    } else {
        CONV
    }
}
