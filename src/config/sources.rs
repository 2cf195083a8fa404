//! The places that a value can come from, in order of precedence.
//!
//! 1. overrides from code
//! 2. values that the file gives to single layers
//! 3. `rope_scaling`, then `rope_parameters`
//! 4. keys at the top level of the tower, the family's own spelling first
//! 5. defaults

use candle_core::{Error, Result, bail};
use serde_json::{Value, json};

use super::families::{Family, Flat, LayerType};
use super::field::{Field, Section};
use super::keys::{self, PARAMETERS, RopeType};
use super::layer_plan::{Class, LayerPlan};
use super::resolve::Model;
use super::{NoteKind, Origin, Setting, json};

const THETA: &str = "rope_theta";
const PARTIAL: &str = "partial_rotary_factor";
const TRAINED_LEN: &str = "original_max_position_embeddings";
const MAX_LEN: &str = "max_position_embeddings";
const SIZES: &[&str] = &[
    "head_dim",
    "qk_rope_head_dim",
    "hidden_size",
    "embed_dim",
    "num_attention_heads",
];

struct Candidate<'a> {
    key: &'static str,
    field: Field<'a>,
    /// Whether transformers overlooks this value, which makes using it a departure.
    is_overlooked: bool,
}

/// The values on offer for one class of layers, and a record of those that were taken.
pub(super) struct Sources<'a> {
    pub model: &'a Model<'a>,
    pub family: &'static Family,
    pub layer_type: Option<&'static LayerType>,
    candidates: Vec<Candidate<'a>>,
    settings: Vec<Setting>,
}

/// Gathering.
impl<'a> Sources<'a> {
    pub fn new(model: &'a Model<'a>, plan: &LayerPlan<'a>, class: &Class) -> Result<Self> {
        let name = class.layer_type.as_deref();
        let mut sources = Self {
            model,
            family: model.family,
            layer_type: name.and_then(|name| model.family.layer_type(name)),
            candidates: Vec::new(),
            settings: Vec::new(),
        };
        sources.add_overrides(name)?;
        for (key, field) in &class.own_values {
            sources.push(key, field.clone(), false);
        }
        let is_flat = plan.nested.is_empty() && sources.layer_type.is_none();
        if is_flat {
            // The one top-level key that outranks its nested twin, for the sake of Phi-3.
            sources.add_top_level(TRAINED_LEN, TRAINED_LEN);
        }
        sources.add_top_level(MAX_LEN, MAX_LEN);
        let has_entry = sources.add_stated(plan, name)?;
        match sources.layer_type {
            Some(layer_type) => sources.add_rest_of_layer_type(layer_type, has_entry)?,
            None => sources.add_rest(has_entry)?,
        }
        if !is_flat && let Some(field) = model.tower.get(TRAINED_LEN) {
            sources.push(TRAINED_LEN, field, true);
        }
        SIZES.iter().for_each(|key| sources.add_top_level(key, key));
        for Candidate { key, field, .. } in &sources.candidates {
            keys::check(key, field)?;
        }
        Ok(sources)
    }

    fn add_overrides(&mut self, layer_type: Option<&str>) -> Result<()> {
        let request = self.model.request;
        let overrides = request.parameters.section();
        if let Some(name) = layer_type {
            for spelling in self.family.spellings_of(name) {
                if let Some(entry) = overrides.section(spelling)? {
                    self.add_parameters(&entry, |_| false);
                }
            }
        }
        if overrides.object.keys().any(|key| keys::is_parameter(key))
            && self.takes_flat("overrides")?
        {
            self.add_parameters(&overrides, |_| false);
        }
        let sizes = Section::root(&request.keys, Origin::Override);
        if let Some(head_dim) = sizes.get("head_dim") {
            self.push("head_dim", head_dim, false);
        }
        Ok(())
    }

    /// Adds the file's parameter objects, and says whether any is for this class.
    fn add_stated(&mut self, plan: &LayerPlan<'a>, layer_type: Option<&str>) -> Result<bool> {
        let family = self.family;
        let mut has_entry = false;
        for flat in &plan.flat {
            if flat.object.is_empty() || !self.takes_flat(&flat.path)? {
                has_entry |= self.layer_type.is_none();
                continue;
            }
            let is_scaling = flat.path.ends_with("rope_scaling");
            let is_overlooked = |key: &str| match (family.fills_entries, is_scaling) {
                (true, true) => key == "type",
                (true, false) => true,
                // transformers replaces rope_parameters with rope_scaling.
                (false, false) => has_entry,
                (false, true) => family.overlooks("rope_scaling"),
            };
            self.add_parameters(flat, is_overlooked);
            if let Some(Flat::KeepsTheta(defaults)) = self.layer_type.map(|t| t.flat) {
                let is_flat_theta = |c: &Candidate| c.field.path == flat.path_of(THETA);
                self.candidates
                    .retain(|candidate| !is_flat_theta(candidate));
                self.add_defaults(defaults)?;
            } else {
                has_entry = true;
            }
        }
        for nested in &plan.nested {
            for spelling in layer_type
                .into_iter()
                .flat_map(|name| family.spellings_of(name))
            {
                if let Some(entry) = nested.section(spelling)? {
                    self.add_parameters(&entry, |key| key == "truncate");
                    has_entry = true;
                }
            }
            for (_, stray) in nested.fields().filter(|(key, _)| keys::is_parameter(key)) {
                let reason = "it is beside the entries of the layer types, not inside one";
                self.model.ledger.pass_over(&stray, reason);
            }
        }
        Ok(has_entry)
    }

