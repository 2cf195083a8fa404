//! The public face of a config: its rotations, its layers and its overrides.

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
use super::stated::UnrotatedLayer;
use super::value::printable;
use crate::convention::{Direction, FULL, RotarySlice, SLIDING, Tower};
use crate::error::{Result, bail};
use crate::frequencies::Spec;
#[cfg(feature = "candle")]
use crate::positions::Numbering;
use crate::query_scale::LayerScale;
use crate::setting::Setting;
use crate::{Frequencies, FrequencyKey, Pairing, QueryScale};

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

/// Whether the caller holds the config's scale on q.
#[derive(Clone, Copy, PartialEq)]
enum ScaleState {
    NotTaken,
    Taken,
    /// An override has changed the scale since it was taken.
    Outdated,
}

/// The layers that a config has been narrowed to.
#[derive(Clone, Debug, Default)]
struct Selection {
    layer_type: Option<String>,
    /// Stands for every layer of its class.
    layer: Option<usize>,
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

    /// Sets which two channels turn together.
    pub fn with_pairing(self, pairing: Pairing) -> Result<Self> {
        self.change(|overrides| overrides.pairing = Some(pairing))
    }

    /// Sets which way pairs turn.
    pub fn with_direction(self, direction: Direction) -> Result<Self> {
        self.change(|overrides| overrides.direction = Some(direction))
    }

    /// Sets which end of a partly rotated head turns.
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

/// The scale on q.
impl RopeConfig {
    /// Returns the config and its [`QueryScale`], which attention then has to apply.
    ///
    /// An embedding can be built only from the returned config, unless the scale is 1. Take it
    /// after any overrides, since they can change it.
    pub fn take_query_scale(self) -> Result<(Self, QueryScale)> {
        let taken = self.query_scale()?;
        let scale = ScaleState::Taken;
        Ok((Self { scale, ..self }, taken))
    }

    fn query_scale(&self) -> Result<QueryScale> {
        let growing = self.model.growing_scale.as_ref();
        let in_layer = |factor, is_rotated: bool| LayerScale {
            factor,
            growth: growing
                .filter(|scale| !(is_rotated && scale.is_for_unrotated_only))
                .map(|scale| scale.growth),
        };
        let factor = |class: &ResolvedClass| class.rotation.softmax_scale_factor;
        let usual = self.classes().next().map_or(1.0, factor);
        if self.layer_count().is_none() && self.classes().any(|class| factor(class) != usual) {
            bail!(
                ChoiceNeeded: "the scale on q differs between layer types, and the config does not say \
                 which layer has which: state that with RopeConfig::with_layer_types"
            )
        }
        let mut layers = vec![in_layer(usual, false); self.layer_count().unwrap_or(0)];
        for class in &self.model.classes {
            for &layer in &class.layers {
                layers[layer] = in_layer(factor(class), true);
            }
        }
        let slice = |class: &ResolvedClass| {
            class
                .rotation
                .is_latent
                .then_some(class.rotation.spec.head_dim)
        };
        let mut slices = self.classes().map(slice);
        let shared = slices
            .next()
            .flatten()
            .filter(|&first| slices.all(|other| other == Some(first)));
        Ok(QueryScale::new(layers, in_layer(usual, true), shared))
    }

