//! The columns of the table of families.

use super::layers::{LayerType, Pattern, Rotated};
use super::numbering::Ids;
use super::when::When;
use crate::Pairing;
use crate::convention::{Axes, Direction, RotarySlice, Rules, Tower};
use crate::query_scale::Growth;

/// Pairs of a usual name and a model's own name for the same thing.
pub type Aliases = &'static [(&'static str, &'static str)];

/// How the size of a head follows from the config.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Head {
    /// `head_dim`, else `hidden_size / num_attention_heads`.
    Split,
    /// `hidden_size / num_attention_heads`, whatever `head_dim` says.
    AlwaysSplit,
    /// `head_dim`, which has no default.
    Stated,
    /// `head_dim`, else this.
    Fixed(usize),
    /// As `Fixed`, but a null `head_dim` asks for `Split`.
    FixedUnlessNull(usize),
    /// `qk_rope_head_dim`, else this.
    Latent(usize),
    /// `head_dim`, else twice `Split`, since attention reads two hidden states side by side.
    Doubled,
    /// `Split`, but of `embed_dim`: here `hidden_size` is the width of the output.
    EmbedDim,
    /// `AlwaysSplit`, divided by SAM 2's downsample rate.
    Downsampled,
    /// `hidden_size`, since the rotation comes before the split into heads.
    Unsplit,
    /// The sum of the blocks of the position axes.
    OfBlocks,
}

/// Whether the config counts the rotated channels, besides giving their share of a head.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Channels {
    Uncounted,
    /// By `rotary_dim`, else by this.
    Counted(Option<usize>),
    /// By CLVP's `projection_dim`.
    FromProjection,
}

