//! What a resolved config says about itself.

use std::fmt;

use serde::Serialize;

/// What a [`Note`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NoteKind {
    /// A stated value did not change the rotation.
    NoEffect,
    /// The rotation differs on purpose from what transformers makes of the same file.
    Departure,
    /// Information, such as which model a file with no type was taken for.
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

    /// The path of the key that it concerns, such as `rope_scaling.beta_fast`.
    pub fn key(&self) -> &str {
        &self.key
    }
}

impl fmt::Display for Note {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
