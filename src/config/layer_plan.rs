//! Which layers are rotated, and which of them alike.

use std::collections::BTreeMap;

use candle_core::{Result, bail};

use super::families::{FULL, Pattern, Rotated, SLIDING, Slot};
use super::field::{Field, Section};
use super::json::printable;
use super::resolve::Model;
use super::{MAX_LAYERS, MAX_ROTATIONS, NoteKind, Origin, keys};

/// Types of layers that mix tokens without attention, or not at all.
const WITHOUT_ATTENTION: &[&str] = &["linear_attention", "mamba", "conv", "mlp", "moe"];
/// The keys of `per_layer_config` that bear on the rotation.
const PER_LAYER_KEYS: &[&str] = &[
    "head_dim",
    "qk_rope_head_dim",
    "hidden_size",
    "num_attention_heads",
    "rope_theta",
    "partial_rotary_factor",
];

/// Values that a config gives to a single layer, by key.
type OwnValues = Vec<(&'static str, Field<'static>)>;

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

#[derive(Clone, Default)]
struct Layer {
    layer_type: Option<String>,
    own_values: OwnValues,
    is_skipped: bool,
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

/// The layers, with their types as stated or else as the family's pattern gives them.
fn typed_layers(model: &Model) -> Result<Vec<Layer>> {
    let pattern = &model.family.pattern;
    let count = model.read("num_hidden_layers");
    let count = count.map(|field| field.whole(0, MAX_LAYERS)).transpose()?;
    let mut types = match stated_types(model)? {
        Some((field, mut types)) => {
            let count = count.unwrap_or(types.len());
            if types.len() < count || (types.len() > count && !pattern.allows_extra_layers) {
                return Err(wrong_length(&field, count, types.len()));
            }
            types.truncate(count);
            types
        }
        None => {
            let count = count.unwrap_or(model.family.layer_count);
            match default_types(model, pattern, count)? {
                Some(types) => types,
                None => return Ok(vec![Layer::default(); count]),
            }
        }
    };
    if let Some(last) = types.last_mut().filter(|_| pattern.forces_last_full) {
        *last = FULL.to_owned();
    }
    let layer = |name| Layer {
        layer_type: Some(name),
        ..Layer::default()
    };
    Ok(types.into_iter().map(layer).collect())
}

fn stated_types<'a>(model: &Model<'a>) -> Result<Option<(Field<'a>, Vec<String>)>> {
    if let Some(field) = model.read("layer_types") {
        let types = field.list(MAX_LAYERS, |item| item.text().map(str::to_owned))?;
        return Ok(Some((field, types)));
    }
    if let Some((key, [if_zero, otherwise])) = model.family.pattern.older_list
        && let Some(field) = model.read(key)
    {
        let name = |item: Field| {
            let is_zero = item.value.is_null() || item.non_negative()? == 0.0;
            Ok(if is_zero { if_zero } else { otherwise }.to_owned())
        };
        let types = field.list(MAX_LAYERS, name)?;
        return Ok(Some((field, types)));
    }
    Ok(None)
}

fn default_types(model: &Model, pattern: &Pattern, count: usize) -> Result<Option<Vec<String>>> {
    let Some(type_of) = pattern.type_of else {
        return Ok(None);
    };
    let period = match pattern.period_key.and_then(|key| model.read(key)) {
        // EXAONE 4 spells out one period, as in "LLLG".
        Some(field) if field.value.as_str().is_some_and(is_local_then_global) => {
            field.text()?.len()
        }
        Some(field) => field.count()?,
        None => pattern.period,
    };
    let (dense, dense_period) = dense_prefix(model)?;
    let slot = |index: usize| match index.checked_sub(dense) {
        Some(index) => Slot {
            index,
            count: count - dense,
            period,
        },
        None => Slot {
            index,
            count: dense,
            period: dense_period,
        },
    };
    Ok(Some(
        (0..count)
            .map(|index| type_of(slot(index)).to_owned())
            .collect(),
    ))
}

fn is_local_then_global(period: &str) -> bool {
    period.trim_start_matches('L') == "G"
}

/// The number of leading dense layers that follow a pattern of their own, and its period.
fn dense_prefix(model: &Model) -> Result<(usize, usize)> {
    if model.family.rotated != Rotated::SlidingOrDense {
        return Ok((0, 1));
    }
    let dense = model.read("first_k_dense_replace");
    let dense = dense.map_or(Ok(0), |field| field.whole(0, MAX_LAYERS))?;
    Ok((
        dense,
        model.count_or("prefix_dense_sliding_window_pattern", 1)?,
    ))
}