    /// Whether parameters that name no layer type are meant for this class.
    fn takes_flat(&self, what: &str) -> Result<bool> {
        let types = self.family.layer_types;
        if !types.is_empty() && types.iter().all(|known| known.flat == Flat::Ignores) {
            let names: Vec<_> = types.iter().map(|known| known.name).collect();
            let names = names.join(", ");
            bail!(
                "{what} must be keyed by layer type ({names}) for this model, got flat parameters"
            )
        }
        Ok(self
            .layer_type
            .is_none_or(|known| known.flat != Flat::Ignores))
    }

    fn add_rest(&mut self, has_entry: bool) -> Result<()> {
        let family = self.family;
        let start = self.candidates.len();
        self.add_top_level(THETA, THETA);
        self.add_top_level(PARTIAL, PARTIAL);
        if !has_entry {
            let preset = json::literal(family.preset)?;
            for candidate in &mut self.candidates[start..] {
                candidate.is_overlooked |= preset.contains_key(candidate.key);
            }
            self.add_defaults(family.preset)?;
        }
        self.push_default(THETA, json::number(family.theta));
        Ok(())
    }

    fn add_rest_of_layer_type(&mut self, layer_type: &LayerType, has_entry: bool) -> Result<()> {
        let start = self.candidates.len();
        match layer_type.theta_key {
            Some(key) => self.add_top_level(THETA, key),
            None if has_entry => self.add_top_level(THETA, THETA),
            None => {}
        }
        for candidate in &mut self.candidates[start..] {
            candidate.is_overlooked |= layer_type.is_theta_overlooked;
        }
        // A type with a key of its own builds its preset from the top level. Others have it fixed.
        let preset = if has_entry { "{}" } else { layer_type.preset };
        let (fixed, built) = match layer_type.theta_key {
            Some(_) => ("{}", preset),
            None => (preset, "{}"),
        };
        self.add_defaults(fixed)?;
        self.add_top_level(PARTIAL, PARTIAL);
        self.add_defaults(built)?;
        self.push_default(THETA, json::number(layer_type.theta));
        Ok(())
    }

    fn add_parameters(&mut self, parameters: &Section<'a>, is_overlooked: impl Fn(&str) -> bool) {
        for &(key, _) in PARAMETERS {
            let Some(mut field) = parameters.entry(key) else {
                continue;
            };
            let is_overlooked = is_overlooked(key) || self.family.overlooks_parameter(key);
            if !matches!(key, "rope_type" | "type") {
                self.push(key, field, is_overlooked);
                continue;
            }
            // In today's spelling, so that `type` and `rope_type` can be seen to agree.
            if let Ok(mut rope_type) = RopeType::read(&field) {
                let is_from_file = field.origin == Origin::File;
                if rope_type == RopeType::Yarn && self.family.yarn_means_longrope && is_from_file {
                    rope_type = RopeType::LongRope;
                }
                *field.value.to_mut() = json!(rope_type);
            }
            self.push("rope_type", field, is_overlooked);
        }
    }

    /// Offers the top-level key `name` as a value of `key`.
    pub fn add_top_level(&mut self, key: &'static str, name: &str) {
        let is_list =
            |field: &Field| field.value.is_array() && self.family.lists.contains(&(key, name));
        let mut fields = self.model.candidates(name);
        fields.retain(|field| !is_list(field));
        for field in fields {
            let tower = &self.model.tower.path;
            let name = field.path.strip_prefix(tower).unwrap_or(&field.path);
            let is_overlooked = self.family.overlooks(name.trim_start_matches('.'));
            self.push(key, field, is_overlooked);
        }
    }

    fn add_defaults(&mut self, defaults: &str) -> Result<()> {
        let defaults = json::literal(defaults)?;
        for &(key, _) in PARAMETERS {
            if let Some(value) = defaults.get(key) {
                self.push_default(key, value.clone());
            }
        }
        Ok(())
    }

