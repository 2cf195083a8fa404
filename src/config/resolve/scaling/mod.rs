//! The rope types. A new one is a row here, with its reader, and its maths in `frequencies`.

mod extras;
mod readers;

use std::collections::BTreeSet;
use std::sync::LazyLock;

use crate::error::Result;

pub use readers::{Base, Scaled, rotary_fraction};

use super::choices::Choices;
use crate::config::field::Field;
use crate::config::keys::{AXES_DIMS, Key, MAX_LEN, PARTIAL, ROPE_TYPE, THETA, TRAINED_LEN};
use crate::config::limits::MAX_HEAD_DIM;
use crate::{AxialLayout, MropeLayout};

pub struct RopeType {
    /// Today's name, and then older ones.
    names: &'static [&'static str],
    /// The keys of its own, and what each may hold.
    keys: &'static [(Key, Check)],
    /// `None` for a type that does not scale.
    reader: Option<fn(&mut Choices, &Base) -> Result<Scaled>>,
}

type Check = fn(&Field) -> Result<()>;

const TEXT: Check = |field| field.text().map(drop);
const BOOLEAN: Check = |field| field.boolean().map(drop);
const POSITIVE: Check = |field| field.positive().map(drop);
/// DeepSeek writes 0 for a coefficient that is not set.
const COEFFICIENT: Check = |field| field.non_negative().map(drop);
const LENGTH: Check = |field| field.count().map(drop);
const DIVISORS: Check = |field| readers::divisors(field).map(drop);

const FACTOR: (Key, Check) = ("factor", POSITIVE);
const TRAINED: (Key, Check) = (TRAINED_LEN, LENGTH);
const ATTENTION_FACTOR: (Key, Check) = ("attention_factor", POSITIVE);

#[rustfmt::skip]
pub static ROPE_TYPES: &[RopeType] = &[
    RopeType { names: &["default", "mrope"], keys: &[], reader: None },
    RopeType { names: &["linear"], keys: &[FACTOR], reader: Some(readers::linear) },
    RopeType { names: &["dynamic"], keys: &[FACTOR, ("alpha", POSITIVE), TRAINED], reader: Some(readers::dynamic) },
    RopeType {
        names: &["yarn", "deepseek_yarn"],
        keys: &[FACTOR, TRAINED, ATTENTION_FACTOR, ("beta_fast", POSITIVE), ("beta_slow", POSITIVE),
            ("mscale", COEFFICIENT), ("mscale_all_dim", COEFFICIENT), ("truncate", BOOLEAN)],
        reader: Some(readers::yarn),
    },
    RopeType {
        names: &["longrope", "su"],
        keys: &[FACTOR, TRAINED, ATTENTION_FACTOR, ("short_factor", DIVISORS), ("long_factor", DIVISORS),
            ("short_mscale", POSITIVE), ("long_mscale", POSITIVE)],
        reader: Some(readers::longrope),
    },
    RopeType {
        names: &["llama3"],
        keys: &[FACTOR, TRAINED, ("low_freq_factor", POSITIVE), ("high_freq_factor", POSITIVE)],
        reader: Some(readers::llama3),
    },
    RopeType { names: &["proportional"], keys: &[FACTOR, (PARTIAL, POSITIVE)], reader: Some(readers::proportional) },
    RopeType { names: &["stepped_ntk"], keys: &[TRAINED], reader: Some(readers::stepped_ntk) },
    RopeType { names: &["gte_ntk"], keys: &[FACTOR], reader: Some(readers::gte_ntk) },
    RopeType {
        names: &["axial"],
        keys: &[("axial_layout", |field| field.variant::<AxialLayout>().map(drop)),
            (AXES_DIMS, |field| axes_dims(field).map(drop))],
        reader: None,
    },
];

/// The parameters that go with any type.
#[rustfmt::skip]
static COMMON_KEYS: &[(Key, Check)] = &[
    (ROPE_TYPE, TEXT), ("type", TEXT), (THETA, POSITIVE), (PARTIAL, POSITIVE), (MAX_LEN, LENGTH),
    ("mrope_section", |field| mrope_section(field).map(drop)),
    ("mrope_interleaved", BOOLEAN),
    ("mrope_layout", |field| field.variant::<MropeLayout>().map(drop)),
];

impl RopeType {
    /// The type that a `rope_type` names.
    pub fn named_by(field: &Field) -> Result<&'static Self> {
        let name = field.text()?;
        let found = ROPE_TYPES.iter().find(|row| row.names.contains(&name));
        found.ok_or_else(|| {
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

    pub fn read(&self, choices: &mut Choices, base: &Base) -> Result<Scaled> {
        let scaled = match self.reader {
            None => Scaled::none(),
            Some(read) => read(choices, base)?.with_model_factors(choices, base)?,
        };
        extras::add(scaled, choices, base)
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

pub fn axes_dims(field: &Field) -> Result<Vec<usize>> {
    field.list(16, |item| match item.whole(2, MAX_HEAD_DIM)? {
        channels if channels.is_multiple_of(2) => Ok(channels),
        _ => Err(item.must_be("an even number of channels")),
    })
}
