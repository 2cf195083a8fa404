//! A config's layers, and the parts of it that serve some of them.

use super::RopeConfig;
use crate::FrequencyKey;
use crate::config::request::{ResolvedClass, ResolvedModel};
use crate::config::stated::UnrotatedLayer;
use crate::config::value::printable;
use crate::convention::{FULL, SLIDING};
use crate::error::{Result, bail};

/// The layers that a config has been narrowed to.
#[derive(Clone, Debug, Default)]
pub(super) struct Selection {
    pub layer_type: Option<String>,
    /// Stands for every layer of its class.
    layer: Option<usize>,
}

/// The layers.
impl RopeConfig {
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

    pub(super) fn narrowed(&self, only: Selection) -> Self {
        Self {
            only,
            ..self.clone()
        }
    }

    /// The selected classes of layers. Those that no layer belongs to count only if no other does.
    pub(super) fn classes(&self) -> impl Iterator<Item = &ResolvedClass> {
        let Selection { layer_type, layer } = &self.only;
        let selected = self.model.classes.iter().filter(move |class| {
            (layer_type.is_none() || class.layer_type == *layer_type)
                && layer.is_none_or(|layer| class.layers.contains(&layer))
        });
        let any_in_use = selected.clone().any(|class| !class.layers.is_empty());
        selected.filter(move |class| !(any_in_use && class.layers.is_empty()))
    }
}

pub(super) fn label(class: &ResolvedClass) -> String {
    let name = printable(class.layer_type.as_deref().unwrap_or("one"));
    match class.layers.first() {
        Some(first) => format!("{name} from layer {first}"),
        None => name,
    }
}
