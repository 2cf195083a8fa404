//! Choices that a file does not state. A row of `models` makes them, and `config` follows them.

use serde::{Deserialize, Serialize};

use crate::{AxialLayout, MropeLayout};

/// Which way a pair rotates as the position grows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Direction {
    /// `(a, b)` becomes `(a cos - b sin, a sin + b cos)`, as in nearly every model.
    #[default]
    Counterclockwise,
    /// `(a, b)` becomes `(a cos + b sin, b cos - a sin)`, as in nanochat.
    Clockwise,
}

/// Which end of a head is rotated, where only part of it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum RotarySlice {
    /// The first channels, as in GPT-NeoX and Phi.
    #[default]
    Leading,
    /// The last channels, as in DeepSeek V4.
    Trailing,
}

/// A part of a model that has a rotation of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tower {
    /// The language model, or the decoder of an encoder-decoder.
    Text,
    /// The image encoder, or the memory attention of a video tracker.
    Vision,
}

/// The layer types that any model has, whether or not its file names them.
pub const FULL: &str = "full_attention";
pub const SLIDING: &str = "sliding_attention";

/// How a model reads its values, where models differ.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub axes: Axes,
    pub width: Width,
    /// Whether overrides that name no layer type reach this class.
    pub takes_flat_overrides: bool,
    /// The rope types that the file may name, if not all.
    pub only_types: Option<&'static [&'static str]>,
    /// Whether the file may ask for axial RoPE though `axes` is another.
    pub may_be_axial: bool,
    /// Whether every scaling comes with `short_mscale` and `long_mscale`.
    pub needs_mscales: bool,
    /// Whether `mscale_all_dim` scales the softmax.
    pub scales_softmax: bool,
    /// Whether engines disagree on that, so that the caller has to choose.
    pub softmax_is_disputed: bool,
    /// Whether the frequencies depend on a weight, which the caller has to give.
    pub has_learned_alpha: bool,
    /// Whether `dynamic` starts at a stated trained length, and not at the advertised one.
    pub dynamic_starts_at_trained_len: bool,
    /// Whether the square of the attention factor scales the softmax too.
    pub attention_factor_scales_softmax: bool,
    /// Whether cyclic sections have to add up, as those of the other layouts do.
    pub sections_must_add_up: bool,
    /// Whether the reference implementation rotates the whole head unless there is scaling.
    pub unscaled_is_whole_upstream: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Axes {
    One,
    Mrope(MropeLayout),
    Axial(AxialLayout),
}

/// What gives the number of rotated channels. An overriding `partial_rotary_factor` always does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Width {
    /// A stated `partial_rotary_factor`, else `rotary_dim`, else a default fraction.
    Fraction,
    /// `rotary_dim`, else a fraction.
    Channels,
    /// Nothing: q and k hold only the rotated channels.
    Whole,
}

impl Rules {
    /// Llama's.
    pub const PLAIN: Self = Self {
        axes: Axes::One,
        width: Width::Fraction,
        takes_flat_overrides: true,
        only_types: None,
        may_be_axial: false,
        needs_mscales: false,
        scales_softmax: false,
        softmax_is_disputed: false,
        has_learned_alpha: false,
        attention_factor_scales_softmax: false,
        dynamic_starts_at_trained_len: false,
        sections_must_add_up: false,
        unscaled_is_whole_upstream: false,
    };
}
