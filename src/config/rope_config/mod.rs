//! The public face of a config: its rotations, its layers and its overrides.

mod layers;
mod scale;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::json::NoFile;
#[cfg(feature = "candle")]
use super::numbering;
use super::overrides::Overrides;
use super::parameters::RopeParameters;
use super::report::Note;
use super::request::{Request, ResolvedClass, ResolvedModel};
use super::resolve::build::ResolvedRotation;
use crate::convention::{Direction, RotarySlice, Tower};
use crate::error::{Result, bail};
use crate::frequencies::Spec;
#[cfg(feature = "candle")]
use crate::positions::Numbering;
use crate::setting::Setting;
use crate::{Frequencies, Pairing};
use layers::{Selection, label};
use scale::ScaleState;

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
/// # Ok::<(), candle_rope::Error>(())
/// ```
///
/// Some models, such as Gemma 3, rotate differently from layer to layer. For those, whatever
/// asks about *the* rotation fails with a list of the layer types: pick one with
/// [`for_layer_type`](Self::for_layer_type), or use [`LayerEmbeddings`](crate::LayerEmbeddings).
#[derive(Clone)]
pub struct RopeConfig {
    request: Arc<Request>,
    model: Arc<ResolvedModel>,
    only: Selection,
    scale: ScaleState,
}

/// Making a config in code.
impl RopeConfig {
    /// Llama's conventions for heads of `head_dim` channels, with a base of 10000 unless the
    /// parameters give one.
    ///
    /// There is no file to take a length from, so a scaling that needs one has to state it with
    /// [`RopeParameters::with_original_max_position_embeddings`]. Parameters that were deserialized
    /// have to state their base, since a file often keeps it outside `rope_scaling`.
    pub fn new(head_dim: usize, parameters: RopeParameters) -> Result<Self> {
        if parameters.may_have_lost_base() {
            bail!(
                ChoiceNeeded: "these parameters came from JSON and have no rope_theta, which a config.json may \
                 keep outside them: read the whole file with RopeConfig::from_json, or state the \
                 base with RopeParameters::with_theta"
            )
        }
        let overrides = Overrides {
            head_dim: Some(head_dim),
            parameters,
            ..Overrides::default()
        };
        Self::run(Request {
            source: Arc::new(NoFile),
            overrides,
        })
    }

    pub(super) fn run(request: Request) -> Result<Self> {
        Ok(Self {
            model: Arc::new(request.run()?),
            request: Arc::new(request),
            only: Selection::default(),
            scale: ScaleState::NotTaken,
        })
    }
}

/// Overrides. Each is checked like a parsed file.
impl RopeConfig {
    /// Lays parameters over the config's own, key by key. A null removes a key.
    ///
    /// A new rope type inherits no parameter of the old one, so over a file's own scaling YaRN has
    /// to state its trained length. Fails on a key or a layer type that would change nothing.
    ///
    /// Where layer types differ, flat parameters reach those that the model's `rope_scaling`
    /// would: in Gemma 3, the `full_attention` layers.
    pub fn with_parameters(self, parameters: RopeParameters) -> Result<Self> {
        let parameters = match &self.only.layer_type {
            Some(name) if parameters.is_flat() => {
                RopeParameters::default().with_layer_type(name, Some(parameters))
            }
            _ => parameters,
        };
        self.change(|overrides| overrides.parameters.merge(parameters))
    }

    /// Sets which two channels rotate together.
    pub fn with_pairing(self, pairing: Pairing) -> Result<Self> {
        self.change(|overrides| overrides.pairing = Some(pairing))
    }

    /// Sets which way pairs rotate.
    pub fn with_direction(self, direction: Direction) -> Result<Self> {
        self.change(|overrides| overrides.direction = Some(direction))
    }

    /// Sets which end of a partly rotated head rotates.
    pub fn with_rotary_slice(self, slice: RotarySlice) -> Result<Self> {
        self.change(|overrides| overrides.slice = Some(slice))
    }

    /// Sets the number of channels in a head.
    pub fn with_head_dim(self, head_dim: usize) -> Result<Self> {
        self.change(|overrides| overrides.head_dim = Some(head_dim))
    }

    /// Sets the advertised context length, which is where `dynamic` scaling begins.
    pub fn with_max_position_embeddings(self, length: usize) -> Result<Self> {
        self.change(|overrides| overrides.max_len = Some(length))
    }

