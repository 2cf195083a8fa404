//! Lists a model's layers: the type of each, whether it is rotated, and its own values.

use std::collections::BTreeMap;

use super::tower_config::TowerConfig;
use crate::config::field::Field;
use crate::config::limits::MAX_LAYERS;
use crate::config::section::Section;
use crate::config::value::printable;
use crate::convention::{FULL, SLIDING};
use crate::error::{Result, bail};
use crate::models::{Pattern, Place, Rotated};
use crate::setting::Origin;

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
pub type OwnValues = Vec<(&'static str, Field<'static>)>;

#[derive(Clone, Default)]
pub struct Layer {
    pub layer_type: Option<String>,
    pub own_values: OwnValues,
    pub is_skipped: bool,
}

/// The layers, with their types as stated or else as the family's pattern gives them.
pub fn typed_layers(config: &TowerConfig) -> Result<Vec<Layer>> {
    let pattern = &config.family.pattern;
    let count = match &config.overrides.layer_types {
        Some(types) => Some(Field::new(
            Origin::Override,
            "num_hidden_layers",
            types.len(),
        )),
        None => config.read("num_hidden_layers"),
    };
    let count = count.map(|field| field.whole(0, MAX_LAYERS)).transpose()?;
    let mut types = match stated_types(config)? {
        Some((field, mut types)) => {
            let count = count.unwrap_or(types.len());
            if types.len() < count || (types.len() > count && !pattern.allows_extra_layers) {
                return Err(wrong_length(&field, count, types.len()));
            }
            types.truncate(count);
            types
        }
        None => {
            let count = count.unwrap_or(config.family.layer_count);
            match default_types(config, pattern, count)? {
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

fn stated_types<'a>(config: &TowerConfig<'a>) -> Result<Option<(Field<'a>, Vec<String>)>> {
    let overridden = config.overrides.layer_types.as_deref();
    let overridden = overridden.map(|types| Field::new(Origin::Override, "layer_types", types));
    if let Some(field) = overridden.or_else(|| config.read("layer_types")) {
        let types = field.list(MAX_LAYERS, |item| item.text().map(str::to_owned))?;
        return Ok(Some((field, types)));
    }
    if let Some((key, [if_zero, otherwise])) = config.family.pattern.older_list
        && let Some(field) = config.read(key)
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

fn default_types(
    config: &TowerConfig,
    pattern: &Pattern,
    count: usize,
) -> Result<Option<Vec<String>>> {
    let Some(type_of) = pattern.type_of else {
        return Ok(None);
    };
    let period = match pattern.period_key.and_then(|key| config.read(key)) {
        // EXAONE 4 spells out one period, as in "LLLG".
        Some(field) if field.value.as_str().is_some_and(is_local_then_global) => {
            field.text()?.len()
        }
        Some(field) => field.count()?,
        None => pattern.period,
    };
    let (dense, dense_period) = dense_prefix(config)?;
    let place = |index: usize| match index.checked_sub(dense) {
        Some(index) => Place {
            index,
            count: count - dense,
            period,
        },
        None => Place {
            index,
            count: dense,
            period: dense_period,
        },
    };
    Ok(Some(
        (0..count)
            .map(|index| type_of(place(index)).to_owned())
            .collect(),
    ))
}

fn is_local_then_global(period: &str) -> bool {
    period.trim_start_matches('L') == "G"
}

/// The number of leading dense layers that follow a pattern of their own, and its period.
fn dense_prefix(config: &TowerConfig) -> Result<(usize, usize)> {
    if config.family.rotated != Rotated::SlidingOrDense {
        return Ok((0, 1));
    }
    let dense = config.read("first_k_dense_replace");
    let dense = dense.map_or(Ok(0), |field| field.whole(0, MAX_LAYERS))?;
    Ok((
        dense,
        config.count_or("prefix_dense_sliding_window_pattern", 1)?,
    ))
}

/// Marks the attention layers that the model runs without a rotation.
pub fn skip_layers(config: &TowerConfig, layers: &mut [Layer]) -> Result<()> {
    let count = layers.len();
    let is_sliding = |index: usize| layers[index].layer_type.as_deref() == Some(SLIDING);
    let by_rule = |rule: &dyn Fn(usize) -> bool| (0..count).map(rule).collect();
    let is_set = |item: Field| item.flag();
    let rotated: Vec<bool> = match config.family.rotated {
        Rotated::All => return Ok(()),
        Rotated::SlidingIfWindowed if config.section.is_null("sliding_window") => return Ok(()),
        Rotated::Sliding | Rotated::SlidingIfWindowed => by_rule(&is_sliding),
        Rotated::SlidingOrDense => {
            let (prefix, period) = dense_prefix(config)?;
            let dense = per_layer(config, "mlp_layer_types", count, |item| {
                Ok(item.text()? == "dense")
            })?;
            let dense = dense.unwrap_or_else(|| by_rule(&|index| index < prefix));
            by_rule(&|index| is_sliding(index) || (dense[index] && period == 1))
        }
        Rotated::Listed(..) if layers.iter().any(|layer| layer.layer_type.is_some()) => {
            return Ok(());
        }
        Rotated::Listed(key, default) => match listed(config, key, default, count)? {
            Some(flags) => flags,
            None => return Ok(()),
        },
        Rotated::Unlisted(key, default) => {
            let flags = listed(config, key, Some(default), count)?.unwrap_or_default();
            by_rule(&|index| !flags[index])
        }
        Rotated::ByBlockTypes => {
            let period = attention_blocks(config)?;
            by_rule(&|index| period[index % period.len()])
        }
        Rotated::ByNoRopeLayers => {
            // Despite the name, 1 stands for a layer that is rotated.
            let flags = per_layer(config, "no_rope_layers", count, is_set)?;
            let interval = config.count_or("no_rope_layer_interval", 4)?;
            flags.unwrap_or_else(|| by_rule(&|index| !(index + 1).is_multiple_of(interval)))
        }
        Rotated::Flagged(key) => match per_layer(config, key, count, is_set)? {
            Some(flags) => flags,
            None => return Ok(()),
        },
        Rotated::ByLayerTheta { skips_every } => {
            let flags = per_layer(config, "layer_rope_theta", count, is_set)?;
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

/// Whether each layer is in a list of indices. As in transformers, it may name layers past the last.
fn listed(
    config: &TowerConfig,
    key: &str,
    default: Option<&[usize]>,
    count: usize,
) -> Result<Option<Vec<bool>>> {
    let stated = config
        .read(key)
        .map(|field| field.list(MAX_LAYERS, |item| item.whole(0, MAX_LAYERS)));
    let stated = stated.transpose()?;
    Ok(stated.as_deref().or(default).map(|indices| {
        let mut flags = vec![false; count];
        for &index in indices.iter().filter(|&&index| index < count) {
            flags[index] = true;
        }
        flags
    }))
}

/// Which layers of one period of RecurrentGemma have attention.
fn attention_blocks(config: &TowerConfig) -> Result<Vec<bool>> {
    let Some(field) = config.read("block_types") else {
        return Ok(vec![false, false, true]);
    };
    let period = field.list(MAX_LAYERS, |item| match item.text()? {
        "attention" => Ok(true),
        "recurrent" => Ok(false),
        _ => Err(item.must_be("attention or recurrent")),
    })?;
    match period.is_empty() {
        true => Err(field.must_be("a list of at least one block")),
        false => Ok(period),
    }
}

pub fn read_own_values(config: &TowerConfig, layers: &mut [Layer]) -> Result<()> {
    let count = layers.len();
    for (index, section) in per_layer_configs(config, count)? {
        let stated = PER_LAYER_KEYS
            .iter()
            .filter_map(|&key| Some((key, section.get(key)?)));
        for (key, field) in stated {
            field.positive()?;
            config.usage.mark_used(&field);
            layers[index].own_values.push((key, field.into_owned()));
        }
    }
    for &(key, list_key) in config.family.lists {
        if !config
            .section
            .get(list_key)
            .is_some_and(|list| list.value.is_array())
        {
            continue;
        }
        let items = per_layer(config, list_key, count, |item| Ok(item.into_owned()))?;
        for (layer, item) in layers.iter_mut().zip(items.unwrap_or_default()) {
            layer.own_values.push((key, item));
        }
    }
    const SCALED: &str = "rope_scaling_layers";
    if config.family.scales_listed_layers
        && let Some(is_scaled) = listed(config, SCALED, None, count)?
    {
        let formula = format!("not in {}", config.section.path_of(SCALED));
        for (layer, _) in layers
            .iter_mut()
            .zip(is_scaled)
            .filter(|(_, scaled)| !scaled)
        {
            let unscaled = Field::new(Origin::Derived, &formula, "default");
            layer.own_values.push(("rope_type", unscaled));
        }
    }
    Ok(())
}

fn per_layer_configs<'a>(
    config: &TowerConfig<'a>,
    count: usize,
) -> Result<BTreeMap<usize, Section<'a>>> {
    let mut sections = BTreeMap::new();
    let Some(all) = config.section.section("per_layer_config")? else {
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
    config: &TowerConfig,
    key: &str,
    count: usize,
    read: impl Fn(Field) -> Result<T>,
) -> Result<Option<Vec<T>>> {
    let Some(field) = config.read(key) else {
        return Ok(None);
    };
    match field.list(MAX_LAYERS, read)? {
        // Llama 4 was published with an empty list for the default.
        items if items.is_empty() => Ok(None),
        items if items.len() < count => Err(wrong_length(&field, count, items.len())),
        items => Ok(Some(items)),
    }
}

fn wrong_length(list: &Field, count: usize, got: usize) -> crate::error::Error {
    list.error(format_args!(
        "must have an entry for each of the {count} layers (num_hidden_layers), got {got}"
    ))
}
