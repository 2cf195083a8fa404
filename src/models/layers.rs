//! The columns that describe how a family's layers differ, and the patterns that rows share.

pub use crate::convention::{FULL, SLIDING};

pub const INDEXED: &str = "indexed_attention";
pub const LINEAR: &str = "linear_attention";
pub const CONV: &str = "conv";

/// Which attention layers are rotated.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rotated {
    All,
    Sliding,
    /// The sliding layers, or all of them if `sliding_window` is null.
    SlidingIfWindowed,
    /// The sliding layers and Cohere's leading dense ones.
    SlidingOrDense,
    /// In a file without `layer_types`, those whose indices this key lists. If it is missing too,
    /// these, or else all.
    Listed(&'static str, Option<&'static [usize]>),
    /// All but those whose indices this key lists, or else all but these.
    Unlisted(&'static str, &'static [usize]),
    /// Those that are `attention` in `block_types`, which repeats over the layers.
    ByBlockTypes,
    /// Those with a 1 in `no_rope_layers`.
    ByNoRopeLayers,
    /// Those that are true in this list, or all if it is missing or empty.
    Flagged(&'static str),
    /// Those without a 0 in `layer_rope_theta`, which by default has one at this interval,
    /// counting back from the last layer.
    ByLayerTheta {
        skips_every: Option<usize>,
    },
}

impl Rotated {
    /// Whether the layers that it leaves out have softmax self-attention, and not a recurrence, a
    /// convolution or cross-attention.
    pub fn skips_self_attention(self) -> bool {
        !matches!(
            self,
            Self::Listed(..) | Self::Unlisted(..) | Self::ByBlockTypes
        )
    }
}

/// What a layer type makes of parameters that name no type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Flat {
    Ignores,
    Takes,
    /// Takes all but `rope_theta`, with these defaults (as JSON) for the rest.
    KeepsTheta(&'static str),
}

/// Keys that size the heads of one layer type.
#[derive(Clone, Copy, Debug)]
pub enum OwnHead {
    /// Gemma 4's `global_head_dim`.
    Global,
    /// MiMo's `swa_head_dim`.
    Sliding,
    /// The `swa_` sizes of dots3.
    SlidingLatent,
}

/// The defaults of one layer type.
#[derive(Clone, Copy, Debug)]
pub struct LayerType {
    pub name: &'static str,
    pub other_names: &'static [&'static str],
    pub is_rotated: bool,
    pub theta: f64,
    /// The top-level key that gives its base in older files.
    pub theta_key: Option<&'static str>,
    pub is_theta_overlooked: bool,
    pub partial: Option<f64>,
    /// Whether a `partial_rotary_factor` at the top level reaches it.
    pub takes_partial: bool,
    /// Its parameters in a file that has none for it, as JSON.
    pub preset: &'static str,
    pub flat: Flat,
    pub own_head: Option<OwnHead>,
}

pub const fn layer(name: &'static str, theta: f64) -> LayerType {
    LayerType {
        name,
        other_names: &[],
        is_rotated: true,
        theta,
        theta_key: None,
        is_theta_overlooked: false,
        partial: None,
        takes_partial: true,
        preset: "{}",
        flat: Flat::Ignores,
        own_head: None,
    }
}

/// Each sets the field of its name. `also` gives the other names, and `whole_head` keeps a top-level
/// `partial_rotary_factor` out.
#[rustfmt::skip]
impl LayerType {
    pub const fn also(self, names: &'static [&'static str]) -> Self { Self { other_names: names, ..self } }
    pub const fn unrotated(self) -> Self { Self { is_rotated: false, ..self } }
    pub const fn theta_key(self, key: &'static str) -> Self { Self { theta_key: Some(key), ..self } }
    pub const fn theta_overlooked(self) -> Self { Self { is_theta_overlooked: true, ..self } }
    pub const fn partial(self, fraction: f64) -> Self { Self { partial: Some(fraction), ..self } }
    pub const fn whole_head(self) -> Self { Self { takes_partial: false, ..self } }
    pub const fn preset(self, json: &'static str) -> Self { Self { preset: json, ..self } }
    pub const fn takes_flat(self) -> Self { Self { flat: Flat::Takes, ..self } }
    pub const fn flat(self, flat: Flat) -> Self { Self { flat, ..self } }
    pub const fn own_head(self, head: OwnHead) -> Self { Self { own_head: Some(head), ..self } }
}

/// A layer's place in the stack.
#[derive(Clone, Copy)]
pub struct Place {
    pub index: usize,
    pub count: usize,
    pub period: usize,
}

impl Place {
    /// The layer's index within its period.
    pub fn phase(self) -> usize {
        self.index % self.period
    }

    pub fn ends_period(self) -> bool {
        self.phase() == self.period - 1
    }

    pub fn is_last(self) -> bool {
        self.index == self.count - 1
    }
}

/// The types of the layers in a file without `layer_types`.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub type_of: Option<fn(Place) -> &'static str>,
    pub period: usize,
    pub period_key: Option<&'static str>,
    /// A list of numbers that older files have instead, and the types for zero and for the rest.
    pub older_list: Option<(&'static str, [&'static str; 2])>,
    /// Whether the last layer has full attention, whatever the file says.
    pub forces_last_full: bool,
    /// Whether `layer_types` may run on, for layers that predict further tokens.
    pub allows_extra_layers: bool,
}

/// Each sets the field of its name. `key` names the key that gives the period.
#[rustfmt::skip]
impl Pattern {
    pub const fn key(self, key: &'static str) -> Self { Self { period_key: Some(key), ..self } }
    pub const fn older_list(self, key: &'static str, types: [&'static str; 2]) -> Self {
        Self { older_list: Some((key, types)), ..self }
    }
    pub const fn forces_last_full(self) -> Self { Self { forces_last_full: true, ..self } }
    pub const fn allows_extra_layers(self) -> Self { Self { allows_extra_layers: true, ..self } }
}

impl Pattern {
    pub const UNTYPED: Self = Self {
        type_of: None,
        period: 1,
        period_key: None,
        older_list: None,
        forces_last_full: false,
        allows_extra_layers: false,
    };
}

pub const fn pattern(period: usize, type_of: fn(Place) -> &'static str) -> Pattern {
    Pattern {
        type_of: Some(type_of),
        period,
        ..Pattern::UNTYPED
    }
}

pub const fn full_if(is_full: bool) -> &'static str {
    if is_full { FULL } else { SLIDING }
}

pub const ALL_FULL: Pattern = pattern(1, |_| FULL);

/// `s s s F s s s F`
pub const fn sliding_then_full(period: usize) -> Pattern {
    pattern(period, |place| full_if(place.ends_period()))
}

/// `s s s F s s F`
pub const fn sliding_then_full_and_last(period: usize) -> Pattern {
    pattern(period, |place| {
        full_if(place.ends_period() || place.is_last())
    })
}

/// `F s s s F s s s`
pub const fn full_then_sliding(period: usize) -> Pattern {
    pattern(period, |place| full_if(place.phase() == 0))
}

/// `l l l F l l l F`
pub const fn linear_then_full(period: usize) -> Pattern {
    pattern(
        period,
        |place| if place.ends_period() { FULL } else { LINEAR },
    )
}
