//! What the keys of a file show of its model, where its `model_type` is missing, unknown or added.

use super::vocabulary::{Purpose, Topic, is_another_part, lists};
use crate::config::field::Field;
use crate::config::keys::{PARTIAL, ROPE_TYPE, THETA};
use crate::config::overrides::Overrides;
use crate::config::section::Section;
use crate::config::stated::WHAT_TO_FIND_OUT;
use crate::config::value::quote;
use crate::convention::Tower;
use crate::error::{Error, ErrorKind, Result};
use crate::models::{self, Family, Known, When};

/// The row of a file format that is told by its keys.
pub fn format_of(section: &Section) -> Result<Option<&'static str>> {
    let found = first_that_holds(models::SIGNATURES.iter().copied(), section)?;
    Ok(found.map(|(_, name)| name))
}

/// The same, for a file to which a converter may have added this type.
pub fn format_behind(model_type: &str, section: &Section) -> Result<Option<&'static str>> {
    let rows = models::ADDED_TYPES
        .iter()
        .filter(|(types, ..)| lists(types, model_type));
    let found = first_that_holds(rows.map(|&(_, when, name)| (when, name)), section)?;
    Ok(found.map(|(_, name)| name))
}

fn first_that_holds<'a>(
    rows: impl Iterator<Item = (When, &'static str)>,
    section: &Section<'a>,
) -> Result<Option<(Field<'a>, &'static str)>> {
    for (when, text) in rows {
        if let Some(field) = when.holds_in(section)? {
            return Ok(Some((field, text)));
        }
    }
    Ok(None)
}

/// Why a file is not of the format that it was taken for. Keys with a topic are judged later.
pub fn doubt_about_format(
    section: &Section,
    name: &str,
    format: &Family,
    overrides: &Overrides,
) -> Option<String> {
    if let Some(switch) = section
        .get("use_hf_rope")
        .filter(|switch| *switch.value == true)
    {
        return Some(format!(
            "{} = true shows weights in the order of transformers, and not of the format {name}",
            switch.path
        ));
    }
    let belongs = |key: &str| {
        let is_remark = key.starts_with('_') || key == "model_type";
        is_remark
            || lists(format.other_keys, key)
            || format.has_own_key(key)
            || Topic::of(key).is_some()
    };
    let mut fields = section.fields().filter(|_| !format.other_keys.is_empty());
    let (_, foreign) = fields.find(|(key, field)| !belongs(key) && !overrides.ignores(field))?;
    Some(format!(
        "{} is not a key of the format {name}, which the other keys point to (if the file is of that \
         format, give the key to ConfigReader::ignore_key)",
        foreign.path
    ))
}

/// Why a file with no type may not be taken for a Llama. Many models have Llama's keys and rotate
/// otherwise, so it has to name Llama's class, or have nothing but rope keys and sizes.
pub fn doubt_about_llama(section: &Section) -> Result<Option<String>> {
    let is_llama = |class| matches!(models::of_architecture(class, false), Some(("llama", _)));
    if section.architectures().any(is_llama) {
        return Ok(None);
    }
    let is_bare = |key: &str| match Topic::of(key) {
        Some(Topic::LayerPattern) => key == "layer_types",
        topic => topic.is_some() || key.starts_with('_') || lists(models::OTHER_BARE_KEYS, key),
    };
    let foreign = section.fields().find(|(key, _)| !is_bare(key));
    let foreign = foreign.map(|(_, field)| (field, "shows this to be a whole model's config"));
    let sign = first_that_holds(models::ROTATES_OTHERWISE.iter().copied(), section)?;
    let describe =
        |(field, why): (Field, &str)| format!("{} = {} {why}", field.path, quote(&field.value));
    Ok(sign.or(foreign).map(describe))
}

fn states_base(section: &Section, overrides: &Overrides) -> Result<bool> {
    Ok(overrides.parameters.section().has(THETA) || models::HAS_BASE.holds_in(section)?.is_some())
}

