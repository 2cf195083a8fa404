//! Collects the values that a tower's config gives to one class of layers.

use serde_json::{Value, json};

use super::classes::{Class, Classes};
use super::tower_config::TowerConfig;
use crate::config::document::literal;
use crate::config::field::Field;
use crate::config::keys::*;
use crate::config::parameter_object::entries;
use crate::config::rope_types::{self, is_parameter};
use crate::config::section::Section;
use crate::config::stated::{Candidate, Rank};
use crate::config::value::number;
use crate::convention::{Axes, Rules};
use crate::error::{Result, bail};
use crate::models::{Family, Flat, LayerType};
use crate::setting::Origin;
use crate::{MropeLayout, Pairing};

pub struct Candidates<'a, 'c> {
    pub config: &'c TowerConfig<'a>,
    pub family: Family,
    pub layer_type: Option<&'static LayerType>,
    pub list: Vec<Candidate<'a>>,
}

impl<'a, 'c> Candidates<'a, 'c> {
    /// Everything but the size of a head and of its rotated part.
    pub fn new(config: &'c TowerConfig<'a>, all: &Classes<'a>, class: &Class) -> Result<Self> {
        let name = class.layer_type.as_deref();
        let mut candidates = Self {
            config,
            family: config.family.for_layer_type(name),
            layer_type: name.and_then(|name| config.family.layer_type(name)),
            list: Vec::new(),
        };
        if config.overrides.has_flat_parameters() {
            candidates.allow_flat("overrides")?;
        }
        let own = |(key, field): &(Key, Field<'a>)| Candidate::new(key, field.clone(), Rank::Layer);
        candidates.list.extend(class.own_values.iter().map(own));
        candidates.add_lengths(all.nested.is_empty() && candidates.layer_type.is_none())?;
        let mut has_entry = false;
        for (index, parameters) in config.parameters.iter().enumerate() {
            // transformers replaces rope_parameters with rope_scaling, unless it merges them.
            let is_replaced = index > 0 && !candidates.family.fills_entries;
            has_entry |= match all
                .nested
                .iter()
                .any(|nested| nested.path == parameters.path)
            {
                true => candidates.add_nested(parameters, name, is_replaced)?,
                false => candidates.add_flat(parameters, is_replaced)?,
            };
        }
        match candidates.layer_type {
            Some(layer_type) => candidates.add_rest_of_layer_type(layer_type, has_entry)?,
            None => candidates.add_rest(has_entry)?,
        }
        candidates.add_own_parameters()?;
        candidates.add_conventions()?;
        Ok(candidates)
    }

    pub fn rules(&self) -> Rules {
        Rules {
            takes_flat_overrides: self.takes_flat(),
            ..self.family.rules
        }
    }

    fn add_lengths(&mut self, is_flat: bool) -> Result<()> {
        let family = self.family;
        if let Some((key, length)) = family.long_context
            && self.config.overrides.max_len.is_none()
            && let Some(switch) = self.config.read(key)
            && switch.boolean()?
        {
            let field = Field::new(Origin::Derived, switch.path, length);
            self.list.push(Candidate::new(MAX_LEN, field, Rank::Layer));
        }
        self.add_top_level(MAX_LEN, MAX_LEN, Rank::Length);
        if is_flat {
            // Phi-3 keeps the trained length at the top level.
            self.add_top_level(TRAINED_LEN, TRAINED_LEN, Rank::Length);
        } else if let Some(field) = self.config.section.get(TRAINED_LEN) {
            let candidate = Candidate::new(TRAINED_LEN, field, Rank::Default);
            self.list.push(candidate.ignored_upstream_if(true));
        }
        self.add_default(MAX_LEN, family.max_len);
        self.add_default(TRAINED_LEN, family.trained_len);
        Ok(())
    }

    /// Adds parameters that name no layer type, and says whether they are all that this class has.
    fn add_flat(&mut self, flat: &Section<'a>, is_replaced: bool) -> Result<bool> {
        if !flat.object.is_empty() {
            self.allow_flat(&flat.path)?;
        }
        if flat.object.is_empty() || !self.takes_flat() {
            return Ok(self.layer_type.is_none());
        }
        let (family, is_scaling) = (self.family, flat.path.ends_with("rope_scaling"));
        let takes = self.layer_type.map(|known| known.flat);
        let is_ignored = |name: &str| match (name, takes) {
            _ if family.has_own_code => false,
            // transformers looks for `truncate` beside the entries of the layer types.
            ("truncate", Some(_)) | (PARTIAL, Some(Flat::KeepsTheta(_))) => true,
            _ if family.fills_entries => !is_scaling || name == "type",
            _ => is_replaced || (is_scaling && family.overlooks("rope_scaling")),
        };
        self.add_parameters(flat, is_ignored);
        let Some(Flat::KeepsTheta(preset)) = takes else {
            return Ok(true);
        };
        self.add_preset(preset, Rank::FixedPreset)?;
        let theta = flat.path_of(THETA);
        let is_unset = |candidate: &Candidate| {
            candidate.rank == Rank::FixedPreset && flat.is_null(candidate.key)
        };
        self.list
            .retain(|candidate| candidate.field.path != theta && !is_unset(candidate));
        Ok(false)
    }

    /// Adds this layer type's entry, and says whether there is one.
    fn add_nested(
        &mut self,
        nested: &Section<'a>,
        layer_type: Option<&str>,
        is_replaced: bool,
    ) -> Result<bool> {
        let family = self.family;
        let is_unread = match family.fills_entries {
            true => nested.path.ends_with("rope_scaling"),
            false => is_replaced || !family.has_entries_upstream(),
        };
        let mut has_entry = false;
        for spelling in layer_type
            .into_iter()
            .flat_map(|name| family.spellings_of(name))
        {
            if let Some(entry) = nested.section(spelling)? {
                let is_unread = is_unread || Some(spelling) != layer_type;
                self.add_parameters(&entry, |name| is_unread || name == "truncate");
                has_entry = true;
            }
        }
        for (_, stray) in nested.fields().filter(|(key, _)| is_parameter(key)) {
            let reason = "it is beside the entries of the layer types, not inside one";
            self.config.usage.pass_over(&stray, reason);
        }
        Ok(has_entry)
    }

    /// Fails for a model in which parameters that name no layer type reach no layer.
    fn allow_flat(&self, what: &str) -> Result<()> {
        let types = self.family.layer_types;
        if !types.is_empty() && types.iter().all(|known| known.flat == Flat::Ignores) {
            let names: Vec<_> = types.iter().map(|known| known.name).collect();
            let names = names.join(", ");
            bail!(
                "{what} must be keyed by layer type ({names}) for this model, got flat parameters"
            )
        }
        Ok(())
    }

    fn takes_flat(&self) -> bool {
        self.layer_type
            .is_none_or(|known| known.flat != Flat::Ignores)
    }

    fn add_rest(&mut self, has_entry: bool) -> Result<()> {
        let family = self.family;
        let preset = if has_entry { "{}" } else { family.preset };
        let fixed = literal(preset)?;
        for key in [THETA, PARTIAL] {
            let candidates = self.top_level(key, key, Rank::TopLevel).into_iter();
            let mark =
                |candidate: Candidate<'a>| candidate.ignored_upstream_if(fixed.contains_key(key));
            self.list.extend(candidates.map(mark));
        }
        self.add_preset(preset, Rank::Preset)?;
        self.add_default(THETA, family.theta.map(number));
        Ok(())
    }

    fn add_rest_of_layer_type(&mut self, layer_type: &LayerType, has_entry: bool) -> Result<()> {
        let family = self.family;
        // Most models fill the gaps of an entry from `rope_theta`, whatever the type's own key.
        let is_filled_plainly = has_entry && !family.fills_entries && !family.has_own_code;
        let own_key = layer_type
            .theta_key
            .filter(|key| !(is_filled_plainly && *key == THETA));
        if let Some(name) = own_key {
            let is_ignored = layer_type.is_theta_overlooked
                || is_filled_plainly
                || (has_entry && family.entries_stand_alone);
            let candidates = self.top_level(THETA, name, Rank::TopLevel).into_iter();
            let is_ignored = is_ignored && !family.has_own_code;
            self.list
                .extend(candidates.map(|candidate| candidate.ignored_upstream_if(is_ignored)));
        }
        if is_filled_plainly {
            self.add_top_level(THETA, THETA, Rank::TopLevel);
        }
        if layer_type.takes_partial {
            self.add_top_level(PARTIAL, PARTIAL, Rank::TopLevel);
        }
        if !has_entry {
            // A type with a key of its own builds its preset from the top level.
            let rank = match layer_type.theta_key {
                Some(_) => Rank::Preset,
                None => Rank::FixedPreset,
            };
            self.add_preset(layer_type.preset, rank)?;
        }
        self.add_default(THETA, self.family.theta.and(Some(number(layer_type.theta))));
        self.add_default(PARTIAL, layer_type.partial.map(number));
        Ok(())
    }

    /// Adds the parameters that the family keeps under names of its own, or switches on with a key.
    fn add_own_parameters(&mut self) -> Result<()> {
        let is_top_level = |key: &Key| matches!(*key, THETA | PARTIAL | MAX_LEN | TRAINED_LEN);
        for key in rope_types::parameters().filter(|key| !is_top_level(key)) {
            for field in self.config.own_values(key) {
                self.add_parameter(Candidate::new(key, field, Rank::TopLevel));
            }
        }
        let Some((switch, parameters)) = &self.config.own_scaling else {
            return Ok(());
        };
        let name = literal(parameters)?.remove(ROPE_TYPE).unwrap_or_default();
        if self
            .best(ROPE_TYPE)
            .is_none_or(|stated| stated.holds(&name))
        {
            self.add_preset(parameters, Rank::Preset)?;
        }
        if switch.origin == Origin::File {
            let field = Field::new(Origin::File, &switch.path, name);
            let candidate = Candidate::new(ROPE_TYPE, field, Rank::TopLevel);
            self.list
                .push(candidate.ignored_upstream_if(!self.family.has_own_code));
        }
        Ok(())
    }

    /// What a file rarely or never says.
    fn add_conventions(&mut self) -> Result<()> {
        const SWITCH: Key = "rope_interleave";
        let family = self.family;
        let mut pairing = Candidate::default(PAIRING, json!(family.pairing));
        if family.reads_rope_interleave {
            self.add_top_level(SWITCH, SWITCH, Rank::TopLevel);
            if !self.best_or(SWITCH, true).boolean()? {
                pairing.field = Field::new(Origin::Derived, SWITCH, json!(Pairing::HalfSplit));
            }
            let stated = self.config.section.entry(SWITCH);
            if let Some(null) = stated.filter(|field| field.value.is_null()) {
                self.config.usage.depart_from_null(&null);
            }
            pairing = pairing.based_on(&[SWITCH]);
        }
        self.list.push(pairing);
        if let Some(switch) = self.config.section.get(family.interleaved_if)
            && switch.boolean()?
        {
            let field = Field::new(Origin::File, switch.path, json!(Pairing::Interleaved));
            let candidate = Candidate::new(PAIRING, field, Rank::TopLevel);
            self.list
                .push(candidate.ignored_upstream_if(!family.is_generic));
        }
        self.add_stated_pairings()?;
        self.add_default(DIRECTION, Some(json!(family.direction)));
        self.add_default(ROTARY_SLICE, Some(json!(family.slice)));
        // In transformers, a null takes the place of the default and leaves the whole head.
        let is_unset = self.config.section.is_null(PARTIAL)
            && !(family.has_own_code || family.overlooks(PARTIAL) || self.layer_type.is_some());
        self.add_default(PARTIAL, family.partial.filter(|_| !is_unset).map(number));
        if matches!(family.rules.axes, Axes::Mrope(layout) if layout != MropeLayout::Alternating) {
            self.add_default("mrope_section", Some(family.mrope_section));
        }
        Ok(())
    }

    /// The keys by which vLLM, SGLang and mistral.rs record that they hold weights in another order.
    fn add_stated_pairings(&mut self) -> Result<()> {
        let config = self.config;
        let mut stated = Vec::new();
        for key in ["is_neox_style", "rope_is_neox_style"] {
            // True is what they do anyway in the models for which they read it.
            if let Some(switch) = config.section.get(key)
                && !switch.boolean()?
            {
                stated.push((switch, Pairing::Interleaved));
            }
        }
        let mut places = [&config.section].into_iter().chain(&config.around);
        if let Some(layout) = places.find_map(|place| place.get("_mistralrs_qk_rope_layout")) {
            let pairing = match layout.text()? {
                "adjacent" => Pairing::Interleaved,
                "half_split" => Pairing::HalfSplit,
                _ => return Err(layout.must_be("adjacent or half_split")),
            };
            stated.push((layout, pairing));
        }
        for (field, pairing) in stated {
            let field = Field::new(Origin::File, field.path, json!(pairing));
            let candidate = Candidate::new(PAIRING, field, Rank::TopLevel);
            self.list
                .push(candidate.ignored_upstream_if(!self.family.is_generic));
        }
        Ok(())
    }

    fn add_parameters(&mut self, parameters: &Section<'a>, is_ignored: impl Fn(&str) -> bool) {
        for (key, field) in entries(parameters) {
            let name = field.path.rsplit('.').next().unwrap_or(key);
            let is_ignored = is_ignored(name)
                || self.family.overlooks_parameter(key)
                || (key == "attn_factor" && !field.holds(&json!(1)))
                || (key == "apply_yarn_scaling" && *field.value == false)
                || (key == PARTIAL && self.family.reads_alpha && parameters.has("alpha"));
            let candidate = Candidate::new(key, field, Rank::Parameters);
            self.add_parameter(candidate.ignored_upstream_if(is_ignored));
        }
    }

    fn add_parameter(&mut self, mut candidate: Candidate<'a>) {
        let mut names = self.family.type_names.iter();
        if candidate.key == ROPE_TYPE
            && let Some((_, meant)) = names.find(|(stated, _)| *candidate.field.value == *stated)
        {
            *candidate.field.value.to_mut() = (*meant).into();
        }
        self.list.push(candidate);
    }

    /// The values of the top-level key `name`, as candidates for `key`.
    fn top_level(&self, key: Key, name: &str, rank: Rank) -> Vec<Candidate<'a>> {
        let is_list =
            |field: &Field| field.value.is_array() && self.family.lists.contains(&(key, name));
        let candidate = |field: Field<'a>| {
            let tower = &self.config.section.path;
            let name = field.path.strip_prefix(tower);
            let is_ignored =
                name.is_none_or(|name| self.family.overlooks(name.trim_start_matches('.')));
            Candidate::new(key, field, rank).ignored_upstream_if(is_ignored)
        };
        let fields = self.config.values(name).into_iter();
        fields
            .filter(|field| !is_list(field))
            .map(candidate)
            .collect()
    }

    pub fn add_top_level(&mut self, key: Key, name: &str, rank: Rank) {
        self.list.extend(self.top_level(key, name, rank));
    }

    fn add_preset(&mut self, preset: &str, rank: Rank) -> Result<()> {
        let mut preset = literal(preset)?;
        for key in rope_types::parameters() {
            let field = preset.remove(key);
            let field = field.map(|value| Field::new(Origin::Default, key, value));
            self.list
                .extend(field.map(|field| Candidate::new(key, field, rank)));
        }
        Ok(())
    }

    pub fn add_default(&mut self, key: Key, value: Option<impl Into<Value>>) {
        self.list
            .extend(value.map(|value| Candidate::default(key, value)));
    }

    /// The best value so far of a key that no override reaches.
    pub fn best(&self, key: Key) -> Option<Field<'a>> {
        let candidates = self.list.iter().filter(|candidate| candidate.key == key);
        let best = candidates.min_by_key(|candidate| candidate.rank)?;
        Some(best.field.clone())
    }

    /// The same, after adding a default.
    pub fn best_or(&mut self, key: Key, default: impl Into<Value>) -> Field<'a> {
        let default = Candidate::default(key, default);
        let best = self.best(key).unwrap_or_else(|| default.field.clone());
        self.list.push(default);
        best
    }
}
