//! The interface between the front ends and `resolve`: all that a file says about its rotation, in a form that names no format and no model.
//!
//! A front end gathers this, and is then done. Each class needs candidates for `rope_theta` and
//! `head_dim`. Without others it is Llama's: unscaled, half-split and on the whole head.

use serde_json::Value;

use super::field::Field;
use super::keys::Key;
use super::usage::Usage;
use crate::convention::{RotarySlice, Rules};
use crate::error::ErrorKind;
use crate::query_scale::Growth;
use crate::setting::Origin;

pub struct Stated<'a> {
    /// The model whose conventions are followed.
    pub model_type: Option<&'static str>,
    pub layers: Layers,
    pub classes: Vec<LayerClass<'a>>,
    pub growing_scale: Option<GrowingScale>,
    pub indexer: Option<StatedIndexer<'a>>,
    /// Values that look as if they bear on the rotation. Each is an error or gets a note, unless it
    /// is chosen.
    pub unread: Vec<Unread<'a>>,
    /// What the front end has used and noted.
    pub usage: Usage,
}

/// What is known of the stack of layers, besides the classes that are rotated.
#[derive(Debug, Default)]
pub struct Layers {
    /// `None` if the file does not say which layer is in which class.
    pub count: Option<usize>,
    pub unrotated_types: Vec<String>,
    /// The unrotated layers that have softmax self-attention, where a port would rotate by mistake.
    pub unrotated_attention: Vec<UnrotatedLayer>,
    /// The layers for multi-token prediction, which follow those that `count` counts.
    pub draft_count: usize,
    /// The number of heads of q, if the file states it.
    pub head_count: Option<usize>,
    /// Pairs of another name for a layer type, and the name that its classes have.
    pub synonyms: Vec<(&'static str, &'static str)>,
}

#[derive(Debug)]
pub struct UnrotatedLayer {
    /// `None` for a type whose layers the file does not list.
    pub index: Option<usize>,
    pub layer_type: Option<String>,
}

/// A scale on q that grows with the position.
#[derive(Clone, Debug)]
pub struct GrowingScale {
    pub growth: Growth,
    /// Whether the rotated layers are exempt, as in Llama 4.
    pub is_for_unrotated_only: bool,
    /// The key that asks for it.
    pub path: String,
}

/// Layers of one type that rotate alike.
pub struct LayerClass<'a> {
    pub layer_type: Option<String>,
    pub layers: Vec<usize>,
    /// Whether only the model's defaults name this class, which then need not fit its sizes.
    pub is_spare: bool,
    pub candidates: Vec<Candidate<'a>>,
    pub rules: Rules,
}

/// One value that a key could take.
#[derive(Clone)]
pub struct Candidate<'a> {
    pub key: Key,
    pub field: Field<'a>,
    pub rank: Rank,
    /// Whether the reference implementation drops this value, which makes using it a departure.
    pub ignored_upstream: bool,
    /// The keys that the value was worked out from. They go on record with it.
    pub basis: &'static [Key],
}

/// Precedence, the winner first. Of two candidates of one rank, the earlier wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Override,
    /// A value for single layers.
    Layer,
    /// A length at the top level, which outranks its twin among the parameters.
    Length,
    /// A key of `rope_scaling` or `rope_parameters`.
    Parameters,
    /// A default that the model has in place of parameters, and that no top-level key reaches.
    FixedPreset,
    TopLevel,
    /// A default that the model has in place of parameters.
    Preset,
    Default,
}

pub struct Unread<'a> {
    pub field: Field<'a>,
    /// Why it has no effect.
    pub reason: &'static str,
    /// What it says of the rotation. If that is so anyway, it gets no note.
    pub claim: Option<(Key, Value)>,
    /// Why it is an error instead.
    pub refusal: Option<Refusal>,
}

/// Why a value may not be left unread.
pub struct Refusal {
    pub kind: ErrorKind,
    /// The words that follow its path and value.
    pub message: String,
    /// If the rotation has a stated value for one of these keys, the unread one merely loses to it.
    pub unless_stated: &'static [Key],
}

impl Refusal {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            unless_stated: &[],
        }
    }

    pub fn unless_stated(self, unless_stated: &'static [Key]) -> Self {
        Self {
            unless_stated,
            ..self
        }
    }
}

/// The rotation of a sparse attention's indexer, which has the angles of the attention itself.
pub struct StatedIndexer<'a> {
    pub head_dim: Field<'a>,
    pub pairing: Field<'a>,
    pub slice: RotarySlice,
}

/// The end of each error about a model that is not known. A wrong rotation is silent, so it names
/// no model to try.
pub const WHAT_TO_FIND_OUT: &str = "If it rotates q and k, find out from its code which channels \
    it pairs, its base, and how many channels of a head it rotates. State the first with \
    ConfigReader::pairing, and give the others to ConfigReader::parameters, with \
    RopeParameters::with_theta and RopeParameters::with_partial_rotary_factor; or give \
    ConfigReader::convention a model that is the same in all three";

impl<'a> Unread<'a> {
    pub fn new(field: Field<'a>, reason: &'static str) -> Self {
        Self {
            field,
            reason,
            claim: None,
            refusal: None,
        }
    }
}

impl Layers {
    /// The name that the classes of a layer type have.
    pub fn usual_name<'n>(&self, name: &'n str) -> &'n str {
        let synonym = self.synonyms.iter().find(|(other, _)| *other == name);
        synonym.map_or(name, |(_, usual)| usual)
    }

    /// A layer type's usual name, and the others that mean the same.
    pub fn spellings_of<'n>(&'n self, name: &'n str) -> impl Iterator<Item = &'n str> {
        let synonyms = self.synonyms.iter().filter(move |pair| pair.1 == name);
        std::iter::once(name).chain(synonyms.map(|pair| pair.0))
    }
}

impl<'a> Candidate<'a> {
    pub fn new(key: Key, field: Field<'a>, rank: Rank) -> Self {
        Self {
            key,
            field,
            rank,
            ignored_upstream: false,
            basis: &[],
        }
    }

    /// What the model has for a key that nothing states.
    pub fn default(key: Key, value: impl Into<Value>) -> Self {
        Self::new(key, Field::new(Origin::Default, key, value), Rank::Default)
    }

    /// Only a value from the file can be ignored upstream.
    pub fn ignored_upstream_if(mut self, is_ignored: bool) -> Self {
        self.ignored_upstream |= is_ignored && self.field.origin == Origin::File;
        self
    }

    pub fn based_on(mut self, basis: &'static [Key]) -> Self {
        self.basis = basis;
        self
    }
}
