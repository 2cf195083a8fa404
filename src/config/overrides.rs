//! Everything that the user says in code, beside the file.

use candle_core::Result;
use serde_json::{Value, json};

use super::convention::{Direction, RotarySlice, Tower};
use super::field::Field;
use super::json::parameter_object::{entries, has_flat_keys, unread_parameters};
use super::keys::{DIRECTION, HEAD_DIM, Key, MAX_LEN, PAIRING, ROTARY_SLICE};
use super::parameters::RopeParameters;
use super::report::Origin;
use super::stated::{Offer, Rank, Unread};
use crate::Pairing;

/// A front end heeds `tower`, `convention` and `layer_types`, and the layer types that
/// `parameters` names, because they change the classes. The rest become offers.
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
}

impl Overrides {
    /// The offers for the layer type that has these names, and the flat ones if they reach it.
    pub fn offers<'n>(
        &self,
        names: impl Iterator<Item = &'n str>,
        takes_flat: bool,
    ) -> Result<Vec<Offer<'_>>> {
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
        let offer = |(key, field)| Offer::new(key, field, Rank::Override);
        Ok(fields.into_iter().map(offer).collect())
    }

    /// Whether any parameter names no layer type.
    pub fn has_flat_parameters(&self) -> bool {
        has_flat_keys(&self.parameters.section())
    }

    /// Every overriding parameter, since each has to be used or reported.
    pub fn unread(&self) -> Vec<Unread<'_>> {
        unread_parameters(&self.parameters.section())
    }
}
