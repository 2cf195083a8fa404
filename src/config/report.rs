//! What a resolved config says about itself.

use std::fmt;

use serde::Serialize;
use serde_json::Value;

/// Where a resolved value came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// The `config.json` states it.
    File,
    /// The model type supplies it.
    Default,
    /// It is computed from other values.
    Derived,
    /// It was set in code.
    Override,
}

/// One value that went into a rotation.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Setting {
    pub(super) key: &'static str,
    pub(super) value: Value,
    pub(super) origin: Origin,
    pub(super) source: String,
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

/// What a [`Note`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NoteKind {
    /// A stated value did not change the rotation.
    NoEffect,
    /// The rotation differs on purpose from what transformers makes of the same file.
    Departure,
    /// The model does something more, which its port has to do too.
    Reminder,
}

/// Something about a config that is worth showing to whoever wrote it. It displays as one line.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Note {
    pub(super) kind: NoteKind,
    pub(super) key: String,
    pub(super) message: String,
}

impl Note {
    /// What the note is about.
    pub fn kind(&self) -> NoteKind {
        self.kind
    }

    /// The path of the key that it concerns, such as `rope_scaling.factr`.
    pub fn key(&self) -> &str {
        &self.key
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
