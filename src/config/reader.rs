//! The choices that have to be made before a file can be read.

use std::io::{Read, Seek};
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::document::Document;
use super::gguf::file::GgufFile;
use super::limits::MAX_BYTES;
#[cfg(feature = "candle")]
use super::numbering;
use super::overrides::Overrides;
use super::parameters::RopeParameters;
use super::request::{FrontEnd, Request};
use super::rope_config::RopeConfig;
use crate::Pairing;
use crate::convention::Tower;
use crate::error::Result;
use crate::models::{self, Known};
#[cfg(feature = "candle")]
use crate::positions::Numbering;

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
/// # Ok::<(), candle_rope::Error>(())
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

    /// Follows the conventions and defaults of a known `model_type` instead of those that the
    /// file names. Check in the model's code that it has the same pairing, base and rotated width.
    ///
    /// If an unknown model holds one part of this type, that part is read.
    pub fn convention(mut self, model_type: impl Into<String>) -> Self {
        self.overrides.convention = Some(model_type.into());
        self
    }

    /// States the head size, for a file that keeps it under a key of its own.
    pub fn head_dim(mut self, head_dim: usize) -> Self {
        self.overrides.head_dim = Some(head_dim);
        self
    }

    /// States which two channels rotate together.
    ///
    /// With this, an unknown model is read as one whose layers all rotate alike. Its base and its
    /// rotated width have to be stated too, in a `config.json` or with
    /// [`parameters`](Self::parameters). The file still gives the sizes and the scaling.
    ///
    /// ```
    /// # use candle_rope::{ConfigReader, Pairing, RopeParameters};
    /// let json = r#"{"model_type": "my_model", "d_model": 512, "n_heads": 8}"#;
    /// let parameters = RopeParameters::default().with_theta(5e5).with_partial_rotary_factor(0.5);
    /// let config = ConfigReader::new().pairing(Pairing::Interleaved).parameters(parameters).read(json)?;
    /// assert_eq!(config.rotary_channels()?, 0..32);
    /// # Ok::<(), candle_rope::Error>(())
    /// ```
    pub fn pairing(mut self, pairing: Pairing) -> Self {
        self.overrides.pairing = Some(pairing);
        self
    }

    /// Like [`RopeConfig::with_parameters`], but also for a file that is incomplete without them.
    pub fn parameters(mut self, parameters: RopeParameters) -> Self {
        self.overrides.parameters.merge(parameters);
        self
    }

    /// States a value for [`RopeConfig::numbering`], under the key that a `config.json` has for it.
    /// The key `model_type` takes the rule of that model, without its defaults.
    ///
    /// ```no_run
    /// let numbering = candle_rope::ConfigReader::new()
    ///     .numbering_key("model_type", "qwen3_vl")
    ///     .numbering_key("image_token_id", 151655)
    ///     .numbering_key("video_token_id", 151656)
    ///     .numbering_key("spatial_merge_size", 2)
    ///     .read_gguf(std::fs::File::open("Qwen3-VL-2B.gguf")?)?
    ///     .numbering()?;
    /// # Ok::<(), candle_rope::Error>(())
    /// ```
    #[cfg(feature = "candle")]
    pub fn numbering_key(mut self, key: impl Into<String>, value: impl Into<Value>) -> Self {
        self.overrides.numbering.insert(key.into(), value.into());
        self
    }

    /// Lets a key of the file go unread, where that would be an error. `key` is its name or its
    /// dotted path. This does not hide a key that the model reads.
    ///
    /// ```
    /// # use candle_rope::{ConfigReader, RopeConfig};
    /// let json = r#"{"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2, "run": 7}}"#;
    /// assert!(RopeConfig::from_json(json).is_err());
    /// assert!(ConfigReader::new().ignore_key("rope_scaling.run").read(json).is_ok());
    /// ```
    pub fn ignore_key(mut self, key: impl Into<String>) -> Self {
        self.overrides.ignored_keys.push(key.into());
        self
    }

    /// States [`RopeConfig::softmax_scale_factor`]. `mistral4` needs this, as engines disagree on it.
    pub fn softmax_scale_factor(mut self, factor: f64) -> Self {
        self.overrides.softmax_scale_factor = Some(factor);
        self
    }

    /// Multiplies the frequency of pair `i` by `exp(alpha[i])`. `mistral_large4` needs this, and
    /// has `alpha` among the weights of its rotary embedding.
    pub fn learned_alpha(mut self, alpha: &[f64]) -> Self {
        self.overrides.learned_alpha = Some(alpha.to_vec());
        self
    }

    /// Like [`RopeConfig::from_value`], with this reader's choices.
    pub fn read_value(&self, config: &Value) -> Result<RopeConfig> {
        self.run(Document::from_value(config)?)
    }

    /// Like [`RopeConfig::parse`], with this reader's choices.
    pub fn parse<T: DeserializeOwned>(&self, json: impl AsRef<[u8]>) -> Result<(T, RopeConfig)> {
        let document = Document::parse(json.as_ref())?;
        let own = document.deserialize()?;
        Ok((own, self.run(document)?))
    }

    /// Like [`RopeConfig::from_json`], with this reader's choices.
    pub fn read(&self, json: impl AsRef<[u8]>) -> Result<RopeConfig> {
        self.run(Document::parse(json.as_ref())?)
    }

    /// Like [`RopeConfig::numbering`], for a program that wants only the ids, such as a data loader.
    /// A model with a rule of its own is numbered even if its sizes give no valid rotation.
    #[cfg(feature = "candle")]
    pub fn read_numbering(&self, json: impl AsRef<[u8]>) -> Result<Numbering> {
        let request = self.request(Document::parse(json.as_ref())?);
        match request.run() {
            Ok(built) => numbering::read(&request, Ok(&built)),
            Err(error) => numbering::read(&request, Err(error)),
        }
    }

    /// Like [`RopeConfig::from_gguf`]. A [`convention`](Self::convention) is then the name of a
    /// GGUF architecture.
    pub fn read_gguf(&self, file: impl Read + Seek) -> Result<RopeConfig> {
        self.read_gguf_parts([file])
    }

    /// Reads a model that is split into several GGUF files, given in any order.
    ///
    /// The first part has the metadata, but the factor tensors may be in any. If they might be in
    /// one that is not given, this fails. Each part is dropped before the next is taken, so an
    /// iterator that opens them in turn keeps one file open.
    pub fn read_gguf_parts<R: Read + Seek>(
        &self,
        parts: impl IntoIterator<Item = R>,
    ) -> Result<RopeConfig> {
        self.run(GgufFile::read(parts)?)
    }

    fn run(&self, source: impl FrontEnd + 'static) -> Result<RopeConfig> {
        RopeConfig::run(self.request(source))
    }

    fn request(&self, source: impl FrontEnd + 'static) -> Request {
        Request {
            source: Arc::new(source),
            overrides: self.overrides.clone(),
        }
    }
}

