//! From a `config.json` to checked rotations. No tensors.
//!
//! `resolve` runs the steps in order: `tower` finds the part of the file to read and its row in
//! `families`; `layer_list` lists its layers, and `layer_plan` groups those that rotate alike; for
//! each group `sources` ranks the places that a value can come from, and `rotation` turns the
//! winners into a `Spec`.

mod convention;
mod families;
mod field;
mod head;
mod json;
mod keys;
mod layer_list;
mod layer_plan;
mod ledger;
mod parameters;
mod reader;
mod report;
mod resolve;
mod rotation;
mod scaling;
mod sources;
mod tower;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{Result, bail};

pub use convention::{Direction, RotarySlice};
pub use parameters::RopeParameters;
pub use reader::{ConfigReader, Tower};
pub use report::{Note, NoteKind, Origin, Setting};

use crate::frequencies::Spec;
use crate::{Frequencies, Pairing};
use resolve::{Request, Resolved};
use rotation::Resolution;

const MAX_HEAD_DIM: usize = 16_384;
const MAX_LAYERS: usize = 10_000;
const MAX_PARAMETERS: usize = 1000;
const MAX_ROTATIONS: usize = 256;

/// A model's rotation, resolved and checked. Cheap to clone.
///
/// ```
/// use candle_rope::{Pairing, RopeConfig, RopeParameters};
///
/// // The file says nothing of the pairing or the base: the model type supplies them.
/// let json = r#"{"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64}"#;
/// let config = RopeConfig::from_json(json)?;
/// assert_eq!(config.pairing()?, Pairing::Interleaved);
/// assert_eq!(config.rotary_channels()?, 0..64);
///
/// // Stretch the context without editing the file.
/// let config = config.with_parameters(RopeParameters::linear(2.0))?;
/// assert_eq!(config.frequencies(1)?.inv_freq()[0], 0.5);
/// # Ok::<(), candle_core::Error>(())
/// ```
///
/// Some models, such as Gemma 3, rotate differently from layer to layer. For those, whatever
/// asks about *the* rotation fails with a list of the layer types: pick one with
/// [`for_layer_type`](Self::for_layer_type), or use [`LayerEmbeddings`](crate::LayerEmbeddings).
#[derive(Clone)]
pub struct RopeConfig {
    request: Arc<Request>,
    resolved: Arc<Resolved>,
    only: Selection,
}

/// The layers that a config has been narrowed to.
#[derive(Clone, Debug, Default)]
struct Selection {
    layer_type: Option<String>,
    /// Stands for every layer of its group.
    layer: Option<usize>,
}

/// Making a config.
impl RopeConfig {
    /// Reads a whole Hugging Face `config.json` and picks its text tower.
    ///
    /// Fails on an unknown `model_type`, on a model whose RoPE cannot be expressed, and on a
    /// missing or bad value. [`ConfigReader`] reads vision towers and unknown models.
    pub fn from_json(json: impl AsRef<[u8]>) -> Result<Self> {
        ConfigReader::new().read(json)
    }

    /// Llama's conventions for heads of `head_dim` channels, with a base of 10000 unless the
    /// parameters give one.
    pub fn new(head_dim: usize, parameters: RopeParameters) -> Result<Self> {
        let mut request = Request::default();
        request.set("head_dim", head_dim);
        request.parameters = parameters;
        Self::resolve(request)
    }

    fn resolve(request: Request) -> Result<Self> {
        Ok(Self {
            resolved: Arc::new(request.resolve()?),
            request: Arc::new(request),
            only: Selection::default(),
        })
    }
}

/// Overrides. Each is checked like a parsed file.
impl RopeConfig {
    /// Lays parameters over the config's own, key by key. A null removes a key.
    ///
    /// Where layer types differ, flat parameters reach those that the model's `rope_scaling`
    /// would: in Gemma 3, the `full_attention` layers.
    pub fn with_parameters(self, parameters: RopeParameters) -> Result<Self> {
        let is_flat = keys::layer_entries(&parameters.section()).next().is_none();
        let parameters = match &self.only.layer_type {
            Some(name) if is_flat => {
                RopeParameters::default().with_layer_type(name, Some(parameters))
            }
            _ => parameters,
        };
        self.change(|request| request.parameters.merge(parameters))
    }

