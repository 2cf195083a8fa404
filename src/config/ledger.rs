//! Accounts for every stated rope value, so that none is dropped in silence.
//!
//! Resolving a config marks what it reads. Whatever is left at the end becomes a note.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::field::{Field, Section};
use super::{Note, NoteKind, Origin, keys};

type Place = (Origin, String);

#[derive(Default)]
pub(super) struct Ledger {
    used: RefCell<BTreeSet<Place>>,
    /// Why a value was passed over. Another layer type may still use it.
    passed_over: RefCell<BTreeMap<Place, String>>,
    notes: RefCell<BTreeSet<Note>>,
}

impl Ledger {
    pub fn mark_used(&self, field: &Field) {
        self.used.borrow_mut().insert(place(field));
    }

    pub fn pass_over(&self, field: &Field, reason: impl Display) {
        if matches!(field.origin, Origin::File | Origin::Override) {
            let mut passed_over = self.passed_over.borrow_mut();
            passed_over
                .entry(place(field))
                .or_insert(reason.to_string());
        }
    }

    pub fn note(&self, kind: NoteKind, key: &str, message: impl Display) {
        let (key, message) = (key.to_owned(), message.to_string());
        self.notes.borrow_mut().insert(Note { kind, key, message });
    }

    /// Records that a value from the file is used where transformers would not use it.
    pub fn depart(&self, field: &Field) {
        if field.origin == Origin::File {
            let message = format!(
                "{} is used, though transformers ignores it here",
                field.path
            );
            self.note(NoteKind::Departure, &field.path, message);
        }
    }

    /// Expects each rope key of a tower's config to have been used.
    pub fn audit_tower(&self, tower: &Section) {
        for (key, field) in tower.fields() {
            match tower.child(key) {
                Some(inner) if matches!(key, "rope_parameters" | "rope_scaling") => {
                    self.audit_parameters(&inner)
                }
                _ if is_about_rope(key) => self.pass_over(&field, "this model does not read it"),
                _ => {}
            }
        }
    }

    /// Expects each key of `rope_parameters` to have been used.
    pub fn audit_parameters(&self, parameters: &Section) {
        let audit = |key: &str, field: Field| {
            let reason = match key {
                "llama_4_scaling_beta" => "it is for the attention layer, which scales q by it",
                _ if keys::is_parameter(key) => "this rope type does not use it",
                _ => "it is not a rope parameter",
            };
            self.pass_over(&field, reason);
        };
        for (key, field) in parameters.fields() {
            match parameters.child(key) {
                Some(entry) => entry.fields().for_each(|(key, field)| audit(key, field)),
                _ => audit(key, field),
            }
        }
    }

    /// Reports the repeated keys that matter to the rotation.
    pub fn audit_conflicts(&self, conflicts: &[String]) {
        for path in conflicts {
            let is_used = self.used.borrow().contains(&(Origin::File, path.clone()));
            if is_used || is_about_rope(path) || path.ends_with("_config") {
                let message = format!("{path} is given twice, and only the last has an effect");
                self.note(NoteKind::NoEffect, path, message);
            }
        }
    }

    pub fn into_notes(self) -> Vec<Note> {
        for (place, reason) in self.passed_over.take() {
            if !self.used.borrow().contains(&place) {
                let (origin, path) = place;
                let label = if origin == Origin::Override {
                    "the override "
                } else {
                    ""
                };
                let message = format!("{label}{path} has no effect on the rotation: {reason}");
                self.note(NoteKind::NoEffect, &path, message);
            }
        }
        self.notes.into_inner().into_iter().collect()
    }
}

fn place(field: &Field) -> Place {
    (field.origin, field.path.clone())
}

pub(super) fn is_about_rope(key: &str) -> bool {
    let is_rope_word = |word| matches!(word, "rope" | "mrope" | "rotary" | "ntk" | "yarn");
    key.to_ascii_lowercase()
        .split(['_', '.', '-', ' '])
        .any(is_rope_word)
        || matches!(key, "original_max_position_embeddings" | "global_head_dim")
}
