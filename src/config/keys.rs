//! The keys of `rope_parameters`, and what each may hold.

use candle_core::Result;

use super::MAX_HEAD_DIM;
use super::field::{Field, Section};
use crate::{AxialLayout, MropeLayout};

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum RopeType {
    Default,
    Linear,
    Dynamic,
    Yarn,
    LongRope,
    Llama3,
    Proportional,
    Axial,
}

impl RopeType {
    pub fn read(field: &Field) -> Result<Self> {
        Ok(match field.text()? {
            "default" | "mrope" => Self::Default,
            "linear" => Self::Linear,
            "dynamic" => Self::Dynamic,
            "yarn" | "deepseek_yarn" => Self::Yarn,
            "longrope" | "su" => Self::LongRope,
            "llama3" => Self::Llama3,
            "proportional" => Self::Proportional,
            "axial" => Self::Axial,
            _ => {
                let types = "default, linear, dynamic, yarn, longrope, llama3, proportional";
                return Err(field.must_be(format_args!("one of {types} or axial")));
            }
        })
    }
}

type Check = fn(&Field) -> Result<()>;

const TEXT: Check = |field| field.text().map(drop);
const BOOLEAN: Check = |field| field.boolean().map(drop);
const POSITIVE: Check = |field| field.positive().map(drop);
/// DeepSeek writes 0 for a coefficient that is not set.
const COEFFICIENT: Check = |field| field.non_negative().map(drop);
const LENGTH: Check = |field| field.count().map(drop);
const DIVISORS: Check = |field| divisors(field).map(drop);

pub(super) const PARAMETERS: &[(&str, Check)] = &[
    ("rope_type", TEXT),
    ("type", TEXT),
    ("rope_theta", POSITIVE),
    ("partial_rotary_factor", POSITIVE),
    ("factor", POSITIVE),
    ("alpha", POSITIVE),
    ("original_max_position_embeddings", LENGTH),
    ("max_position_embeddings", LENGTH),
    ("attention_factor", POSITIVE),
    ("beta_fast", POSITIVE),
    ("beta_slow", POSITIVE),
    ("mscale", COEFFICIENT),
    ("mscale_all_dim", COEFFICIENT),
    ("truncate", BOOLEAN),
    ("short_factor", DIVISORS),
    ("long_factor", DIVISORS),
    ("short_mscale", POSITIVE),
    ("long_mscale", POSITIVE),
    ("low_freq_factor", POSITIVE),
    ("high_freq_factor", POSITIVE),
    ("mrope_section", |field| mrope_section(field).map(drop)),
    ("mrope_interleaved", BOOLEAN),
    ("mrope_layout", |field| {
        field.variant::<MropeLayout>().map(drop)
    }),
    ("axial_layout", |field| {
        field.variant::<AxialLayout>().map(drop)
    }),
];

pub(super) fn is_parameter(key: &str) -> bool {
    PARAMETERS.iter().any(|(name, _)| *name == key)
}

/// Refuses a bad value even under a key that the rope type does not use.
pub(super) fn check(key: &str, field: &Field) -> Result<()> {
    match PARAMETERS.iter().find(|(name, _)| *name == key) {
        Some((_, check)) if !field.value.is_null() => check(field),
        _ => Ok(()),
    }
}

/// The entries of `parameters` that hold the parameters of one layer type.
pub(super) fn layer_entries<'a>(
    parameters: &Section<'a>,
) -> impl Iterator<Item = (&'a str, Section<'a>)> {
    let keys = parameters.object.keys().filter(|key| !is_parameter(key));
    keys.filter_map(|key| Some((key.as_str(), parameters.child(key)?)))
}

pub(super) fn divisors(field: &Field) -> Result<Vec<f64>> {
    field.list(MAX_HEAD_DIM, |item| item.positive())
}

pub(super) fn mrope_section(field: &Field) -> Result<Vec<usize>> {
    field.list(16, |item| item.whole(0, MAX_HEAD_DIM))
}
