//! Everything that the user says in code, beside the file.

use serde_json::{Value, json};

use super::field::Field;
use super::keys::*;
use super::parameter_object::{
    entries, has_flat_keys, layer_entries, stated_type, unread_parameters,
};
use super::parameters::RopeParameters;
use super::stated::{Candidate, Rank, Refusal, Unread};
use super::value::{Object, number};
use crate::Pairing;
use crate::convention::{Direction, RotarySlice, Tower};
use crate::error::{ErrorKind, Result};
use crate::setting::Origin;

/// A front end heeds `tower`, `convention` and `layer_types`, and the layer types that
/// `parameters` names, because they change the classes. The rest become candidates.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub tower: Option<Tower>,
    pub convention: Option<String>,
    pub layer_types: Option<Vec<String>>,
    pub parameters: RopeParameters,
    pub head_dim: Option<usize>,
    pub max_len: Option<usize>,
    pub pairing: Option<Pairing>,
    pub direction: Option<Direction>,
    pub slice: Option<RotarySlice>,
    pub softmax_scale_factor: Option<f64>,
    pub learned_alpha: Option<Vec<f64>>,
    /// Whether the rotation of the indexer is wanted, in place of the attention's.
    pub is_for_indexer: bool,
    /// The names or paths of the file's keys that may be left unread.
    pub ignored_keys: Vec<String>,
    /// The keys that only position ids need.
    pub numbering: Object,
}

impl Overrides {
    pub fn ignores(&self, field: &Field) -> bool {
        let is_named = |name: &String| {
            let outer = field.path.strip_suffix(name.as_str());
            outer.is_some_and(|outer| outer.is_empty() || outer.ends_with('.'))
        };
        field.origin == Origin::File && self.ignored_keys.iter().any(is_named)
    }

    /// The candidates for the layer type that has these names, and the flat ones if they reach it.
    pub fn candidates<'n>(
        &self,
        names: impl Iterator<Item = &'n str>,
        takes_flat: bool,
    ) -> Result<Vec<Candidate<'_>>> {
        let (flat, mut fields) = (self.parameters.section(), Vec::new());
        let mut own_type = None;
        for name in names {
            let entry = flat.section(name)?;
            own_type = own_type.or(entry.as_ref().and_then(stated_type));
            fields.extend(entry.iter().flat_map(entries));
        }
        if takes_flat {
            let replaced = stated_type(&flat)
                .filter(|old| own_type.is_some_and(|new| new.name() != old.name()));
            let is_kept =
                |(key, _): &(Key, Field)| !replaced.is_some_and(|old| old.takes_along(key));
            fields.extend(entries(&flat).into_iter().filter(is_kept));
        }
        let numbers = |list: &Vec<f64>| Value::from_iter(list.iter().copied().map(number));
        let others = [
            (HEAD_DIM, json!(self.head_dim)),
            (MAX_LEN, json!(self.max_len)),
            (PAIRING, json!(self.pairing)),
            (DIRECTION, json!(self.direction)),
            (ROTARY_SLICE, json!(self.slice)),
            (SOFTMAX_FACTOR, json!(self.softmax_scale_factor.map(number))),
            (
                LEARNED_ALPHA,
                json!(self.learned_alpha.as_ref().map(numbers)),
            ),
        ];
        let others = others.into_iter().filter(|(_, value)| !value.is_null());
        fields.extend(others.map(|(key, value)| (key, Field::new(Origin::Override, key, value))));
        let candidate = |(key, field)| Candidate::new(key, field, Rank::Override);
        Ok(fields.into_iter().map(candidate).collect())
    }

    /// Whether any parameter names no layer type.
    pub fn has_flat_parameters(&self) -> bool {
        has_flat_keys(&self.parameters.section())
    }

    /// Every overriding parameter, since each has to be used or reported.
    pub fn unread(&self) -> Vec<Unread<'_>> {
        let flat = self.parameters.section();
        let mut all = unread_parameters(&flat);
        let sections: Vec<_> = layer_entries(&flat).map(|(_, entry)| entry).collect();
        for section in sections.iter().chain([&flat]) {
            let fields = section.object.keys().filter_map(|key| section.entry(key));
            let reason =
                "changes nothing, since there is no such parameter or layer type to remove";
            let nulls = fields.filter(|field| field.value.is_null());
            all.extend(nulls.map(|field| Unread {
                refusal: Some(Refusal::new(ErrorKind::BadValue, reason)),
                ..Unread::new(field, reason)
            }));
        }
        all
    }
}
