//! Reads a `rope_parameters` object, be it a file's or an override.

use super::section::Section;
use crate::config::field::Field;
use crate::config::keys::{Key, ROPE_TYPE};
use crate::config::scaling::{self, RopeType, is_parameter};
use crate::config::stated::Unread;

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
    scaling::parameters().filter_map(entry).collect()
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
        Unread { field, reason }
    };
    let mut all = Vec::new();
    for (key, field) in parameters.fields() {
        match parameters.child(key) {
            Some(entry) => all.extend(entry.fields().map(unread)),
            None => all.push(unread((key, field))),
        }
    }
    all
}
