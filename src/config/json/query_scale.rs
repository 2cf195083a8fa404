//! Reads the scales on q that grow with the position.

use super::tower_config::TowerConfig;
use crate::config::document::literal;
use crate::config::field::Field;
use crate::config::keys::{SCALING_BETA, TRAINED_LEN};
use crate::config::parameter_object::layer_entries;
use crate::config::section::Section;
use crate::config::stated::GrowingScale;
use crate::config::value::MAX_WHOLE;
use crate::error::Result;
use crate::models::ScaleRule;
use crate::query_scale::Growth;
use crate::setting::Origin;

pub fn read(config: &TowerConfig) -> Result<Option<GrowingScale>> {
    let (growth, key, is_for_unrotated_only) = match config.family.scale {
        ScaleRule::Stated => return ministral(config),
        ScaleRule::Temperature => {
            const KEY: &str = "attn_temperature_tuning";
            let beta = config
                .read("attn_scale")
                .map_or(Ok(0.1), |field| field.non_negative())?;
            let growth = Growth::llama4(beta, config.count_or("floor_scale", 8192)?);
            let is_on = config.read(KEY).map_or(Ok(true), |field| field.flag())?;
            ((is_on && beta > 0.0).then_some(growth), KEY, true)
        }
        ScaleRule::Logn => (logn(config)?, LOGN, false),
        ScaleRule::InUnrotatedLayers(growth) => (Some(growth), "model_type", true),
    };
    let path = config.section.path_of(key);
    Ok(growth.map(|growth| GrowingScale {
        growth,
        is_for_unrotated_only,
        path,
    }))
}

const LOGN: &str = "use_logn_attn";

/// Qwen 1's code has it on by default.
fn logn(config: &TowerConfig) -> Result<Option<Growth>> {
    match (config.read(LOGN), config.read(TRAINED_LEN)) {
        (Some(switch), _) if !switch.boolean()? => Ok(None),
        (Some(switch), None) => Err(switch.error("needs seq_length, which is missing")),
        (None, None) => Ok(None),
        (_, Some(length)) => {
            let trained_len = length.whole(2, MAX_WHOLE as usize)?;
            Ok(Some(Growth::Logarithm { trained_len }))
        }
    }
}

/// transformers keeps this scale among the rope parameters, and Mistral in an object of its own.
///
/// The weights were trained with it, so it stays as the file has it when an override changes the
/// rope type or the trained length.
fn ministral(config: &TowerConfig) -> Result<Option<GrowingScale>> {
    let overrides = config.overrides.parameters.section();
    const OWN: &str = "llama_4_scaling";
    let mut places = [&config.section].into_iter().chain(&config.around);
    let place = places.find(|place| place.has(OWN));
    let own = place.unwrap_or(&config.section).section(OWN)?;
    let preset = literal(config.family.preset)?;
    let mut objects = config.parameters.clone();
    if objects.is_empty() {
        objects.push(Section::root(&preset, Origin::Default));
    }
    for (_, entry) in objects.iter().chain([&overrides]).flat_map(layer_entries) {
        if let Some(beta) = entry.get(SCALING_BETA) {
            return Err(beta
                .must_be("outside the entries of the layer types, since it reaches every layer"));
        }
    }
    let stated = objects.iter().chain([&config.section]);
    let stated = stated.filter_map(|object| object.get(SCALING_BETA));
    let stated = stated.chain(own.as_ref().and_then(|own| own.get("beta")));
    let betas: Vec<Field> = overrides
        .entry(SCALING_BETA)
        .into_iter()
        .chain(stated)
        .collect();
    let Some(beta) = betas.first() else {
        return Ok(None);
    };
    for other in &betas {
        match beta.origin {
            Origin::Override => config.usage.mark_used(other),
            _ => config.usage.confirm(
                other,
                &beta.value,
                format_args!("{} takes precedence", beta.path),
            ),
        }
    }
    let mut places = own
        .iter()
        .chain(&objects)
        .chain([&config.section, &overrides]);
    let length = places.find_map(|place| place.get(TRAINED_LEN));
    length
        .iter()
        .for_each(|length| config.usage.mark_used(length));
    if beta.value.is_null() || beta.non_negative()? == 0.0 {
        return Ok(None);
    }
    let Some(length) = length else {
        return Err(beta.error(format_args!(
            "needs {TRAINED_LEN} beside it, which is missing"
        )));
    };
    Ok(Some(GrowingScale {
        growth: Growth::ministral(beta.non_negative()?, length.count()?),
        is_for_unrotated_only: false,
        path: beta.path.clone(),
    }))
}
