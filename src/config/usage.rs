//! Accounts for every stated rope value, so that none is dropped in silence.
//!
//! Each step marks what it uses, and says why it passes a value over. Whatever no step has used by
//! the end becomes a note.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;

use super::field::Field;
use super::report::{Note, NoteKind};
use crate::setting::Origin;

type Place = (Origin, String);

pub struct Usage {
    /// The reference implementation, as a departure from it names it.
    pub upstream: &'static str,
    used: RefCell<BTreeSet<Place>>,
    /// Why a value was passed over. Another class of layers may still use it.
    passed_over: RefCell<BTreeMap<Place, String>>,
    notes: RefCell<BTreeSet<Note>>,
    /// The paths that the file gives twice, with different values.
    repeated: Vec<String>,
}

impl Usage {
    pub fn new(upstream: &'static str) -> Self {
        Self {
            upstream,
            used: RefCell::default(),
            passed_over: RefCell::default(),
            notes: RefCell::default(),
            repeated: Vec::new(),
        }
    }

    pub fn mark_used(&self, field: &Field) {
        self.used.borrow_mut().insert(place(field));
    }

    pub fn is_used(&self, field: &Field) -> bool {
        self.used.borrow().contains(&place(field))
    }

    pub fn is_passed_over(&self, field: &Field) -> bool {
        self.passed_over.borrow().contains_key(&place(field))
    }

    /// The first reason that is given for a value counts.
    pub fn pass_over(&self, field: &Field, reason: impl Display) {
        if matches!(field.origin, Origin::File | Origin::Override) {
            let mut passed_over = self.passed_over.borrow_mut();
            passed_over
                .entry(place(field))
                .or_insert_with(|| reason.to_string());
        }
    }

    /// Accepts a value that only repeats what is known, and passes over one that says otherwise.
    pub fn confirm(&self, field: &Field, known: &serde_json::Value, reason: impl Display) {
        match field.holds(known) {
            true => self.mark_used(field),
            false => self.pass_over(field, reason),
        }
    }

    pub fn note(&self, kind: NoteKind, key: &str, message: impl Display) {
        let (key, message) = (key.to_owned(), message.to_string());
        self.notes.borrow_mut().insert(Note { kind, key, message });
    }

    /// Records that a value from the file is used where the reference implementation drops it.
    pub fn depart(&self, field: &Field) {
        if field.origin == Origin::File {
            let (path, upstream) = (&field.path, self.upstream);
            let message = format_args!("{path} is used, though {upstream} ignores it here");
            self.note(NoteKind::Departure, path, message);
        }
    }

    /// Records that a null switch is on, as an absent one is.
    pub fn depart_from_null(&self, null: &Field) {
        let (path, upstream) = (&null.path, self.upstream);
        let message = format_args!("{path} is null and so true, though {upstream} reads false");
        self.note(NoteKind::Departure, path, message);
    }

    /// Records that the file gives a key twice, which gets a note if it `matters` or is used.
    pub fn mark_repeated(&mut self, path: &str, matters: bool) {
        match matters {
            true => self.note_repeated(path),
            false => self.repeated.push(path.to_owned()),
        }
    }

    fn note_repeated(&self, path: &str) {
        let message = format_args!("{path} is given twice, and only the last has an effect");
        self.note(NoteKind::NoEffect, path, message);
    }

    pub fn into_notes(self) -> Vec<Note> {
        let used = self.used.take();
        for path in &self.repeated {
            if used.contains(&(Origin::File, path.clone())) {
                self.note_repeated(path);
            }
        }
        for (place, reason) in self.passed_over.take() {
            if !used.contains(&place) {
                let (origin, path) = place;
                let label = match origin {
                    Origin::Override => "the override ",
                    _ => "",
                };
                let message = format_args!("{label}{path} has no effect on the rotation: {reason}");
                self.note(NoteKind::NoEffect, &path, message);
            }
        }
        self.notes.into_inner().into_iter().collect()
    }
}

fn place(field: &Field) -> Place {
    (field.origin, field.path.clone())
}
