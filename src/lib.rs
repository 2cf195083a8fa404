//! Rotary position embeddings (RoPE) for Candle: a model's own rotation from its
//! `config.json` or GGUF file, applied to q and k in one fused op on CPU, CUDA or Metal.
//!
#![cfg_attr(feature = "candle", doc = "```")]
#![cfg_attr(not(feature = "candle"), doc = "```ignore")]
//! use candle_core::{DType, Device, Tensor};
//! use candle_rope::{LayerEmbeddings, RopeConfig};
//!
//! let config_json = r#"{"model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32,
//!     "rope_theta": 500000.0, "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}"#;
//! let config = RopeConfig::from_json(config_json)?;
//! let ropes = LayerEmbeddings::new(&config, &Device::Cpu)?;
//!
//! // [batch, heads, tokens, head_dim], with any strides.
//! let q = Tensor::ones((1, 32, 7, 128), DType::BF16, &Device::Cpu)?;
//! let k = Tensor::ones((1, 8, 7, 128), DType::BF16, &Device::Cpu)?;
//!
//! // Make the rotations once for each forward pass, and apply one in each layer.
//! let rotations = ropes.at(0..7)?;
//! let (q, k) = rotations[0].apply(&q, &k)?;
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! Every variant of RoPE is data for that one op: pair `i` of a token rotates by
//! `position[axis[i]] * frequency[i]`, and is multiplied by the attention factor.
//!
//! | To | Use |
//! |---|---|
//! | read a `config.json`, or override it | [`RopeConfig`], [`RopeParameters`] |
//! | fill your own `Config` from the same file | [`RopeConfig::parse`] |
//! | read a GGUF file | [`RopeConfig::from_gguf`] |
//! | read a vision tower or an unknown model | [`ConfigReader`] |
//! | match on why a file was refused | [`ErrorKind`] |
//! | apply a model's scale on q | [`RopeConfig::take_query_scale`] |
//! | serve layers that rotate differently, or not at all | [`LayerEmbeddings`] |
//! | tell which requests may share cached keys | [`FrequencyKey`] |
//! | say where tokens are, and how long their sequence is | [`Positions`] |
//! | number the tokens of images, video and audio | [`RopeConfig::numbering`], [`positions`] |
//! | rotate in place | [`Rotation::apply_in_place`] |
//! | norm, rotate and fill a KV cache in one call | [`Rotation::run`], [`HeadNorm`], [`Destination`] |
//! | move keys that are already rotated | [`RotaryEmbedding::shift`], [`Rotation::apply_in_cache`] |
//! | speed up a model that calls `candle_nn::rotary_emb` | [`rotary_emb`] |
//! | give a kernel of your own the angles | [`Rotation::cos_sin`] |
//! | learn whether a GPU runs this crate's kernels | [`KernelPath`] |
//! | use a scheme that this crate lacks | [`Frequencies`], [`Rotation::from_cos_sin`] |
//!
//! The features `cuda` and `metal` add the GPU back ends, and switch on Candle's own. Without the
//! default feature `candle`, the crate only reads configs, and has no Candle in its dependencies:
//! [`RopeConfig::frequencies`] and [`RopeConfig::fill_cos_sin`] then feed kernels of your own.

// The tables and the config hold what only the embedding and the ids read, and link to them.
#![cfg_attr(
    not(feature = "candle"),
    allow(dead_code, rustdoc::broken_intra_doc_links)
)]

mod config;
mod convention;
#[cfg(feature = "candle")]
mod embedding;
mod error;
mod frequencies;
mod layout;
#[cfg(test)]
mod manual_tables;
mod models;
#[cfg(feature = "candle")]
mod operand;
#[cfg(feature = "candle")]
mod ops;
mod pairing;
#[cfg(feature = "candle")]
pub mod positions;
mod query_scale;
#[cfg(feature = "candle")]
pub mod rotary_emb;
#[cfg(feature = "candle")]
mod rotation;
mod setting;

pub use config::{ConfigReader, Note, NoteKind, RopeConfig, RopeParameters};
pub use convention::{Direction, RotarySlice, Tower};
#[cfg(feature = "candle")]
pub use embedding::{
    CountedPositions, Delta, LayerEmbeddings, LayerRotations, Positions, RotaryEmbedding,
};
pub use error::{Error, ErrorKind, Result};
pub use frequencies::{AxialLayout, Frequencies, FrequencyKey, MropeLayout};
pub use layout::HeadLayout;
#[cfg(feature = "candle")]
pub use operand::{Destination, HeadNorm, Operand, SlotMapping};
#[cfg(feature = "candle")]
pub use ops::KernelPath;
pub use pairing::Pairing;
pub use query_scale::QueryScale;
#[cfg(feature = "candle")]
pub use rotation::Rotation;
pub use setting::{Origin, Setting};

/// Runs the snippets of the manual as tests.
#[cfg(all(doctest, feature = "candle"))]
mod manual {
    macro_rules! pages {
        ($($name:ident: $path:literal,)*) => {
            $(#[doc = include_str!($path)] mod $name {})*
        };
    }

    pages! {
        readme: "../README.md",
        backends: "../docs/backends.md",
        configs: "../docs/configs.md",
        models: "../docs/models.md",
        gguf: "../docs/gguf.md",
        multimodal: "../docs/multimodal.md",
        porting: "../docs/porting.md",
        positions: "../docs/positions.md",
        serving: "../docs/serving.md",
        context: "../docs/context.md",
        training: "../docs/training.md",
    }
}
