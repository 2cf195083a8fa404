//! Groups the layers that rotate alike.

use super::layer_list::{Layer, OwnValues, read_own_values, skip_layers, typed_layers};
use super::tower_config::TowerConfig;
use crate::config::limits::MAX_CLASSES;
use crate::config::parameter_object::layer_entries;
use crate::config::rope_types::is_parameter;
use crate::config::section::Section;
use crate::config::spelling::is_near_miss;
use crate::config::stated::UnrotatedLayer;
use crate::config::value::printable;
use crate::convention::{FULL, SLIDING};
use crate::error::{Result, bail};

/// Types of layers that mix tokens without attention, or not at all.
const WITHOUT_ATTENTION: &[&str] = &["linear_attention", "mamba", "conv", "mlp", "moe"];

/// Layers that have the same type and the same values of their own.
#[derive(Default)]
pub struct Class {
    pub layer_type: Option<String>,
    pub own_values: OwnValues,
    pub layers: Vec<usize>,
    /// Whether only the family names this type: no layer has it, and the file is silent.
    pub is_spare: bool,
}

pub struct Classes<'a> {
    pub layer_count: Option<usize>,
    pub rotated: Vec<Class>,
    pub unrotated_types: Vec<String>,
    pub unrotated_attention: Vec<UnrotatedLayer>,
    /// The stated parameter objects that are keyed by layer type.
    pub nested: Vec<Section<'a>>,
}

impl<'a> Classes<'a> {
    pub fn new(config: &TowerConfig<'a>) -> Result<Self> {
        let mut layers = typed_layers(config)?;
        let stated = config.parameters.iter().cloned();
        let nested = stated
            .filter(|section| is_nested(section, &layers))
            .collect();
        let mut all = Self {
            layer_count: None,
            rotated: Vec::new(),
            unrotated_types: Vec::new(),
            unrotated_attention: Vec::new(),
            nested,
        };
        let mut declared = all.declared_types(config);
        let is_untyped = layers.iter().all(|layer| layer.layer_type.is_none());
        // Overrides add types only to a config that has none: elsewhere a new name is a typo.
        let mut added = config.overrides.parameters.layer_types();
        added.retain(|name| is_untyped && !declared.contains(name));
        if is_untyped && (added.contains(&FULL) || !declared.is_empty()) {
            // Parameters by type say nothing about a layer without one.
            layers.clear();
        }
        if layers.is_empty() && !added.is_empty() {
            let overrides = config.overrides.parameters.section();
            let nulls = overrides
                .object
                .keys()
                .filter(|key| overrides.is_null(key) && !is_parameter(key));
            added.extend(nulls.map(String::as_str));
        }
        declared.extend(added);
        all.refuse_misspelt_types(&layers)?;
        all.layer_count = Some(layers.len()).filter(|&count| count > 0);
        skip_layers(config, &mut layers)?;
        read_own_values(config, &mut layers)?;
        for (index, layer) in layers.into_iter().enumerate() {
            all.add(config, layer, Some(index))?;
        }
        for name in declared {
            let name = config
                .family
                .layer_type(name)
                .map_or(name, |known| known.name);
            if !all.has_type(name) {
                let layer_type = Some(name.to_owned());
                all.add(
                    config,
                    Layer {
                        layer_type,
                        ..Layer::default()
                    },
                    None,
                )?;
            }
        }
        if all.rotated.is_empty() && all.nested.is_empty() {
            all.rotated.push(Class::default());
        }
        Ok(all)
    }