    /// Sets which two channels turn together.
    pub fn with_pairing(self, pairing: Pairing) -> Result<Self> {
        self.change(|request| request.pairing = Some(pairing))
    }

    /// Sets which way pairs turn.
    pub fn with_direction(self, direction: Direction) -> Result<Self> {
        self.change(|request| request.direction = Some(direction))
    }

    /// Sets which end of a partly rotated head turns.
    pub fn with_rotary_slice(self, slice: RotarySlice) -> Result<Self> {
        self.change(|request| request.slice = Some(slice))
    }

    /// Sets the number of channels in a head.
    pub fn with_head_dim(self, head_dim: usize) -> Result<Self> {
        self.change(|request| request.set("head_dim", head_dim))
    }

    /// Sets the advertised context length, which is where `dynamic` scaling begins.
    pub fn with_max_position_embeddings(self, length: usize) -> Result<Self> {
        self.change(|request| request.set("max_position_embeddings", length))
    }

    /// Sets the type of each layer, and so the number of layers.
    pub fn with_layer_types(self, layer_types: &[&str]) -> Result<Self> {
        self.change(|request| {
            request.set("layer_types", layer_types);
            request.set("num_hidden_layers", layer_types.len());
        })
    }

    fn change(self, edit: impl FnOnce(&mut Request)) -> Result<Self> {
        let mut request = Arc::unwrap_or_clone(self.request);
        edit(&mut request);
        let only = self.only;
        Ok(Self {
            only,
            ..Self::resolve(request)?
        })
    }
}

/// The rotation. Each of these fails if the config has several.
impl RopeConfig {
    /// The last dimension of the q and k to rotate. For latent attention, as in DeepSeek V3,
    /// that is `qk_rope_head_dim`.
    pub fn head_dim(&self) -> Result<usize> {
        Ok(self.spec()?.head_dim)
    }

    /// The channels of a head that are rotated. The others pass through.
    pub fn rotary_channels(&self) -> Result<Range<usize>> {
        let spec = self.spec()?;
        Ok(spec.rotary_start..spec.rotary_start + 2 * spec.unscaled.inv_freq().len())
    }

    /// Which two channels turn together.
    pub fn pairing(&self) -> Result<Pairing> {
        Ok(self.spec()?.pairing)
    }

    /// Which way pairs turn.
    pub fn direction(&self) -> Result<Direction> {
        Ok(match self.spec()?.sign {
            ..0.0 => Direction::Clockwise,
            _ => Direction::Counterclockwise,
        })
    }

    /// The advertised context length, if there is one. It is no limit on positions.
    pub fn max_position_embeddings(&self) -> Result<Option<usize>> {
        Ok(self.spec()?.max_position_embeddings)
    }

    /// The frequencies for a sequence whose largest position is `seq_len - 1`. Only `dynamic`
    /// and `longrope` depend on it.
    pub fn frequencies(&self, seq_len: usize) -> Result<Frequencies> {
        Ok(self.spec()?.frequencies(seq_len))
    }

    /// The frequencies before the rope type scales them.
    pub fn unscaled_frequencies(&self) -> Result<Frequencies> {
        Ok(self.spec()?.unscaled.clone())
    }

    /// The number by which attention has to multiply its softmax scale.
    ///
    /// DeepSeek-style YaRN moves part of its correction there, where it also reaches the channels
    /// that are not rotated. It is 1 for other models, and separate from
    /// [`Frequencies::attention_factor`], which the rotation applies itself.
    pub fn softmax_scale_factor(&self) -> Result<f64> {
        Ok(self.resolution()?.softmax_scale_factor)
    }

    /// Every value that went into the rotation, and where it came from.
    pub fn settings(&self) -> Result<&[Setting]> {
        Ok(&self.resolution()?.settings)
    }

    pub(crate) fn spec(&self) -> Result<&Spec> {
        Ok(&self.resolution()?.spec)
    }

