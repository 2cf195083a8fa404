//! A method for each way in which a family can differ from Llama, so that a row reads as one line.

use super::layers::{LayerType, Pattern, Rotated};
use super::numbering::{Ids, Rule};
use super::row::{
    Aliases, Blocks, Change, Channels, Computed, Family, Head, ScaleRule, Switch, Then,
};
use super::when::When;
use crate::convention::{Axes, Direction, RotarySlice, Width};
use crate::{AxialLayout, MropeLayout, Pairing};

#[rustfmt::skip]
impl Family {
    pub const fn interleaved(self) -> Self { Self { pairing: Pairing::Interleaved, ..self } }
    pub const fn half_split(self) -> Self { Self { pairing: Pairing::HalfSplit, reads_rope_interleave: false, ..self } }
    pub const fn interleaved_if(self, key: &'static str) -> Self { Self { interleaved_if: key, ..self } }
    pub const fn pairing(self, pairing: Pairing) -> Self { Self { pairing, ..self } }
    pub const fn clockwise(self) -> Self { Self { direction: Direction::Clockwise, ..self } }
    pub const fn trailing(self) -> Self { Self { slice: RotarySlice::Trailing, ..self } }
    pub const fn mrope(mut self, layout: MropeLayout, section: [usize; 3]) -> Self {
        self.rules.axes = Axes::Mrope(layout);
        self.mrope_section = section;
        self
    }
    pub const fn axial(mut self, layout: AxialLayout) -> Self {
        self.rules.axes = Axes::Axial(layout);
        self.max_len = None;
        self
    }
    pub const fn head(self, head: Head) -> Self { Self { head, ..self } }
    pub const fn latent(mut self, rope_dim: usize) -> Self {
        self.head = Head::Latent(rope_dim);
        self.rules.width = Width::Whole;
        self.rules.scales_softmax = true;
        self.rules.unscaled_is_whole_upstream = false;
        self
    }
    pub const fn plain_head(mut self) -> Self {
        self.head = Head::Split;
        self.rules.width = Width::Fraction;
        self.rules.scales_softmax = false;
        self
    }
    pub const fn plain_softmax(mut self) -> Self { self.rules.scales_softmax = false; self }
    pub const fn channels(self, default: Option<usize>) -> Self {
        Self { channels: Channels::Counted(default), ..self }
    }
    pub const fn channels_from_projection(self) -> Self { Self { channels: Channels::FromProjection, ..self } }
    pub const fn channels_first(mut self) -> Self { self.rules.width = Width::Channels; self }
    pub const fn blocks(self, blocks: Blocks) -> Self { Self { blocks: Some(blocks), ..self } }
    pub const fn cases(self, cases: &'static [(When, Then)]) -> Self { Self { cases, ..self } }
    pub const fn except(self, layer_type: &'static str, change: Change) -> Self {
        Self { except: Some((layer_type, change)), ..self }
    }
    pub const fn switch(self, switch: Switch) -> Self { Self { switch, ..self } }
    pub const fn open_pairing(self, both: &'static str) -> Self { Self { open_pairing: Some(both), ..self } }
    pub const fn scale(self, scale: ScaleRule) -> Self { Self { scale, ..self } }
    pub const fn disputed_softmax(mut self) -> Self { self.rules.softmax_is_disputed = true; self }
    pub const fn learned_alpha(mut self) -> Self { self.rules.has_learned_alpha = true; self }
    pub const fn indexer(self, pairing: Pairing, slice: RotarySlice) -> Self { Self { indexer: Some((pairing, slice)), ..self } }
    pub const fn vision(self, row: &'static str) -> Self { Self { vision: Some(row), ..self } }

    pub const fn sizes(self, hidden_size: usize, heads: usize) -> Self {
        Self { sizes: Some((hidden_size, heads)), ..self }
    }
    pub const fn layers(self, count: usize) -> Self { Self { layer_count: count, ..self } }
    pub const fn length(self, max_len: usize) -> Self { Self { max_len: Some(max_len), ..self } }
    pub const fn no_length(self) -> Self { Self { max_len: None, ..self } }
    pub const fn long_context(self, key: &'static str, max_len: usize) -> Self {
        Self { long_context: Some((key, max_len)), ..self }
    }
    pub const fn trained_length(self, length: usize) -> Self { Self { trained_len: Some(length), ..self } }
    pub const fn theta(self, theta: f64) -> Self { Self { theta: Some(theta), ..self } }
    pub const fn no_theta(self) -> Self { Self { theta: None, ..self } }
    pub const fn partial(mut self, fraction: f64) -> Self {
        self.partial = Some(fraction);
        self.rules.unscaled_is_whole_upstream = false;
        self
    }
    pub const fn preset(self, json: &'static str) -> Self { Self { preset: json, ..self } }

    pub const fn pattern(self, pattern: Pattern) -> Self { Self { pattern, ..self } }
    pub const fn rotated(self, rule: Rotated) -> Self { Self { rotated: rule, ..self } }
    pub const fn layer_types(self, types: &'static [LayerType]) -> Self { Self { layer_types: types, ..self } }
    pub const fn fills_entries(self) -> Self { Self { fills_entries: true, ..self } }
    pub const fn entries_stand_alone(self) -> Self { Self { entries_stand_alone: true, ..self } }
    pub const fn reads_entries(self) -> Self { Self { reads_entries: true, ..self } }
    pub const fn lists(self, lists: Aliases) -> Self { Self { lists, ..self } }
    pub const fn scales_listed_layers(self) -> Self { Self { scales_listed_layers: true, ..self } }

    pub const fn keys(self, keys: Aliases) -> Self { Self { keys, ..self } }
    pub const fn other_keys(self, other_keys: &'static str) -> Self { Self { other_keys, ..self } }
    pub const fn overlooked(self, keys: &'static [&'static str]) -> Self { Self { overlooked: keys, ..self } }
    pub const fn only_types(mut self, types: &'static [&'static str]) -> Self {
        self.rules.only_types = Some(types);
        self
    }
    pub const fn computed(self, key: &'static str, from: &'static str, formula: fn(f64) -> f64) -> Self {
        Self { computed: Some(Computed { key, from, formula }), ..self }
    }
    pub const fn type_names(self, names: Aliases) -> Self { Self { type_names: names, ..self } }
    pub const fn dynamic_starts_at_trained_len(mut self) -> Self {
        self.rules.dynamic_starts_at_trained_len = true;
        self
    }
    pub const fn only_tower(self) -> Self { Self { is_only_tower: true, ..self } }
    pub const fn reads_rope_interleave(self) -> Self { Self { reads_rope_interleave: true, ..self } }
    pub const fn reads_alpha(self) -> Self { Self { reads_alpha: true, ..self } }
    pub const fn reads_mscales(mut self) -> Self { self.rules.needs_mscales = true; self }
    pub const fn sections_must_add_up(mut self) -> Self { self.rules.sections_must_add_up = true; self }
    pub const fn generic(mut self) -> Self {
        self.is_generic = true;
        self.rules.may_be_axial = true;
        self.rules.scales_softmax = true;
        self.rules.unscaled_is_whole_upstream = false;
        self
    }
    pub const fn ids(self, rule: &'static Rule) -> Self { Self { ids: Some(Ids::Rule(rule)), ..self } }
    pub const fn no_ids(self, reason: &'static str) -> Self { Self { ids: Some(Ids::Refused(reason)), ..self } }
    pub const fn reminder(self, text: &'static str) -> Self { Self { reminder: Some(text), ..self } }
}
