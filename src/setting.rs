//! The record of a value that was read, and of where it came from.

use serde::Serialize;
use serde_json::Value;

/// Where a resolved value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// The file states it.
    File,
    /// The model type supplies it.
    Default,
    /// It is computed from other values.
    Derived,
    /// It was set in code.
    Override,
}

/// One value that went into a rotation, or into a rule for position ids.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Setting {
    pub(crate) key: &'static str,
    pub(crate) value: Value,
    pub(crate) origin: Origin,
    pub(crate) source: String,
}

impl Setting {
    /// The value's name in today's spelling, such as `rope_theta`.
    pub fn key(&self) -> &str {
        self.key
    }

    /// The value.
    pub fn value(&self) -> &Value {
        &self.value
    }

    /// Where it came from.
    pub fn origin(&self) -> Origin {
        self.origin
    }

    /// Its path in the file, such as `text_config.rotary_emb_base`, or the formula of a derived
    /// value, or else its key.
    pub fn source(&self) -> &str {
        &self.source
    }
}