    fn resolution(&self) -> Result<&Resolution> {
        let mut groups = self.groups();
        let Some(first) = groups.next() else {
            bail!("none of the layers of this config is rotated")
        };
        if groups.any(|group| group.resolution.spec != first.resolution.spec) {
            let names: Vec<_> = self.groups().map(|group| group.label()).collect();
            bail!(
                "this config has several rotations ({}): choose a layer type with \
                 RopeConfig::for_layer_type or --layer-type, or use LayerEmbeddings",
                names.join(", ")
            )
        }
        Ok(&first.resolution)
    }
}

/// The model and its layers.
impl RopeConfig {
    /// The model type whose conventions are followed, such as `gemma3_text` for a `gemma3` file.
    pub fn model_type(&self) -> Option<&str> {
        self.resolved.model_type
    }

    /// The part of the model that the config describes. Axial RoPE counts as vision.
    pub fn tower(&self) -> Tower {
        let is_axial = |group: &resolve::Group| !group.resolution.spec.unscaled.accepts_one_axis();
        if self.groups().any(is_axial) {
            Tower::Vision
        } else {
            Tower::Text
        }
    }

    /// Stated keys that had no effect, deliberate differences from transformers, and reminders
    /// for a port. The library never prints them; a program should.
    pub fn notes(&self) -> &[Note] {
        &self.resolved.notes
    }

    /// The number of layers, rotated or not, if the config says which layer has which rotation.
    pub fn layer_count(&self) -> Option<usize> {
        self.resolved.layer_count
    }

    /// The indices of the layers that are rotated.
    pub fn rotated_layers(&self) -> Vec<usize> {
        let layers = self.groups().flat_map(|group| &group.layers);
        let mut layers: Vec<_> = layers.copied().collect();
        layers.sort_unstable();
        layers
    }

    /// The types of the rotated layers, in order of first use. Empty if layers have no types.
    pub fn layer_types(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for name in self
            .groups()
            .filter_map(|group| group.layer_type.as_deref())
        {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        names
    }

    /// The config of the layers of one type. Fails if there is no such type or it is not rotated.
    ///
    /// ```
    /// # use candle_rope::RopeConfig;
    /// let gemma = RopeConfig::from_json(r#"{"model_type": "gemma4_text"}"#)?;
    /// assert_eq!(gemma.for_layer_type("sliding_attention")?.head_dim()?, 256);
    /// assert_eq!(gemma.for_layer_type("full_attention")?.head_dim()?, 512);
    /// assert!(gemma.head_dim().is_err());
    /// # Ok::<(), candle_core::Error>(())
    /// ```
    pub fn for_layer_type(&self, layer_type: &str) -> Result<Self> {
        let layer_type = self.resolved.find_layer_type(layer_type)?;
        Ok(self.narrowed(Selection {
            layer_type,
            layer: None,
        }))
    }

    /// Splits the config into parts that have one rotation each: one for each layer type, or
    /// more where layers of a type differ.
    pub fn split(&self) -> Vec<Self> {
        let part = |group: &resolve::Group| {
            self.narrowed(Selection {
                layer_type: group.layer_type.clone(),
                layer: group.layers.first().copied(),
            })
        };
        self.groups().map(part).collect()
    }

    fn narrowed(&self, only: Selection) -> Self {
        Self {
            only,
            ..self.clone()
        }
    }

    /// The selected groups of layers. Those that no layer belongs to count only if no other does.
    fn groups(&self) -> impl Iterator<Item = &resolve::Group> {
        let Selection { layer_type, layer } = &self.only;
        let selected = self.resolved.groups.iter().filter(move |group| {
            (layer_type.is_none() || group.layer_type == *layer_type)
                && layer.is_none_or(|layer| group.layers.contains(&layer))
        });
        let any_in_use = selected.clone().any(|group| !group.layers.is_empty());
        selected.filter(move |group| !(any_in_use && group.layers.is_empty()))
    }
}

impl fmt::Debug for RopeConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RopeConfig")
            .field("model_type", &self.model_type())
            .field("rotations", &self.groups().collect::<Vec<_>>())
            .field("notes", &self.notes())
            .finish_non_exhaustive()
    }
}
