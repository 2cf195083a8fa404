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
    /// Pairs adjacent channels.
    pub const fn interleaved(self) -> Self { Self { pairing: Pairing::Interleaved, ..self } }
    /// Pairs the two halves, whatever `rope_interleave` says.
    pub const fn half_split(self) -> Self { Self { pairing: Pairing::HalfSplit, reads_rope_interleave: false, ..self } }
    /// Names the flag that makes the pairs interleaved.
    pub const fn interleaved_if(self, key: &'static str) -> Self { Self { interleaved_if: key, ..self } }
    /// Has this pairing.
    pub const fn pairing(self, pairing: Pairing) -> Self { Self { pairing, ..self } }
    /// Rotates by the negative angle.
    pub const fn clockwise(self) -> Self { Self { direction: Direction::Clockwise, ..self } }
    /// Rotates the last channels of a head.
    pub const fn trailing(self) -> Self { Self { slice: RotarySlice::Trailing, ..self } }
    /// Shares its pairs among position axes, with these default sections.
    pub const fn mrope(mut self, layout: MropeLayout, section: [usize; 3]) -> Self {
        self.rules.axes = Axes::Mrope(layout);
        self.mrope_section = section;
        self
    }
    /// Has axial RoPE, and so is a vision tower with no length.
    pub const fn axial(mut self, layout: AxialLayout) -> Self {
        self.rules.axes = Axes::Axial(layout);
        self.max_len = None;
        self
    }
    /// Says how the size of a head follows from the file.
    pub const fn head(self, head: Head) -> Self { Self { head, ..self } }
    /// Has DeepSeek's latent attention, with this default `qk_rope_head_dim`.
    pub const fn latent(mut self, rope_dim: usize) -> Self {
        self.head = Head::Latent(rope_dim);
        self.rules.width = Width::Whole;
        self.rules.scales_softmax = true;
        self.rules.unscaled_is_whole_upstream = false;
        self
    }
    /// Undoes `latent`.
    pub const fn plain_head(mut self) -> Self {
        self.head = Head::Split;
        self.rules.width = Width::Fraction;
        self.rules.scales_softmax = false;
        self
    }
    /// Has latent attention without its factor on the softmax scale.
    pub const fn plain_softmax(mut self) -> Self { self.rules.scales_softmax = false; self }
    /// Reads `rotary_dim`, with this default.
    pub const fn channels(self, default: Option<usize>) -> Self {
        Self { channels: Channels::Counted(default), ..self }
    }
    /// Takes the rotated width from `projection_dim`, as CLVP does.
    pub const fn channels_from_projection(self) -> Self { Self { channels: Channels::FromProjection, ..self } }
    /// Lets `rotary_dim` win over `partial_rotary_factor`.
    pub const fn channels_first(mut self) -> Self { self.rules.width = Width::Channels; self }
    /// Gives the default channels of each position axis.
    pub const fn blocks(self, blocks: Blocks) -> Self { Self { blocks: Some(blocks), ..self } }
    /// Tells apart the models that share the row.
    pub const fn cases(self, cases: &'static [(When, Then)]) -> Self { Self { cases, ..self } }
    /// Changes the row for the layers of one type.
    pub const fn except(self, layer_type: &'static str, change: Change) -> Self {
        Self { except: Some((layer_type, change)), ..self }
    }
    /// Names the key that decides whether it uses RoPE at all.
    pub const fn switch(self, switch: Switch) -> Self { Self { switch, ..self } }
    /// Needs its pairing stated. The text says which checkpoint has which.
    pub const fn open_pairing(self, both: &'static str) -> Self { Self { open_pairing: Some(both), ..self } }
    /// Has a scale on q that grows with the position.
    pub const fn scale(self, scale: ScaleRule) -> Self { Self { scale, ..self } }
    /// Needs its factor on the softmax scale stated.
    pub const fn disputed_softmax(mut self) -> Self { self.rules.softmax_is_disputed = true; self }
    /// Needs the weights that multiply its frequencies.
    pub const fn learned_alpha(mut self) -> Self { self.rules.has_learned_alpha = true; self }
    /// Has an indexer with this pairing, which rotates this end of its head.
    pub const fn indexer(self, pairing: Pairing, slice: RotarySlice) -> Self { Self { indexer: Some((pairing, slice)), ..self } }
    /// Names the row of the `vision_config` beside its own keys.
    pub const fn vision(self, row: &'static str) -> Self { Self { vision: Some(row), ..self } }

    /// Sets the default `hidden_size` and `num_attention_heads`.
    pub const fn sizes(self, hidden_size: usize, heads: usize) -> Self {
        Self { sizes: Some((hidden_size, heads)), ..self }
    }
    /// Sets the default number of layers, or 0 for none.
    pub const fn layers(self, count: usize) -> Self { Self { layer_count: count, ..self } }
    /// Sets the default `max_position_embeddings`.
    pub const fn length(self, max_len: usize) -> Self { Self { max_len: Some(max_len), ..self } }
    /// Has no default length.
    pub const fn no_length(self) -> Self { Self { max_len: None, ..self } }
    /// Names a flag that replaces the length with this one.
    pub const fn long_context(self, key: &'static str, max_len: usize) -> Self {
        Self { long_context: Some((key, max_len)), ..self }
    }
    /// Sets the default `original_max_position_embeddings`.
    pub const fn trained_length(self, length: usize) -> Self { Self { trained_len: Some(length), ..self } }
    /// Sets the default base.
    pub const fn theta(self, theta: f64) -> Self { Self { theta: Some(theta), ..self } }
    /// Has no default base, so the file has to state one.
    pub const fn no_theta(self) -> Self { Self { theta: None, ..self } }
    /// Sets the default `partial_rotary_factor`.
    pub const fn partial(mut self, fraction: f64) -> Self {
        self.partial = Some(fraction);
        self.rules.unscaled_is_whole_upstream = false;
        self
    }
    /// Gives the `rope_parameters` of a file that has none.
    pub const fn preset(self, json: &'static str) -> Self { Self { preset: json, ..self } }

    /// Gives the layer types of a file without `layer_types`.
    pub const fn pattern(self, pattern: Pattern) -> Self { Self { pattern, ..self } }
    /// Says which layers are rotated.
    pub const fn rotated(self, rule: Rotated) -> Self { Self { rotated: rule, ..self } }
    /// Gives each layer type defaults of its own.
    pub const fn layer_types(self, types: &'static [LayerType]) -> Self { Self { layer_types: types, ..self } }
    /// Fills in missing and null entries of layer types, and merges in `rope_scaling`.
    pub const fn fills_entries(self) -> Self { Self { fills_entries: true, ..self } }
    /// Leaves the gaps of a layer type's entry to the defaults, in transformers.
    pub const fn entries_stand_alone(self) -> Self { Self { entries_stand_alone: true, ..self } }
    /// Has an entry for each layer type in transformers, though none has defaults.
    pub const fn reads_entries(self) -> Self { Self { reads_entries: true, ..self } }
    /// Names the lists that give a key for each layer.
    pub const fn lists(self, lists: Aliases) -> Self { Self { lists, ..self } }
    /// Scales only the layers in `rope_scaling_layers`.
    pub const fn scales_listed_layers(self) -> Self { Self { scales_listed_layers: true, ..self } }

    /// Gives its own names for the usual keys.
    pub const fn keys(self, keys: Aliases) -> Self { Self { keys, ..self } }
    /// Lists the other keys of a file format, so that a file with any further key is refused.
    pub const fn other_keys(self, other_keys: &'static str) -> Self { Self { other_keys, ..self } }
    /// Lists the keys that transformers ignores, whose use is a departure.
    pub const fn overlooked(self, keys: &'static [&'static str]) -> Self { Self { overlooked: keys, ..self } }
    /// Limits the rope types that its file may name.
    pub const fn only_types(mut self, types: &'static [&'static str]) -> Self {
        self.rules.only_types = Some(types);
        self
    }
    /// Computes a usual key from one of its own.
    pub const fn computed(self, key: &'static str, from: &'static str, formula: fn(f64) -> f64) -> Self {
        Self { computed: Some(Computed { key, from, formula }), ..self }
    }
    /// Gives its own names for rope types.
    pub const fn type_names(self, names: Aliases) -> Self { Self { type_names: names, ..self } }
    /// Starts `dynamic` at the trained length, and not at the advertised one.
    pub const fn dynamic_starts_at_trained_len(mut self) -> Self {
        self.rules.dynamic_starts_at_trained_len = true;
        self
    }
    /// Has one rotation, whichever tower is asked for.
    pub const fn only_tower(self) -> Self { Self { is_only_tower: true, ..self } }
    /// Has half-split pairs if `rope_interleave` is false.
    pub const fn reads_rope_interleave(self) -> Self { Self { reads_rope_interleave: true, ..self } }
    /// Reads `dynamic`'s `alpha` in transformers too.
    pub const fn reads_alpha(self) -> Self { Self { reads_alpha: true, ..self } }
    /// Needs `short_mscale` and `long_mscale` with any scaling.
    pub const fn reads_mscales(mut self) -> Self { self.rules.needs_mscales = true; self }
    /// Needs even cyclic sections to add up to its pairs.
    pub const fn sections_must_add_up(mut self) -> Self { self.rules.sections_must_add_up = true; self }
    /// Stands for no model in particular, and so reads every parameter.
    pub const fn generic(mut self) -> Self {
        self.is_generic = true;
        self.rules.may_be_axial = true;
        self.rules.scales_softmax = true;
        self.rules.unscaled_is_whole_upstream = false;
        self
    }
    /// Numbers its tokens by this rule.
    pub const fn ids(self, rule: &'static Rule) -> Self { Self { ids: Some(Ids::Rule(rule)), ..self } }
    /// Has no rule for ids, for this reason.
    pub const fn no_ids(self, reason: &'static str) -> Self { Self { ids: Some(Ids::Refused(reason)), ..self } }
    /// Says in a note what else it rotates, besides q and k.
    pub const fn reminder(self, text: &'static str) -> Self { Self { reminder: Some(text), ..self } }
}