    /// The layer types that the file's parameters or the family name.
    fn declared_types(&self, config: &TowerConfig<'a>) -> Vec<&'a str> {
        let mut names: Vec<_> = config.family.layer_types.iter().map(|t| t.name).collect();
        for section in &self.nested {
            names.extend(layer_entries(section).map(|(name, _)| name));
        }
        names
    }

    /// An entry that no layer has is harmless, unless it was meant for a type that has layers.
    fn refuse_misspelt_types(&self, layers: &[Layer]) -> Result<()> {
        let in_use = |name: &str| {
            layers
                .iter()
                .any(|layer| layer.layer_type.as_deref() == Some(name))
        };
        for (name, entry) in self.nested.iter().flat_map(layer_entries) {
            let meant = [FULL, SLIDING]
                .into_iter()
                .find(|usual| is_near_miss(name, usual));
            if let Some(meant) = meant.filter(|_| !in_use(name)) {
                bail!(
                    "{} is not the type of any layer: did you mean {meant}?",
                    entry.path
                )
            }
        }
        Ok(())
    }

    fn has_type(&self, name: &str) -> bool {
        let rotated = self.rotated.iter().flat_map(|class| &class.layer_type);
        rotated
            .chain(&self.unrotated_types)
            .any(|known| known == name)
    }

    fn add(&mut self, config: &TowerConfig, layer: Layer, index: Option<usize>) -> Result<()> {
        let mut layer_type = layer.layer_type;
        let mut is_rotated = !layer.is_skipped;
        if let Some(name) = &mut layer_type {
            if let Some(known) = config.family.layer_type(name) {
                *name = known.name.to_owned();
            }
            is_rotated = is_rotated && self.rotates_type(config, name)?;
            if !is_rotated && !self.unrotated_types.contains(name) {
                self.unrotated_types.push(name.clone());
            }
        }
        let has_attention = match &layer_type {
            Some(name) if WITHOUT_ATTENTION.contains(&name.as_str()) => false,
            _ => !layer.is_skipped || config.family.rotated.skips_self_attention(),
        };
        let is_in_use = index.is_some() || self.layer_count.is_none();
        if !is_rotated && has_attention && is_in_use {
            let layer_type = layer_type.clone();
            self.unrotated_attention
                .push(UnrotatedLayer { index, layer_type });
        }
        let is_alike = |class: &&mut Class| {
            let (ours, theirs) = (values(&layer.own_values), values(&class.own_values));
            class.layer_type == layer_type && ours.eq(theirs)
        };
        match self.rotated.iter_mut().find(is_alike) {
            _ if !is_rotated => {}
            Some(class) => class.layers.extend(index),
            None => {
                let name = layer_type.as_deref().unwrap_or_default();
                let is_stated = self.nested.iter().any(|section| section.has(name));
                self.rotated.push(Class {
                    is_spare: self.layer_count.is_some() && index.is_none() && !is_stated,
                    layer_type,
                    own_values: layer.own_values,
                    layers: index.into_iter().collect(),
                })
            }
        }
        if self.rotated.len() + self.unrotated_types.len() > MAX_CLASSES {
            bail!(Limit: "layer_types and per-layer values may make at most {MAX_CLASSES} kinds of layer")
        }
        Ok(())
    }

    fn rotates_type(&self, config: &TowerConfig, name: &str) -> Result<bool> {
        let overrides = config.overrides.parameters.section();
        let mut spellings = config.family.spellings_of(name);
        if let Some(entry) = spellings.find_map(|spelling| overrides.entry(spelling)) {
            config.usage.mark_used(&entry);
            return Ok(!entry.value.is_null());
        }
        let known = config.family.layer_type(name);
        let mut entries = self.nested.iter().flat_map(|section| {
            let spellings = config.family.spellings_of(name);
            spellings.filter_map(|spelling| section.entry(spelling))
        });
        match (entries.next(), known, self.nested.first()) {
            (Some(entry), Some(_), _) if entry.value.is_null() && config.family.fills_entries => {
                let reason = "this model reads a null entry as its default parameters";
                config.usage.pass_over(&entry, reason);
                Ok(true)
            }
            (Some(entry), ..) => Ok(!entry.value.is_null()),
            (None, Some(known), _) => Ok(known.is_rotated),
            _ if WITHOUT_ATTENTION.contains(&name) => Ok(false),
            (None, None, Some(nested)) => {
                bail!(
                    "{} has no entry for the layer type {}",
                    nested.path,
                    printable(name)
                )
            }
            (None, None, None) if config.family.layer_types.is_empty() => Ok(true),
            (None, None, None) => {
                let known: Vec<_> = config.family.layer_types.iter().map(|t| t.name).collect();
                let (known, got) = (known.join(" or "), printable(name));
                bail!("layer_types must hold {known} for this model, got {got}")
            }
        }
    }
}

fn values(own: &OwnValues) -> impl Iterator<Item = (&str, &serde_json::Value)> {
    own.iter().map(|(key, field)| (*key, &*field.value))
}

/// Whether parameters are keyed by layer type. transformers leaves stray flat keys beside those.
fn is_nested(parameters: &Section, layers: &[Layer]) -> bool {
    let has_entries = layer_entries(parameters).next().is_some();
    let has_flat_keys = parameters.fields().any(|(key, _)| is_parameter(key));
    let mut in_use = layers
        .iter()
        .filter_map(|layer| layer.layer_type.as_deref());
    let is_entry = |name| !is_parameter(name) && parameters.object.contains_key(name);
    (has_entries && !has_flat_keys)
        || [FULL, SLIDING, "main", "compress"]
            .into_iter()
            .any(is_entry)
        || in_use.any(is_entry)
}
