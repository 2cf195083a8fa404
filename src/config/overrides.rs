//! Everything that the user says in code, beside the file.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::field::Field;
use super::keys::{DIRECTION, HEAD_DIM, Key, MAX_LEN, PAIRING, ROTARY_SLICE};
use super::parameter_object::{
    entries, has_flat_keys, layer_entries, stated_type, unread_parameters,
};
use super::parameters::RopeParameters;
use super::stated::{Candidate, Rank, Unread};
use super::value::Object;
use crate::Pairing;
use crate::convention::{Direction, RotarySlice, Tower};
use crate::error::Result;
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
    /// By path, the parameters whose rope type a later override has replaced, and that type.
    pub carried: BTreeMap<String, &'static str>,
    /// The keys that only position ids need.
    pub numbering: Object,
}

impl Overrides {
    /// Lays parameters over the earlier ones, key by key.
    pub fn add_parameters(&mut self, later: RopeParameters) {
        let (old, new) = (self.parameters.section(), later.section());
        let by_layer = layer_entries(&new).filter_map(|(name, new)| Some((old.child(name)?, new)));
        for (old, new) in by_layer.chain([(old.clone(), new.clone())]) {
            if let (Some(old_type), Some(new_type)) = (stated_type(&old), stated_type(&new))
                && old_type.name() != new_type.name()
            {
                self.carried
                    .retain(|_, stated_for| *stated_for != new_type.name());
                for (_, field) in old.fields().filter(|(key, _)| old_type.has_key(key)) {
                    self.carried.entry(field.path).or_insert(old_type.name());
                }
            }
            for (_, restated) in new.fields() {
                self.carried.remove(&restated.path);
            }
        }
        self.parameters.merge(later);
    }

    /// The rope type that an override was stated for, if a later one has replaced that type.
    pub fn carried_from(&self, field: &Field) -> Option<&'static str> {
        let old_type = self.carried.get(&field.path).copied();
        old_type.filter(|_| field.origin == Origin::Override)
    }

    /// The candidates for the layer type that has these names, and the flat ones if they reach it.
    pub fn candidates<'n>(
        &self,
        names: impl Iterator<Item = &'n str>,
        takes_flat: bool,
    ) -> Result<Vec<Candidate<'_>>> {
        let (flat, mut fields) = (self.parameters.section(), Vec::new());
        for name in names {
            fields.extend(flat.section(name)?.iter().flat_map(entries));
        }
        if takes_flat {
            fields.extend(entries(&flat));
        }
        let others: [(Key, Value); _] = [
            (HEAD_DIM, json!(self.head_dim)),
            (MAX_LEN, json!(self.max_len)),
            (PAIRING, json!(self.pairing)),
            (DIRECTION, json!(self.direction)),
            (ROTARY_SLICE, json!(self.slice)),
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
            let reason = "there is no such parameter or layer type to remove";
            let nulls = fields.filter(|field| field.value.is_null());
            all.extend(nulls.map(|field| Unread::new(field, reason)));
        }
        all
    }
}