    /// Sets the type of each layer, and so the number of layers.
    pub fn with_layer_types(self, layer_types: &[&str]) -> Result<Self> {
        let layer_types = layer_types.iter().map(|&name| name.to_owned()).collect();
        self.change(|overrides| overrides.layer_types = Some(layer_types))
    }

    fn change(self, edit: impl FnOnce(&mut Overrides)) -> Result<Self> {
        let mut request = Request::clone(&self.request);
        edit(&mut request.overrides);
        let mut changed = Self {
            only: self.only.clone(),
            scale: self.scale,
            ..Self::run(request)?
        };
        if self.scale == ScaleState::Taken && changed.query_scale() != self.query_scale() {
            changed.scale = ScaleState::Outdated;
        }
        Ok(changed)
    }
}

/// The rotation. Each of these fails if the config has several.
impl RopeConfig {
    /// The last dimension of the q and k to rotate. For latent attention, as in DeepSeek V3,
    /// that is `qk_rope_head_dim`.
    pub fn head_dim(&self) -> Result<usize> {
        Ok(self.spec()?.head_dim)
    }

    /// The rope type, in today's spelling, such as `"default"` or `"yarn"`.
    pub fn rope_type(&self) -> Result<&str> {
        Ok(self.rotation()?.rope_type)
    }

    /// The base of the frequencies, before the rope type scales them.
    pub fn theta(&self) -> Result<f64> {
        Ok(self.rotation()?.theta)
    }

    /// The channels of a head that are rotated. The others pass through.
    pub fn rotary_channels(&self) -> Result<Range<usize>> {
        let spec = self.spec()?;
        Ok(spec.rotary_start..spec.rotary_start + 2 * spec.unscaled.inv_freq().len())
    }

    /// Which two channels rotate together.
    pub fn pairing(&self) -> Result<Pairing> {
        Ok(self.spec()?.pairing)
    }

    /// Which way pairs rotate.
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

    /// The frequencies for a sequence whose largest position is `seq_len - 1`.
    /// [`frequency_key`](Self::frequency_key) says which lengths differ.
    pub fn frequencies(&self, seq_len: usize) -> Result<Frequencies> {
        Ok(self.spec()?.frequencies(seq_len))
    }

    /// Fills a row of `cos` and of `sin` for each position, for a kernel of your own. A row has an
    /// entry for each rotated pair, and includes the attention factor and the direction.
    ///
    /// `seq_len` is the sequence's final length, on which the frequencies may depend. Pair `(a, b)`
    /// becomes `(a cos - b sin, a sin + b cos)`. With several position axes, pair `i` takes its entry
    /// from the row of the token's position on the axis [`axes`](Frequencies::axes)`[i]`.
    ///
    /// ```
    /// # use candle_rope::RopeConfig;
    /// let config = RopeConfig::from_json(r#"{"model_type": "llama"}"#)?;
    /// let pairs = config.rotary_channels()?.len() / 2;
    /// let (mut cos, mut sin) = (vec![0.0; 16 * pairs], vec![0.0; 16 * pairs]);
    /// config.fill_cos_sin(0..16, 16, &mut cos, &mut sin)?;
    /// assert_eq!(cos[pairs], 1f64.cos() as f32);
    /// # Ok::<(), candle_rope::Error>(())
    /// ```
    ///
    /// Fails, and writes nothing, if the slices have another size, or if a position is past
    /// `seq_len` and would have other frequencies. Like an embedding, it needs the
    /// [scale on q](Self::take_query_scale) to be taken, and a [part](Self::split) of any config
    /// whose layers differ.
    pub fn fill_cos_sin(
        &self,
        positions: impl IntoIterator<Item = usize>,
        seq_len: usize,
        cos: &mut [f32],
        sin: &mut [f32],
    ) -> Result<()> {
        self.check_scale_is_taken()?;
        self.check_every_layer_rotates()?;
        self.spec()?.fill_cos_sin(positions, seq_len, cos, sin)
    }

    /// The frequencies before the rope type scales them.
    pub fn unscaled_frequencies(&self) -> Result<Frequencies> {
        Ok(self.spec()?.unscaled.clone())
    }

    /// The constant part of the [`QueryScale`](crate::QueryScale), which already includes it.
    ///
    /// DeepSeek-style YaRN moves part of its correction to the softmax scale, where it also reaches
    /// the channels that are not rotated. It is 1 for other models, and separate from
    /// [`Frequencies::attention_factor`], which the rotation applies itself.
    pub fn softmax_scale_factor(&self) -> Result<f64> {
        Ok(self.rotation()?.softmax_scale_factor)
    }

