//! Groups the layers that rotate alike.

use candle_core::{Result, bail};

use super::families::{FULL, SLIDING};
use super::field::Section;
use super::json::printable;
use super::layer_list::{Layer, OwnValues, read_own_values, skip_layers, typed_layers};
use super::resolve::Model;
use super::{MAX_ROTATIONS, NoteKind, keys};

/// Types of layers that mix tokens without attention, or not at all.
const WITHOUT_ATTENTION: &[&str] = &["linear_attention", "mamba", "conv", "mlp", "moe"];

/// Layers that have the same type and the same values of their own.
#[derive(Default)]
pub(super) struct Class {
    pub layer_type: Option<String>,
    pub own_values: OwnValues,
    pub layers: Vec<usize>,
    /// Whether only the family names this type: no layer has it, and the file is silent.
    pub is_spare: bool,
}

pub(super) struct LayerPlan<'a> {
    pub layer_count: Option<usize>,
    pub classes: Vec<Class>,
    pub unrotated_types: Vec<String>,
    /// The stated parameter objects that are keyed by layer type.
    pub nested: Vec<Section<'a>>,
    /// The others.
    pub flat: Vec<Section<'a>>,
}

impl<'a> LayerPlan<'a> {
    pub fn new(model: &Model<'a>) -> Result<Self> {
        let mut layers = typed_layers(model)?;
        let stated = model.stated.iter().cloned();
        let (nested, flat) = stated.partition(|section| is_nested(section, &layers));
        let mut plan = Self {
            layer_count: None,
            classes: Vec::new(),
            unrotated_types: Vec::new(),
            nested,
            flat,
        };
        let declared = plan.declared_types(model, &layers);
        if !declared.is_empty() && layers.iter().any(|layer| layer.layer_type.is_none()) {
            // Parameters by type say nothing about a layer without one.
            layers.clear();
        }
        plan.layer_count = Some(layers.len()).filter(|&count| count > 0);
        skip_layers(model, &mut layers)?;
        read_own_values(model, &mut layers)?;
        for (index, layer) in layers.into_iter().enumerate() {
            plan.add(model, layer, Some(index))?;
        }
        for name in declared {
            let name = model
                .family
                .layer_type(name)
                .map_or(name, |known| known.name);
            if !plan.has_type(name) {
                let layer_type = Some(name.to_owned());
                plan.add(
                    model,
                    Layer {
                        layer_type,
                        ..Layer::default()
                    },
                    None,
                )?;
            }
        }
        if plan.classes.is_empty() && plan.nested.is_empty() {
            plan.classes.push(Class::default());
        }
        plan.remind_of_unrotated_layers(model);
        Ok(plan)
    }

    /// The layer types that the parameters, the overrides or the family name.
    fn declared_types(&self, model: &Model<'a>, layers: &[Layer]) -> Vec<&'a str> {
        let overrides = Some(model.request.parameters.section());
        // Overrides add types only to a config that has none: elsewhere a new name is a typo.
        let overrides = overrides.filter(|_| layers.iter().all(|l| l.layer_type.is_none()));
        let mut names: Vec<_> = model.family.layer_types.iter().map(|t| t.name).collect();
        for section in self.nested.iter().chain(&overrides) {
            names.extend(keys::layer_entries(section).map(|(name, _)| name));
        }
        names
    }

    fn has_type(&self, name: &str) -> bool {
        let rotated = self.classes.iter().flat_map(|class| &class.layer_type);
        rotated
            .chain(&self.unrotated_types)
            .any(|known| known == name)
    }

    fn add(&mut self, model: &Model, layer: Layer, index: Option<usize>) -> Result<()> {
        let mut layer_type = layer.layer_type;
        let mut is_rotated = !layer.is_skipped;
        if let Some(name) = &mut layer_type {
            if let Some(known) = model.family.layer_type(name) {
                *name = known.name.to_owned();
            }
            is_rotated = is_rotated && self.rotates_type(model, name)?;
            if !is_rotated && !self.unrotated_types.contains(name) {
                self.unrotated_types.push(name.clone());
            }
        }
        let is_alike = |class: &&mut Class| {
            let (ours, theirs) = (values(&layer.own_values), values(&class.own_values));
            class.layer_type == layer_type && ours.eq(theirs)
        };
        match self.classes.iter_mut().find(is_alike) {
            _ if !is_rotated => {}
            Some(class) => class.layers.extend(index),
            None => {
                let name = layer_type.as_deref().unwrap_or_default();
                let is_stated = self.nested.iter().any(|section| section.has(name));
                self.classes.push(Class {
                    is_spare: self.layer_count.is_some() && index.is_none() && !is_stated,
                    layer_type,
                    own_values: layer.own_values,
                    layers: index.into_iter().collect(),
                })
            }
        }
        if self.classes.len() + self.unrotated_types.len() > MAX_ROTATIONS {
            bail!(
                "layer_types and per-layer values may make at most {MAX_ROTATIONS} kinds of layer"
            )
        }
        Ok(())
    }

    fn rotates_type(&self, model: &Model, name: &str) -> Result<bool> {
        if let Some(entry) = model.request.parameters.get(name) {
            return Ok(!entry.is_null());
        }
        let known = model.family.layer_type(name);
        let mut entries = self.nested.iter().flat_map(|section| {
            let spellings = model.family.spellings_of(name);
            spellings.filter_map(|spelling| section.entry(spelling))
        });
        match (entries.next(), known, self.nested.first()) {
            (Some(entry), Some(_), _) if entry.value.is_null() && model.family.fills_entries => {
                let reason = "this model reads a null entry as its default parameters";
                model.ledger.pass_over(&entry, reason);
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
            (None, None, None) if model.family.layer_types.is_empty() => Ok(true),
            (None, None, None) => {
                let known: Vec<_> = model.family.layer_types.iter().map(|t| t.name).collect();
                let (known, got) = (known.join(" or "), printable(name));
                bail!("layer_types must hold {known} for this model, got {got}")
            }
        }
    }

    fn remind_of_unrotated_layers(&self, model: &Model) {
        let rotated: usize = self.classes.iter().map(|class| class.layers.len()).sum();
        if let Some(count) = self.layer_count.filter(|&count| rotated < count) {
            let message = format!("only {rotated} of the {count} layers are rotated");
            model
                .ledger
                .note(NoteKind::Reminder, "layer_types", message);
        }
    }
}

fn values(own: &OwnValues) -> impl Iterator<Item = (&str, &serde_json::Value)> {
    own.iter().map(|(key, field)| (*key, &*field.value))
}

/// Whether parameters are keyed by layer type. transformers leaves stray flat keys beside those.
fn is_nested(parameters: &Section, layers: &[Layer]) -> bool {
    let has_entries = keys::layer_entries(parameters).next().is_some();
    let has_flat_keys = parameters.fields().any(|(key, _)| keys::is_parameter(key));
    let mut in_use = layers
        .iter()
        .filter_map(|layer| layer.layer_type.as_deref());
    let is_entry = |name| !keys::is_parameter(name) && parameters.object.contains_key(name);
    (has_entries && !has_flat_keys)
        || [FULL, SLIDING, "main", "compress"]
            .into_iter()
            .any(is_entry)
        || in_use.any(is_entry)
}
