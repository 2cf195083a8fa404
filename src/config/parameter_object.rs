//! Reads a `rope_parameters` object, be it a file's or an override.

use serde_json::{Value, json};

use super::field::Field;
use super::keys::{Key, MAX_LEN, ROPE_TYPE, TRAINED_LEN};
use super::rope_types::{self, RopeType, is_parameter};
use super::section::Section;
use super::spelling::is_near_miss;
use super::stated::{Refusal, Unread};
use crate::MropeLayout;
use crate::error::ErrorKind;
use crate::setting::Origin;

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
    let keys = parameters
        .object
        .keys()
        .filter(|key| !is_parameter(key) && !is_remark(key));
    keys.filter_map(|key| Some((key.as_str(), parameters.child(key)?)))
}

/// Every value in the object, with what to say if it turns out to have no effect.
pub fn unread_parameters<'a>(parameters: &Section<'a>) -> Vec<Unread<'a>> {
    let mut all = Vec::new();
    for (key, field) in parameters.fields().filter(|(key, _)| !is_remark(key)) {
        match parameters.child(key) {
            Some(entry) => all.extend(entry.fields().filter_map(unread)),
            None => all.extend(unread((key, field))),
        }
    }
    all
}

fn unread<'a>((key, field): (&str, Field<'a>)) -> Option<Unread<'a>> {
    let is_neutral = match key {
        // These multiply something, so 1 is what they are when nothing reads them.
        "factor" | "attn_factor" | "extrapolation_factor" => field.holds(&json!(1)),
        "interleaved" => *field.value == false,
        _ => is_remark(key),
    };
    if is_neutral {
        return None;
    }
    let refusal = match (is_parameter(key), field.origin) {
        (false, _) => {
            let meant = rope_types::parameters().find(|known| is_near_miss(key, known));
            let hint = meant.map_or(String::new(), |meant| format!(": did you mean {meant}?"));
            Some(format!("is not a rope parameter that this crate knows{hint}"))
        }
        // The trained length is a fact about the model, whether or not the type needs it.
        (true, Origin::Override) if key != TRAINED_LEN => Some(
            "changes nothing, since the rope type does not use it: remove it, or state the rope_type \
             that it belongs to"
                .to_owned(),
        ),
        (true, _) => None,
    };
    Some(Unread {
        claim: claim(key, &field.value),
        refusal: refusal.map(|message| Refusal::new(ErrorKind::BadValue, message)),
        ..Unread::new(field, "this rope type does not use it")
    })
}

/// A comment, or Yarn-Llama's record of how it was trained.
fn is_remark(key: &str) -> bool {
    key == "finetuned" || key.starts_with('_')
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