    pub fn push_default(&mut self, key: &'static str, value: impl Into<Value>) {
        self.push(key, Field::new(Origin::Default, key, value), false);
    }

    fn push(&mut self, key: &'static str, field: Field<'a>, is_overlooked: bool) {
        let is_overlooked = is_overlooked && field.origin == Origin::File;
        self.candidates.push(Candidate {
            key,
            field,
            is_overlooked,
        });
    }
}

/// Taking.
impl<'a> Sources<'a> {
    /// Every value on offer for a key, best first. A null override hides what the file says.
    fn offers(&self, key: &str) -> impl Iterator<Item = &Candidate<'a>> {
        let mut is_removed = false;
        self.candidates.iter().filter(move |candidate| {
            let Field { value, origin, .. } = &candidate.field;
            if candidate.key != key {
                return false;
            }
            is_removed |= value.is_null() && *origin == Origin::Override;
            !(value.is_null() || (is_removed && *origin == Origin::File))
        })
    }

    /// The best value of a key, without counting it as used.
    pub fn peek(&self, key: &str) -> Option<Field<'a>> {
        self.offers(key).next().map(|best| best.field.clone())
    }

    pub fn is_offered(&self, key: &str, value: &str) -> bool {
        self.offers(key).any(|offer| *offer.field.value == value)
    }

    pub fn stated_null(&self, key: &str) -> Option<&Field<'a>> {
        let is_null = |c: &&Candidate| c.key == key && c.field.value.is_null();
        self.candidates.iter().find(is_null).map(|c| &c.field)
    }

    /// The best value of a key, which goes on record as a setting.
    pub fn take(&mut self, key: &'static str) -> Option<Field<'a>> {
        let ledger = &self.model.ledger;
        let best = self.offers(key).next()?;
        let field = best.field.clone();
        for Candidate { field: other, .. } in self.offers(key) {
            match field.origin {
                _ if other.agrees_with(&field) => ledger.mark_used(other),
                // Replacing the file's value is the whole point of an override.
                Origin::Override if other.origin == Origin::File => ledger.mark_used(other),
                _ => ledger.pass_over(other, format_args!("{} takes precedence", field.path)),
            }
        }
        let theirs = self.offers(key).find(|offer| !offer.is_overlooked);
        if best.is_overlooked && !theirs.is_some_and(|theirs| theirs.field.agrees_with(&field)) {
            ledger.depart(&field);
        }
        Some(self.record(key, field))
    }

    pub fn take_or(&mut self, key: &'static str, default: impl Into<Value>) -> Field<'a> {
        let default = Field::new(Origin::Default, key, default);
        self.take_or_else(key, default)
    }

    pub fn take_or_else(&mut self, key: &'static str, fallback: Field<'a>) -> Field<'a> {
        self.push(key, fallback.clone(), false);
        self.take(key).unwrap_or(fallback)
    }

    /// A switch that is on unless stated otherwise.
    pub fn take_switch(&mut self, key: &'static str, null: Option<Field>) -> Result<bool> {
        let field = self.take_or(key, true);
        if let Some(Field {
            path,
            origin: Origin::File,
            ..
        }) = &null
            && field.origin == Origin::Default
        {
            let message = format!("{path} is null and so true, though transformers reads false");
            self.model.ledger.note(NoteKind::Departure, path, message);
        }
        field.boolean()
    }

    pub fn require(&mut self, key: &'static str) -> Result<Field<'a>> {
        self.take(key).ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> Error {
        match self.peek("rope_type") {
            Some(rope_type) => {
                let name = &rope_type.value;
                rope_type.error(format_args!("{name} needs {key}, which is missing"))
            }
            None => Error::msg(format!("{key} is missing")),
        }
    }

    /// Says why the values on offer for a key are not used.
    pub fn decline(&self, key: &str, reason: &str) {
        for offer in self.offers(key) {
            self.model.ledger.pass_over(&offer.field, reason);
        }
    }

    /// Accepts a key that only repeats what is known, and declines one that says otherwise.
    pub fn confirm(&self, key: &str, known: impl Into<Value>, reason: &str) {
        let known = Field::new(Origin::Derived, key, known);
        for offer in self
            .offers(key)
            .filter(|offer| offer.field.agrees_with(&known))
        {
            self.model.ledger.mark_used(&offer.field);
        }
        self.decline(key, reason);
    }

    pub fn record(&mut self, key: &'static str, field: Field<'a>) -> Field<'a> {
        self.settings.retain(|setting| setting.key != key);
        self.settings.push(Setting {
            key,
            value: (*field.value).clone(),
            origin: field.origin,
            source: field.path.clone(),
        });
        field
    }

    pub fn into_settings(self) -> Vec<Setting> {
        self.settings
    }
}
