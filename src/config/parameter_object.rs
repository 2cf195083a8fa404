//! Reads a `rope_parameters` object, be it a file's or an override.

use serde_json::{Value, json};

use super::field::Field;
use super::keys::{Key, MAX_LEN, ROPE_TYPE, TRAINED_LEN};
use super::rope_types::{self, RopeType, is_parameter};
use super::section::Section;
use super::stated::Unread;
use crate::MropeLayout;

/// The flat parameters, nulls included. The type is in today's spelling, so that `type` and
/// `rope_type` can be seen to agree.
pub fn entries<'a>(parameters: &Section<'a>) -> Vec<(Key, Field<'a>)> {
    let entry = |key| {
        let mut field = parameters.entry(key)?;
        if !matches!(key, ROPE_TYPE | "type") {
            return Some((key, field));
        }
        if let Ok(rope_type) = RopeType::named_by(&field) {
            *field.value.to_mut() = rope_type.name().into();
        }
        Some((ROPE_TYPE, field))
    };
    rope_types::parameters().filter_map(entry).collect()
}

/// The rope type that the object names, if it is a known one.
pub fn stated_type(parameters: &Section) -> Option<&'static RopeType> {
    let name = parameters
        .get(ROPE_TYPE)
        .or_else(|| parameters.get("type"))?;
    RopeType::named_by(&name).ok()
}

pub fn has_flat_keys(parameters: &Section) -> bool {
    parameters.object.keys().any(|key| is_parameter(key))
}

/// The entries that hold the parameters of one layer type.
pub fn layer_entries<'a>(parameters: &Section<'a>) -> impl Iterator<Item = (&'a str, Section<'a>)> {
    let keys = parameters.object.keys().filter(|key| !is_parameter(key));
    keys.filter_map(|key| Some((key.as_str(), parameters.child(key)?)))
}

/// Every value in the object, with the reason to give if it turns out to have no effect.
pub fn unread_parameters<'a>(parameters: &Section<'a>) -> Vec<Unread<'a>> {
    let unread = |(key, field): (&str, Field<'a>)| {
        let reason = match key {
            "llama_4_scaling_beta" => "it is for the attention layer, which scales q by it",
            _ if is_parameter(key) => "this rope type does not use it",
            _ => "it is not a rope parameter",
        };
        let claim = claim(key, &field.value);
        // These multiply something, so 1 is what they are when nothing reads them.
        let is_neutral = matches!(key, "factor" | "attn_factor" | "extrapolation_factor")
            && field.holds(&json!(1));
        (!is_neutral).then(|| Unread {
            claim,
            ..Unread::new(field, reason)
        })
    };
    let mut all = Vec::new();
    for (key, field) in parameters.fields() {
        match parameters.child(key) {
            Some(entry) => all.extend(entry.fields().filter_map(unread)),
            None => all.extend(unread((key, field))),
        }
    }
    all
}

/// What a parameter says of the rotation, which may be so without it.
fn claim(key: &str, value: &Value) -> Option<(Key, Value)> {
    let key = match key {
        "interleaved" if *value == true => {
            return Some(("mrope_layout", json!(MropeLayout::Cyclic)));
        }
        TRAINED_LEN => MAX_LEN,
        "type" => ROPE_TYPE,
        _ => rope_types::parameters().find(|known| *known == key)?,
    };
    (value.is_number() || value.is_string()).then(|| (key, value.clone()))
}
