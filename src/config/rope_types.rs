//! The rope types, and the keys that `rope_parameters` may hold. A new type is a row here, a reader
//! in `resolve::scaling`, and a formula in `frequencies`.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use super::field::Field;
use super::keys::{
    ATTENTION_MULTIPLIER, AXES_DIMS, Key, MAX_LEN, PARTIAL, ROPE_TYPE, SCALING_BETA, THETA,
    TRAINED_LEN,
};
use super::limits::MAX_HEAD_DIM;
use crate::error::Result;
use crate::{AxialLayout, MropeLayout};

pub struct RopeType {
    /// Today's name, and then older ones.
    names: &'static [&'static str],
    /// The keys of its own, and what each may hold.
    keys: &'static [(Key, Check)],
    pub formula: Formula,
}

/// How a type changes the frequencies.
#[derive(Clone, Copy)]
pub enum Formula {
    Unscaled,
    Linear,
    Dynamic,
    Yarn,
    LongRope,
    Llama3,
    Proportional,
    SteppedNtk,
    GteNtk,
}

type Check = fn(&Field) -> Result<()>;

const TEXT: Check = |field| field.text().map(drop);
const BOOLEAN: Check = |field| field.boolean().map(drop);
const POSITIVE: Check = |field| field.positive().map(drop);
/// DeepSeek writes 0 for a coefficient that is not set.
const COEFFICIENT: Check = |field| field.non_negative().map(drop);
const LENGTH: Check = |field| field.count().map(drop);
const DIVISORS: Check = |field| divisors(field).map(drop);

const FACTOR: (Key, Check) = ("factor", POSITIVE);
const TRAINED: (Key, Check) = (TRAINED_LEN, LENGTH);
const ATTENTION_FACTOR: (Key, Check) = ("attention_factor", POSITIVE);

#[rustfmt::skip]
pub static ROPE_TYPES: &[RopeType] = &[
    RopeType { names: &["default", "mrope"], keys: &[], formula: Formula::Unscaled },
    RopeType { names: &["linear"], keys: &[FACTOR], formula: Formula::Linear },
    RopeType { names: &["dynamic"], keys: &[FACTOR, ("alpha", POSITIVE), TRAINED], formula: Formula::Dynamic },
    RopeType {
        names: &["yarn", "deepseek_yarn"],
        keys: &[FACTOR, TRAINED, ATTENTION_FACTOR, ("beta_fast", POSITIVE), ("beta_slow", POSITIVE),
            ("mscale", COEFFICIENT), ("mscale_all_dim", COEFFICIENT), ("truncate", BOOLEAN),
            ("attn_factor", POSITIVE), ("apply_yarn_scaling", BOOLEAN)],
        formula: Formula::Yarn,
    },
    RopeType {
        names: &["longrope", "su"],
        keys: &[FACTOR, TRAINED, ATTENTION_FACTOR, ("short_factor", DIVISORS), ("long_factor", DIVISORS),
            ("short_mscale", POSITIVE), ("long_mscale", POSITIVE)],
        formula: Formula::LongRope,
    },
    RopeType {
        names: &["llama3"],
        keys: &[FACTOR, TRAINED, ("low_freq_factor", POSITIVE), ("high_freq_factor", POSITIVE)],
        formula: Formula::Llama3,
    },
    RopeType { names: &["proportional"], keys: &[FACTOR, (PARTIAL, POSITIVE)], formula: Formula::Proportional },
    RopeType { names: &["stepped_ntk"], keys: &[TRAINED], formula: Formula::SteppedNtk },
    RopeType { names: &["gte_ntk"], keys: &[FACTOR], formula: Formula::GteNtk },
    RopeType {
        names: &["axial"],
        keys: &[("axial_layout", |field| field.variant::<AxialLayout>().map(drop)),
            (AXES_DIMS, |field| axes_dims(field).map(drop)), ("axes_alpha", |field| axes_alpha(field).map(drop))],
        formula: Formula::Unscaled,
    },
];

