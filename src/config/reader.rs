//! The choices that have to be made before a file can be read.

use std::sync::Arc;

use candle_core::Result;

use super::convention::Tower;
use super::json::document::Document;
use super::limits::MAX_BYTES;
use super::overrides::Overrides;
use super::parameters::RopeParameters;
use super::request::{Request, Source};
use super::rope_config::RopeConfig;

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
    overrides: Overrides,
}

impl ConfigReader {
    /// The size of the largest file that is read.
    pub const MAX_BYTES: usize = MAX_BYTES;

    /// A reader of the text tower, or of the only tower of a vision model.
    pub fn new() -> Self {
        Self::default()
    }

    /// Reads this tower, and fails if the model has none.
    pub fn tower(mut self, tower: Tower) -> Self {
        self.overrides.tower = Some(tower);
        self
    }

    /// Follows the conventions and defaults of a known `model_type`, such as `"llama"`, instead
    /// of those that the file names.
    pub fn convention(mut self, model_type: impl Into<String>) -> Self {
        self.overrides.convention = Some(model_type.into());
        self
    }

    /// States the head size, for a file that keeps it under a key of its own.
    pub fn head_dim(mut self, head_dim: usize) -> Self {
        self.overrides.head_dim = Some(head_dim);
        self
    }

    /// Like [`RopeConfig::with_parameters`], but also for a file that is incomplete without them.
    pub fn parameters(mut self, parameters: RopeParameters) -> Self {
        self.overrides.parameters.merge(parameters);
        self
    }

    /// Resolves the bytes or text of a `config.json`.
    pub fn read(&self, json: impl AsRef<[u8]>) -> Result<RopeConfig> {
        self.run(Source::Json(Arc::new(Document::parse(json.as_ref())?)))
    }

    fn run(&self, source: Source) -> Result<RopeConfig> {
        let overrides = self.overrides.clone();
        RopeConfig::run(Request { source, overrides })
    }
}

/// Reading a file.
impl RopeConfig {
    /// Reads a whole Hugging Face `config.json` and picks its text tower.
    ///
    /// Fails on an unknown `model_type`, on a model whose RoPE cannot be expressed, and on a
    /// missing or bad value. [`ConfigReader`] reads vision towers and unknown models.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        ConfigReader::new().read(json)
    }
}
