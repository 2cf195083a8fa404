//! The choices that have to be made before a file can be read.

use std::sync::Arc;

use candle_core::Result;
use serde::Serialize;

use super::json::Document;
use super::resolve::Request;
use super::{RopeConfig, RopeParameters};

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

/// Reads a `config.json` where [`RopeConfig::from_json`] is not enough.
///
/// ```
/// use candle_rope::{ConfigReader, Pairing, Tower};
///
/// let json = r#"{"model_type": "qwen2_vl", "vision_config": {"embed_dim": 1280, "num_heads": 16}}"#;
/// let vision = ConfigReader::new().tower(Tower::Vision).read(json)?;
/// assert_eq!(vision.head_dim()?, 80);
///
/// let json = r#"{"model_type": "my_model", "hidden_size": 512, "num_attention_heads": 8}"#;
/// let mine = ConfigReader::new().convention("cohere").read(json)?;
/// assert_eq!(mine.pairing()?, Pairing::Interleaved);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ConfigReader {
    request: Request,
}

impl ConfigReader {
    /// The size of the largest file that is read.
    pub const MAX_BYTES: usize = 16 << 20;

    /// A reader of the text tower, or of the only tower of a vision model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads this tower, and fails if the model has none.
    pub fn tower(mut self, tower: Tower) -> Self {
        self.request.tower = Some(tower);
        self
    }

    /// Follows the conventions and defaults of a known `model_type`, such as `"llama"`, instead
    /// of those that the file names.
    pub fn convention(mut self, model_type: impl Into<String>) -> Self {
        self.request.convention = Some(model_type.into());
        self
    }

    /// States the head size, for a file that keeps it under a key of its own.
    pub fn head_dim(mut self, head_dim: usize) -> Self {
        self.request.set("head_dim", head_dim);
        self
    }

    /// Like [`RopeConfig::with_parameters`], but also for a file that is incomplete without them.
    pub fn parameters(mut self, parameters: RopeParameters) -> Self {
        self.request.parameters.merge(parameters);
        self
    }

    /// Resolves the bytes or text of a `config.json`.
    pub fn read(&self, json: impl AsRef<[u8]>) -> Result<RopeConfig> {
        RopeConfig::resolve(Request {
            document: Some(Arc::new(Document::parse(json.as_ref())?)),
            ..self.request.clone()
        })
    }
}