    /// Fails if attention would lack the scale on q, or have one from before an override.
    pub(crate) fn check_scale_is_taken(&self) -> Result<()> {
        let what = match self.scale {
            ScaleState::Taken => return Ok(()),
            ScaleState::Outdated => bail!(
                ChoiceNeeded: "an override has changed the scale on q since it was taken: call \
                 `take_query_scale` after the overrides"
            ),
            ScaleState::NotTaken => {
                match (self.query_scale()?.constant(), &self.model.growing_scale) {
                    (Some(1.0), _) => return Ok(()),
                    (Some(factor), _) => format!("by {factor:.4}"),
                    (None, Some(growing)) => format!("by its position ({})", growing.path),
                    (None, None) => "by a factor for each layer".to_owned(),
                }
            }
        };
        bail!(
            ChoiceNeeded: "this model also scales q {what}, which the rotation does not do: add \
             `let (config, scale) = config.take_query_scale()?;` before this call, and \
             `let q = scale.apply(&q, layer, offset..offset + tokens)?;` on the whole of q in each \
             attention layer; or multiply the softmax scale by `scale.constant()`, if it has one"
        )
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

    /// The constant part of the [`QueryScale`], which already includes it.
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

/// The model and its layers.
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

    /// The number of layers, rotated or not, if the config says which layer has which rotation.
    pub fn layer_count(&self) -> Option<usize> {
        self.model.layers.count
    }

    /// The number of draft layers for multi-token prediction, such as DeepSeek V3's. They follow
    /// the others, and rotate as they do. It is 0 where attention layers differ in their rotation.
    pub fn draft_layer_count(&self) -> usize {
        let is_uniform = self.spec().is_ok() && self.model.layers.unrotated_attention.is_empty();
        let is_whole =
            self.classes().count() == self.narrowed(Selection::default()).classes().count();
        match is_uniform && is_whole {
            true => self.model.layers.draft_count,
            false => 0,
        }
    }

    /// Names the frequencies of all layers at this sequence length.
    pub fn frequency_key(&self, seq_len: usize) -> FrequencyKey {
        // No regime falls as the length grows, so the sum changes if any does.
        let regimes = self
            .classes()
            .map(|class| class.rotation.spec.regime(seq_len));
        FrequencyKey(regimes.fold(0, usize::wrapping_add))
    }

    /// The number of heads of q, if the file states it.
    pub(crate) fn head_count(&self) -> Option<usize> {
        self.model.layers.head_count
    }

    /// Fails if one embedding for the selected layers would rotate some that the model does not.
    pub(crate) fn check_every_layer_rotates(&self) -> Result<()> {
        let Selection { layer_type, layer } = &self.only;
        let is_selected = |unrotated: &&UnrotatedLayer| {
            layer.is_none() && (layer_type.is_none() || unrotated.layer_type == *layer_type)
        };
        let Some(first) = self
            .model
            .layers
            .unrotated_attention
            .iter()
            .find(is_selected)
        else {
            return Ok(());
        };
        if self.classes().next().is_none() {
            bail!(NoRotation: "none of the layers of this config is rotated")
        }
        let example = match (first.index, &first.layer_type) {
            (Some(index), _) => format!("layer {index}"),
            (None, name) => format!(
                "those of type {}",
                printable(name.as_deref().unwrap_or(FULL))
            ),
        };
        bail!(
            ChoiceNeeded: "this model does not rotate some of its attention layers, such as {example}: use \
             `LayerEmbeddings::new(&config, &device)?`, which gives each layer its own rotation, or \
             else the parts of `config.split()`"
        )
    }

    /// The indices of the layers that are rotated.
    pub fn rotated_layers(&self) -> Vec<usize> {
        let layers = self.classes().flat_map(|class| &class.layers);
        let mut layers: Vec<_> = layers.copied().collect();
        layers.sort_unstable();
        layers
    }

    /// The types of the rotated layers, in order of first use. Empty if layers have no types.
    pub fn layer_types(&self) -> Vec<&str> {
        let mut names = Vec::new();
        for name in self
            .classes()
            .filter_map(|class| class.layer_type.as_deref())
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
    /// # Ok::<(), candle_rope::Error>(())
    /// ```
    pub fn for_layer_type(&self, layer_type: &str) -> Result<Self> {
        let layer_type = self.find_layer_type(layer_type)?;
        Ok(self.narrowed(Selection {
            layer_type,
            layer: None,
        }))
    }

    /// Splits the config into parts that have one rotation each: one for each layer type, or
    /// more where layers of a type differ.
    pub fn split(&self) -> Vec<Self> {
        let part = |class: &ResolvedClass| {
            self.narrowed(Selection {
                layer_type: class.layer_type.clone(),
                layer: class.layers.first().copied(),
            })
        };
        self.classes().map(part).collect()
    }

    /// The name under which a layer type's classes are kept, or `None` if layers have no types.
    fn find_layer_type(&self, name: &str) -> Result<Option<String>> {
        let ResolvedModel {
            layers, classes, ..
        } = &*self.model;
        let name = layers.usual_name(name);
        let mut rotated: Vec<_> = classes.iter().flat_map(|class| &class.layer_type).collect();
        if rotated.iter().any(|known| *known == name) {
            return Ok(Some(name.to_owned()));
        }
        let shown = printable(name);
        if layers.unrotated_types.iter().any(|known| known == name) {
            bail!(NoRotation: "layers of type {shown} are not rotated in this model")
        }
        let is_untyped = rotated.is_empty() || rotated.len() < classes.len();
        if is_untyped {
            if matches!(name, FULL | SLIDING) {
                return Ok(None);
            }
            bail!("this config has no layer types, got the layer type {shown}")
        }
        rotated.sort();
        rotated.dedup();
        let known: Vec<_> = rotated.iter().map(|name| printable(name)).collect();
        let known = known.join(", ");
        bail!("the layer type must be one of {known}, got {shown}")
    }

    fn narrowed(&self, only: Selection) -> Self {
        Self {
            only,
            ..self.clone()
        }
    }

    /// The selected classes of layers. Those that no layer belongs to count only if no other does.
    fn classes(&self) -> impl Iterator<Item = &ResolvedClass> {
        let Selection { layer_type, layer } = &self.only;
        let selected = self.model.classes.iter().filter(move |class| {
            (layer_type.is_none() || class.layer_type == *layer_type)
                && layer.is_none_or(|layer| class.layers.contains(&layer))
        });
        let any_in_use = selected.clone().any(|class| !class.layers.is_empty());
        selected.filter(move |class| !(any_in_use && class.layers.is_empty()))
    }
}

fn label(class: &ResolvedClass) -> String {
    let name = printable(class.layer_type.as_deref().unwrap_or("one"));
    match class.layers.first() {
        Some(first) => format!("{name} from layer {first}"),
        None => name,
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