/// The channels of each position axis, where no key lists them.
#[derive(Clone, Copy, Debug)]
pub enum Blocks {
    Listed(&'static [usize]),
    OfHead(fn(usize) -> [usize; 3]),
}

/// A common key that the family states in other terms.
#[derive(Clone, Copy, Debug)]
pub struct Computed {
    pub key: &'static str,
    pub from: &'static str,
    pub formula: fn(f64) -> f64,
}

pub type Change = fn(Family) -> Family;

/// What follows from a condition on the config.
#[derive(Clone, Copy, Debug)]
pub enum Then {
    /// Nothing: the key says what the row does anyway.
    Accept,
    Change(Change),
    /// A change that transformers does not make.
    Depart(Change),
    /// These parameters, as JSON, are switched on.
    Scale(&'static str),
    /// The crate cannot express this variant, for this reason.
    Refuse(&'static str),
    /// This variant does not rotate.
    NoRope(&'static str),
}

/// The scale on q that grows with the position.
#[derive(Clone, Copy, Debug)]
pub enum ScaleRule {
    /// Ministral's, if the file or the row's preset states it.
    Stated,
    /// Llama 4's, in the unrotated layers, under `attn_temperature_tuning`.
    Temperature,
    /// Qwen 1's `use_logn_attn`.
    Logn,
    /// One that is fixed in the model's code.
    InUnrotatedLayers(Growth),
}

/// The key that decides whether the model uses RoPE at all.
#[derive(Clone, Copy, Debug)]
pub enum Switch {
    None,
    Flag {
        key: &'static str,
        on: bool,
        default: bool,
    },
    /// `position_embedding_type` has to be this.
    EmbeddingType(&'static str),
    /// A null `rope_theta` switches it off.
    NullTheta,
}

#[derive(Clone, Copy, Debug)]
pub struct Family {
    /// The model types that share the row, separated by spaces.
    pub names: &'static str,
    pub pairing: Pairing,
    /// Which checkpoint has which pairing, where two share the config and the caller has to choose.
    pub open_pairing: Option<&'static str>,
    pub direction: Direction,
    pub slice: RotarySlice,
    pub rules: Rules,
    pub mrope_section: [usize; 3],
    pub head: Head,
    pub channels: Channels,
    pub blocks: Option<Blocks>,
    pub switch: Switch,
    pub scale: ScaleRule,
    /// The pairing of its sparse attention's indexer, and which end of that head is rotated.
    pub indexer: Option<(Pairing, RotarySlice)>,
    /// The row of the `vision_config` that it may have beside its own keys.
    pub vision: Option<&'static str>,
    /// The flag that makes the pairs interleaved.
    pub interleaved_if: &'static str,
    /// Tried in order, before anything else is read.
    pub cases: &'static [(When, Then)],
    /// A layer type with another kind of attention, and how its row differs.
    pub except: Option<(&'static str, Change)>,

    /// The default `hidden_size` and `num_attention_heads`.
    pub sizes: Option<(usize, usize)>,
    pub layer_count: usize,
    pub max_len: Option<usize>,
    /// A flag that replaces the length with this one.
    pub long_context: Option<(&'static str, usize)>,
    pub trained_len: Option<usize>,
    pub theta: Option<f64>,
    pub partial: Option<f64>,
    /// The `rope_parameters` of a file that has none, as JSON.
    pub preset: &'static str,

    pub pattern: Pattern,
    pub rotated: Rotated,
    /// Empty unless layer types have defaults of their own.
    pub layer_types: &'static [LayerType],
    /// Whether transformers fills in missing and null entries of those, and merges in `rope_scaling`.
    pub fills_entries: bool,
    /// Whether transformers leaves the gaps of an entry to the defaults, whatever the top level says.
    pub entries_stand_alone: bool,
    /// Whether transformers reads an entry for each layer type, though none has defaults.
    pub reads_entries: bool,
    /// Pairs of a key and the list that gives it for each layer.
    pub lists: Aliases,
    /// Whether only the layers in `rope_scaling_layers` are scaled.
    pub scales_listed_layers: bool,

    /// Pairs of a common key and the family's own name for it.
    pub keys: Aliases,
    /// For a file format, its keys that say nothing of the rotation. A file that was taken for the
    /// format must have no others, unless this is empty.
    pub other_keys: &'static str,
    /// The keys that we read and transformers does not.
    pub overlooked: &'static [&'static str],
    pub computed: Option<Computed>,
    /// Pairs of a rope type as the family names it, and as this crate does.
    pub type_names: Aliases,
    pub reads_rope_interleave: bool,
    pub reads_alpha: bool,
    /// Whether the row stands for no model in particular.
    pub is_generic: bool,
    /// Whether transformers lacks the model, so that its own code is the reference.
    pub has_own_code: bool,
    /// Whether the file has this one rotation, whichever tower is asked for.
    pub is_only_tower: bool,
    /// What else the model rotates, besides q and k.
    pub reminder: Option<&'static str>,
    /// How positions are numbered. With one axis, none means as text.
    pub ids: Option<Ids>,
}

/// A row that is Llama's in every column.
pub const fn family(names: &'static str) -> Family {
    Family {
        names,
        pairing: Pairing::HalfSplit,
        direction: Direction::Counterclockwise,
        slice: RotarySlice::Leading,
        rules: Rules {
            unscaled_is_whole_upstream: true,
            ..Rules::PLAIN
        },
        mrope_section: [0; 3],
        head: Head::Split,
        channels: Channels::Uncounted,
        blocks: None,
        switch: Switch::None,
        scale: ScaleRule::Stated,
        indexer: None,
        vision: None,
        open_pairing: None,
        interleaved_if: "rope_traditional",
        cases: &[],
        except: None,
        sizes: Some((4096, 32)),
        layer_count: 32,
        max_len: Some(2048),
        long_context: None,
        trained_len: None,
        theta: Some(1e4),
        partial: None,
        preset: "{}",
        pattern: Pattern::UNTYPED,
        rotated: Rotated::All,
        layer_types: &[],
        fills_entries: false,
        entries_stand_alone: false,
        reads_entries: false,
        lists: &[],
        scales_listed_layers: false,
        keys: &[],
        other_keys: "",
        overlooked: &[],
        computed: None,
        type_names: &[],
        reads_rope_interleave: false,
        reads_alpha: false,
        is_generic: false,
        has_own_code: false,
        is_only_tower: false,
        reminder: None,
        ids: None,
    }
}

/// A row for a model that transformers lacks. It rotates as Llama does, but has no defaults.
pub const fn own_code(names: &'static str) -> Family {
    Family {
        has_own_code: true,
        sizes: None,
        ..family(names).layers(0).no_length().no_theta()
    }
}

impl Family {
    pub fn tower(&self) -> Tower {
        match self.rules.axes {
            Axes::One | Axes::Mrope(_) => Tower::Text,
            Axes::Axial(_) => Tower::Vision,
        }
    }

    /// The row as it is for the layers of one type.
    pub fn for_layer_type(self, name: Option<&str>) -> Self {
        match self.except {
            Some((odd, change)) if name == Some(odd) => change(self),
            _ => self,
        }
    }

    /// Whether the family has this name for one of the common keys.
    pub fn has_own_key(&self, name: &str) -> bool {
        self.keys.iter().any(|(_, own)| *own == name)
    }

    /// The top-level keys that only this family reads.
    pub fn rope_keys(&self) -> impl Iterator<Item = &'static str> {
        let renamed = self.keys.iter().chain(self.lists).map(|(_, own)| *own);
        let bases = self.layer_types.iter().filter_map(|known| known.theta_key);
        renamed
            .chain(bases)
            .chain(self.computed.map(|computed| computed.from))
    }

    /// Whether the family has keys of its own inside the object of this name.
    pub fn reads_inside(&self, name: &str) -> bool {
        let mut paths = self.keys.iter().filter_map(|(_, own)| own.split_once('.'));
        paths.any(|(outer, _)| outer == name)
    }

    /// Whether this key selects a variant of the family's rule for ids.
    pub fn switches_ids_by(&self, key: &str) -> bool {
        matches!(self.ids, Some(Ids::Rule(rule)) if rule.switch == Some(key))
    }

    pub fn own_keys(&self, key: &str) -> impl Iterator<Item = &'static str> {
        let keys = self.keys.iter();
        keys.filter_map(move |&(common, own)| (common == key).then_some(own))
    }

    /// The defaults of the layer type that goes by this name.
    pub fn layer_type(&self, name: &str) -> Option<&'static LayerType> {
        let mut types = self.layer_types.iter();
        types.find(|known| known.name == name || known.other_names.contains(&name))
    }

    /// A layer type's name, and the others that mean the same.
    pub fn spellings_of<'a>(&self, name: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
        let others = self
            .layer_type(name)
            .map_or(&[][..], |known| known.other_names);
        std::iter::once(name).chain(others.iter().map(|other| &**other))
    }

    /// Pairs of another name for a layer type, and its usual one.
    pub fn synonyms(&self) -> impl Iterator<Item = (&'static str, &'static str)> + use<> {
        let types = self.layer_types.iter();
        types.flat_map(|known| known.other_names.iter().map(|other| (*other, known.name)))
    }

    /// Whether the reference implementation reads parameters that are keyed by layer type.
    pub fn has_entries_upstream(&self) -> bool {
        self.reads_entries || self.is_generic || !self.layer_types.is_empty()
    }

    /// Whether transformers ignores this top-level key.
    pub fn overlooks(&self, key: &str) -> bool {
        self.overlooked.contains(&key)
    }

    /// Whether transformers ignores this key of `rope_parameters`.
    pub fn overlooks_parameter(&self, key: &str) -> bool {
        !self.is_generic
            && match key {
                _ if self.has_own_code => self.overlooks("rope_parameters"),
                "alpha" => !self.reads_alpha,
                "short_mscale" | "long_mscale" => !self.rules.needs_mscales,
                "long_factor" => self.rules.needs_mscales,
                "original_max_position_embeddings" => self.trained_len.is_some(),
                "mrope_section" => !matches!(self.rules.axes, Axes::Mrope(..)),
                "max_position_embeddings" | "mrope_layout" | "axial_layout" | "axes_dims" => true,
                _ => self.overlooks("rope_parameters"),
            }
    }
}