    /// Every value that went into the rotation, and where it came from.
    pub fn settings(&self) -> Result<&[Setting]> {
        Ok(&self.rotation()?.settings)
    }

    pub(crate) fn spec(&self) -> Result<&Spec> {
        Ok(&self.rotation()?.spec)
    }

    fn rotation(&self) -> Result<&ResolvedRotation> {
        let mut classes = self.classes();
        let Some(first) = classes.next() else {
            bail!(NoRotation: "none of the layers of this config is rotated")
        };
        if classes.any(|class| class.rotation.spec != first.rotation.spec) {
            let names: Vec<_> = self.classes().map(label).collect();
            bail!(
                ChoiceNeeded: "this config has several rotations ({}): choose a layer type with \
                 RopeConfig::for_layer_type, or use LayerEmbeddings",
                names.join(", ")
            )
        }
        Ok(&first.rotation)
    }
}

/// The model.
impl RopeConfig {
    /// The model type whose conventions are followed, such as `gemma3_text` for a `gemma3` file.
    pub fn model_type(&self) -> Option<&str> {
        self.model.model_type
    }

    /// The part of the model that the config describes. Axial RoPE counts as vision.
    pub fn tower(&self) -> Tower {
        let is_axial = |class: &ResolvedClass| !class.rotation.spec.unscaled.accepts_one_axis();
        if self.classes().any(is_axial) {
            Tower::Vision
        } else {
            Tower::Text
        }
    }

    /// The config of the indexer in DeepSeek V3.2's sparse attention, and in its kin. It has the
    /// attention's angles, but a head and a pairing of its own, and takes whole heads.
    ///
    /// ```
    /// # use candle_rope::{Pairing, RopeConfig};
    /// let indexer = RopeConfig::from_json(r#"{"model_type": "deepseek_v32"}"#)?.indexer()?;
    /// assert_eq!((indexer.head_dim()?, indexer.rotary_channels()?), (128, 0..64));
    /// assert_eq!(indexer.pairing()?, Pairing::HalfSplit);
    /// # Ok::<(), candle_rope::Error>(())
    /// ```
    pub fn indexer(&self) -> Result<Self> {
        let mut request = Request::clone(&self.request);
        request.overrides = Overrides {
            is_for_indexer: true,
            // These were stated for the heads of the attention.
            head_dim: None,
            pairing: None,
            slice: None,
            softmax_scale_factor: None,
            ..request.overrides
        };
        Ok(Self::run(request)?.narrowed(self.only.clone()))
    }

    /// The model's way of numbering its tokens, with token ids, merge sizes, clocks and windows
    /// from the file.
    ///
    /// Fails if the crate does not have the model's rule, or if a key that the rule needs is bad.
    /// A GGUF file with several position axes states neither, and needs
    /// [`ConfigReader::numbering_key`](crate::ConfigReader::numbering_key). None of this affects
    /// the rotation.
    #[cfg(feature = "candle")]
    pub fn numbering(&self) -> Result<Numbering> {
        numbering::read(&self.request, Ok(&self.model))
    }

    /// Known keys that had no effect, deliberate differences from transformers, and other
    /// information. The library never prints them, and no result depends on their being read.
    pub fn notes(&self) -> &[Note] {
        &self.model.notes
    }
}

/// Two configs are equal if they have the same layers, and each layer rotates the same way.
/// Where the values came from, and so the notes, make no difference.
impl PartialEq for RopeConfig {
    fn eq(&self, other: &Self) -> bool {
        fn facts(class: &ResolvedClass) -> impl PartialEq {
            let ResolvedRotation {
                spec,
                softmax_scale_factor,
                ..
            } = &class.rotation;
            (&class.layer_type, &class.layers, spec, softmax_scale_factor)
        }
        self.layer_count() == other.layer_count()
            && self.query_scale().ok() == other.query_scale().ok()
            && self.classes().map(facts).eq(other.classes().map(facts))
    }
}

impl fmt::Debug for RopeConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RopeConfig")
            .field("model_type", &self.model_type())
            .field("rotations", &self.classes().collect::<Vec<_>>())
            .field("notes", &self.notes())
            .finish_non_exhaustive()
    }
}