/// What neither the user nor the file has stated of the three things that make a rotation, as
/// advice. The pairing has to come from the user, who takes on the model by stating it.
pub fn still_to_state(section: &Section, overrides: &Overrides) -> Result<Option<&'static str>> {
    let parameters = overrides.parameters.section();
    let has_width = parameters.has(PARTIAL)
        || is_axial(&parameters)
        || models::HAS_WIDTH.holds_in(section)?.is_some();
    Ok(
        match (
            overrides.pairing,
            states_base(section, overrides)?,
            has_width,
        ) {
            (None, ..) | (_, false, false) => Some(WHAT_TO_FIND_OUT),
            (_, false, true) => Some(
                "Its base is still missing: give it to ConfigReader::parameters, with RopeParameters::with_theta",
            ),
            (_, true, false) => Some(
                "How many channels of a head it rotates is still missing: give their share to \
             ConfigReader::parameters, with RopeParameters::with_partial_rotary_factor",
            ),
            (_, true, true) => None,
        },
    )
}

pub fn is_axial(parameters: &Section) -> bool {
    parameters
        .object
        .get(ROPE_TYPE)
        .is_some_and(|name| name == "axial")
}

/// A known model inside an unknown one.
pub struct InnerTower<'a> {
    pub model_type: &'static str,
    /// The objects that lead to it, and then its own.
    pub way: Vec<Section<'a>>,
}

/// The known models in a config that could be this tower. One at a usual key is the only one.
pub fn inner_towers<'a>(section: &Section<'a>, tower: Tower) -> Vec<InnerTower<'a>> {
    /// Real wrappers have a few parts, at most three levels down.
    const MAX_PARTS: usize = 16;
    const MAX_LEVELS: usize = 3;
    let (mut found, mut ways) = (Vec::new(), vec![Vec::new()]);
    while let Some(way) = ways.pop() {
        let outer: &Section = way.last().unwrap_or(section);
        let usual = usual_keys(tower).iter().find(|key| outer.has(key));
        let keys = outer.object.keys().filter(|key| match usual {
            Some(usual) => key == usual,
            None => !is_another_part(key, Purpose::Find(tower)),
        });
        for inner in keys.filter_map(|key| outer.child(key)).take(MAX_PARTS) {
            let known = inner
                .object
                .get("model_type")
                .and_then(|name| models::find(name.as_str()?));
            let way = [&way[..], &[inner]].concat();
            match known {
                Some((model_type, known)) if has_tower(known, tower) => {
                    found.push(InnerTower { model_type, way })
                }
                None if way.len() < MAX_LEVELS => ways.push(way),
                _ => {}
            }
        }
    }
    found
}

pub fn usual_keys(tower: Tower) -> &'static [&'static str] {
    match tower {
        Tower::Text => models::TEXT_KEYS,
        Tower::Vision => &["vision_config"],
    }
}

fn has_tower(known: Known, tower: Tower) -> bool {
    match known {
        Known::Family(family) => family.tower() == tower,
        Known::Container(container) => container.part(tower, |_| false).is_some(),
        Known::Refused(_) => false,
    }
}

impl InnerTower<'_> {
    pub fn path(&self) -> &str {
        self.way.last().map_or("", |section| &section.path)
    }
}

/// The error for an unknown model that holds known ones.
pub fn unknown_wrapper(doubt: &str, inner: &[InnerTower]) -> Error {
    let named = inner
        .iter()
        .take(4)
        .map(|tower| format!("{} is a {}", tower.path(), tower.model_type));
    let remedy = match inner {
        [only] => format!(
            "read it by giving {:?} to ConfigReader::convention",
            only.model_type
        ),
        _ => "pass the object of the one that you need alone".to_owned(),
    };
    Error::new(
        ErrorKind::UnknownModel,
        format!(
            "{doubt}. Inside it, {}. If the code around that leaves its rotation as it is, {remedy}",
            named.collect::<Vec<_>>().join(", and ")
        ),
    )
}