/// The parameters that go with any type.
#[rustfmt::skip]
static COMMON_KEYS: &[(Key, Check)] = &[
    (ROPE_TYPE, TEXT), ("type", TEXT), (THETA, POSITIVE), (PARTIAL, POSITIVE), (MAX_LEN, LENGTH),
    (SCALING_BETA, COEFFICIENT),
    ("mrope_section", |field| mrope_section(field).map(drop)),
    ("mrope_interleaved", BOOLEAN),
    ("mrope_layout", |field| field.variant::<MropeLayout>().map(drop)),
];

impl RopeType {
    pub fn named(name: &str) -> Option<&'static Self> {
        ROPE_TYPES.iter().find(|row| row.names.contains(&name))
    }

    /// The type that a `rope_type` names.
    pub fn named_by(field: &Field) -> Result<&'static Self> {
        Self::named(field.text()?).ok_or_else(|| {
            let mut names: Vec<_> = ROPE_TYPES.iter().map(Self::name).collect();
            let last = names.pop().unwrap_or_default();
            field.must_be(format_args!("one of {} or {last}", names.join(", ")))
        })
    }

    pub fn name(&self) -> &'static str {
        self.names[0]
    }

    pub fn keys(&self) -> impl Iterator<Item = Key> {
        self.keys.iter().map(|(key, _)| *key)
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.keys().any(|own| own == key)
    }

    pub fn scales(&self) -> bool {
        !matches!(self.formula, Formula::Unscaled)
    }

    /// Whether a value that was stated beside this type goes when another type replaces it.
    pub fn takes_along(&self, key: &str) -> bool {
        let is_of_a_scaling = |key| {
            ROPE_TYPES
                .iter()
                .any(|row| row.scales() && row.has_key(key))
        };
        // In every type but `proportional`, the fraction is a fact about the head.
        let is_stale = key != PARTIAL && (key == ATTENTION_MULTIPLIER || is_of_a_scaling(key));
        self.scales() && (self.has_key(key) || is_stale)
    }
}

fn checks() -> impl Iterator<Item = &'static (Key, Check)> {
    let own = ROPE_TYPES.iter().flat_map(|row| row.keys);
    COMMON_KEYS.iter().chain(own)
}

/// Each key that `rope_parameters` may have, once.
pub fn parameters() -> impl Iterator<Item = Key> {
    static KEYS: LazyLock<Vec<Key>> = LazyLock::new(|| {
        let mut seen = BTreeSet::new();
        let keys = checks().map(|(key, _)| *key);
        keys.filter(|key| seen.insert(*key)).collect()
    });
    KEYS.iter().copied()
}

pub fn is_parameter(key: &str) -> bool {
    checks().any(|(name, _)| *name == key)
}

/// Refuses a bad value even under a key that the rope type does not use.
pub fn check(key: &str, field: &Field) -> Result<()> {
    match checks().find(|(name, _)| *name == key) {
        Some((_, check)) if !field.value.is_null() => check(field),
        _ => Ok(()),
    }
}

pub fn mrope_section(field: &Field) -> Result<Vec<usize>> {
    field.list(16, |item| item.whole(0, MAX_HEAD_DIM))
}

/// The channels of each position axis.
pub fn axes_dims(field: &Field) -> Result<Vec<usize>> {
    field.list(16, |item| match item.whole(0, MAX_HEAD_DIM)? {
        channels if channels.is_multiple_of(2) => Ok(channels),
        _ => Err(item.must_be("an even number of channels")),
    })
}

/// The NTK alpha of each position axis.
pub fn axes_alpha(field: &Field) -> Result<Vec<f64>> {
    field.list(16, |item| item.positive())
}

pub fn divisors(field: &Field) -> Result<Vec<f64>> {
    field.list(MAX_HEAD_DIM, |item| item.positive())
}
