//! The names under which values pass from a front end to `resolve`, which are Hugging Face's.

pub type Key = &'static str;

pub const ROPE_TYPE: Key = "rope_type";
pub const THETA: Key = "rope_theta";
/// The share of a head that is rotated.
pub const PARTIAL: Key = "partial_rotary_factor";
/// The number of channels that are rotated.
pub const ROTARY_DIM: Key = "rotary_dim";
pub const HEAD_DIM: Key = "head_dim";
pub const MAX_LEN: Key = "max_position_embeddings";
pub const TRAINED_LEN: Key = "original_max_position_embeddings";
/// The channels of each position axis, in axial RoPE.
pub const AXES_DIMS: Key = "axes_dims";
pub const PAIRING: Key = "pairing";
pub const DIRECTION: Key = "direction";
pub const ROTARY_SLICE: Key = "rotary_slice";

/// These go with any rope type. See `scaling::extras`.
pub const DIVISORS: Key = "frequency_factors";
pub const LONG_DIVISORS: Key = "long_frequency_factors";
pub const ATTENTION_MULTIPLIER: Key = "attention_multiplier";
/// The logarithm of a learned factor for each pair's frequency.
pub const LEARNED_ALPHA: Key = "learned_alpha";
/// Replaces the factor on the softmax scale that the scaling would give.
pub const SOFTMAX_FACTOR: Key = "softmax_scale_factor";

/// The strength of Ministral's scale on q, which is kept among the rope parameters.
pub const SCALING_BETA: Key = "llama_4_scaling_beta";
