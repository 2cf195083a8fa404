//! Choices that a file does not state.

use serde::{Deserialize, Serialize};

/// Which way a pair turns as the position grows.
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