/// Reading a file.
impl RopeConfig {
    /// Whether this `model_type` or `_class_name` is one whose rotation the crate has. It reads no
    /// file, so a server can ask before it chooses between this crate and its own code.
    ///
    /// A file of a supported type can still be refused, as Falcon's is when it asks for ALiBi.
    ///
    /// ```
    /// # use candle_rope::RopeConfig;
    /// assert!(RopeConfig::supports_model_type("qwen3_vl"));
    /// assert!(!RopeConfig::supports_model_type("my_model"));
    /// ```
    pub fn supports_model_type(model_type: &str) -> bool {
        matches!(
            models::find(model_type),
            Some((_, Known::Family(_) | Known::Container(_)))
        )
    }

    /// Like [`supports_model_type`](Self::supports_model_type), for the `general.architecture` of
    /// a GGUF file.
    pub fn supports_gguf_architecture(architecture: &str) -> bool {
        models::gguf::find(architecture).is_some()
    }

    /// Reads a whole `config.json` or `params.json`, and picks its text tower.
    ///
    /// Fails on an unknown `model_type`, on a model whose RoPE cannot be expressed, on a
    /// missing, misspelt or bad value, and where the file leaves a choice open. The error's
    /// [kind](crate::Error::kind) says which. [`ConfigReader`] reads vision towers and unknown models.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        ConfigReader::new().read(json)
    }

    /// Reads a GGUF file, and gives the rotation for the channel order of its own weights.
    ///
    /// Only the header and the small factor tensors are read, so the size of the file and the types
    /// of its weights do not matter. Reading begins at the start of the file, and its position is
    /// put back afterwards, so this works before or after Candle's `Content::read`.
    ///
    /// ```no_run
    /// let mut file = std::fs::File::open("model.gguf")?;
    /// let config = candle_rope::RopeConfig::from_gguf(&mut file)?;
    /// # Ok::<(), candle_rope::Error>(())
    /// ```
    ///
    /// Fails on a damaged file, on an architecture that is unknown or has no RoPE, and on a missing
    /// or bad value. [`ConfigReader`] reads unknown architectures and split models.
    pub fn from_gguf(file: impl Read + Seek) -> Result<Self> {
        ConfigReader::new().read_gguf(file)
    }

    /// Parses a file once, into your own type and into its rotation.
    ///
    /// ```
    /// # use candle_rope::RopeConfig;
    /// #[derive(serde::Deserialize)]
    /// struct Config {
    ///     hidden_size: usize,
    ///     num_attention_heads: usize,
    /// }
    ///
    /// let json = r#"{"model_type": "qwen2", "hidden_size": 896, "num_attention_heads": 14,
    ///     "rope_theta": 1e6}"#;
    /// let (config, rope) = RopeConfig::parse::<Config>(json)?;
    /// assert_eq!((config.hidden_size, rope.head_dim()?, rope.theta()?), (896, 64, 1e6));
    /// # Ok::<(), candle_rope::Error>(())
    /// ```
    ///
    /// Your type sees `8192.0` as a whole number, and Python's bare `NaN` and `Infinity` as
    /// strings. `RopeConfig` is not `Deserialize` on purpose: under `#[serde(flatten)]` it would
    /// never see the keys that the outer struct takes.
    pub fn parse<T: DeserializeOwned>(json: impl AsRef<[u8]>) -> Result<(T, Self)> {
        ConfigReader::new().parse(json)
    }

    /// Like [`from_json`](Self::from_json), for a file that is already parsed.
    ///
    /// Pass the whole file. In what `#[serde(flatten)]` leaves over, the model's defaults would
    /// stand in for the keys that the outer struct took.
    pub fn from_value(config: &Value) -> Result<Self> {
        ConfigReader::new().read_value(config)
    }
}