/// Marks the attention layers that the model runs without a rotation.
fn skip_layers(model: &Model, layers: &mut [Layer]) -> Result<()> {
    let count = layers.len();
    let is_sliding = |index: usize| layers[index].layer_type.as_deref() == Some(SLIDING);
    let by_rule = |rule: &dyn Fn(usize) -> bool| (0..count).map(rule).collect();
    let is_set = |item: Field| {
        Ok(item
            .value
            .as_bool()
            .map_or(item.non_negative(), |b| Ok(b.into()))?
            != 0.0)
    };
    let rotated: Vec<bool> = match model.family.rotated {
        Rotated::All => return Ok(()),
        Rotated::SlidingIfWindowed if model.tower.is_null("sliding_window") => return Ok(()),
        Rotated::Sliding | Rotated::SlidingIfWindowed => by_rule(&is_sliding),
        Rotated::SlidingOrDense => {
            let (prefix, period) = dense_prefix(model)?;
            let dense = per_layer(model, "mlp_layer_types", count, |item| {
                Ok(item.text()? == "dense")
            })?;
            let dense = dense.unwrap_or_else(|| by_rule(&|index| index < prefix));
            by_rule(&|index| is_sliding(index) || (dense[index] && period == 1))
        }
        Rotated::ByNoRopeLayers => {
            // Despite the name, 1 stands for a layer that is rotated.
            let flags = per_layer(model, "no_rope_layers", count, is_set)?;
            let interval = model.count_or("no_rope_layer_interval", 4)?;
            flags.unwrap_or_else(|| by_rule(&|index| !(index + 1).is_multiple_of(interval)))
        }
        Rotated::ByLayerTheta { skips_every } => {
            let flags = per_layer(model, "layer_rope_theta", count, is_set)?;
            let is_kept =
                |index: usize| skips_every.is_none_or(|n| !(count - 1 - index).is_multiple_of(n));
            flags.unwrap_or_else(|| by_rule(&is_kept))
        }
    };
    for (layer, is_rotated) in layers.iter_mut().zip(rotated) {
        layer.is_skipped = !is_rotated;
    }
    Ok(())
}

fn read_own_values(model: &Model, layers: &mut [Layer]) -> Result<()> {
    let count = layers.len();
    for (index, section) in per_layer_configs(model, count)? {
        model.ledger.audit_tower(&section);
        let stated = PER_LAYER_KEYS
            .iter()
            .filter_map(|&key| Some((key, section.get(key)?)));
        for (key, field) in stated {
            field.positive()?;
            model.ledger.mark_used(&field);
            layers[index].own_values.push((key, field.into_owned()));
        }
    }
    for &(key, list_key) in model.family.lists {
        if !model
            .tower
            .get(list_key)
            .is_some_and(|list| list.value.is_array())
        {
            continue;
        }
        let items = per_layer(model, list_key, count, |item| Ok(item.into_owned()))?;
        for (layer, item) in layers.iter_mut().zip(items.unwrap_or_default()) {
            layer.own_values.push((key, item));
        }
    }
    if model.family.scales_listed_layers
        && let Some(field) = model.read("rope_scaling_layers")
    {
        let mut is_scaled = vec![false; count];
        for index in field.list(MAX_LAYERS, |item| item.whole(0, MAX_LAYERS))? {
            if let Some(flag) = is_scaled.get_mut(index) {
                *flag = true;
            }
        }
        for (layer, _) in layers
            .iter_mut()
            .zip(is_scaled)
            .filter(|(_, scaled)| !scaled)
        {
            let unscaled = Field::new(Origin::Derived, format!("not in {}", field.path), "default");
            layer.own_values.push(("rope_type", unscaled));
        }
    }
    Ok(())
}

fn per_layer_configs<'a>(model: &Model<'a>, count: usize) -> Result<BTreeMap<usize, Section<'a>>> {
    let mut sections = BTreeMap::new();
    let Some(all) = model.tower.section("per_layer_config")? else {
        return Ok(sections);
    };
    for key in all.object.keys() {
        let index = key.parse().ok().filter(|index| *index < count);
        let Some(index) = index.filter(|index| !sections.contains_key(index)) else {
            let (path, got) = (&all.path, printable(key));
            bail!("the keys of {path} must be distinct layer indices below {count}, got \"{got}\"")
        };
        sections.extend(all.section(key)?.map(|section| (index, section)));
    }
    Ok(sections)
}

/// A list with an item for each layer. It may run on, for layers that predict further tokens.
fn per_layer<T>(
    model: &Model,
    key: &str,
    count: usize,
    read: impl Fn(Field) -> Result<T>,
) -> Result<Option<Vec<T>>> {
    let Some(field) = model.read(key) else {
        return Ok(None);
    };
    match field.list(MAX_LAYERS, read)? {
        // Llama 4 was published with an empty list for the default.
        items if items.is_empty() => Ok(None),
        items if items.len() < count => Err(wrong_length(&field, count, items.len())),
        items => Ok(Some(items)),
    }
}

fn wrong_length(list: &Field, count: usize, got: usize) -> candle_core::Error {
    list.error(format_args!(
        "must have an entry for each of the {count} layers (num_hidden_layers), got {got}"
    ))
}
