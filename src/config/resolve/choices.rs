//! The value that counts for each key, and a record of those that were taken.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::config::field::Field;
use crate::config::keys::{HEAD_DIM, Key, ROPE_TYPE, THETA, TRAINED_LEN};
use crate::config::stated::{Candidate, Rank};
use crate::config::usage::Usage;
use crate::convention::Rules;
use crate::error::{Error, ErrorKind, Result};
use crate::setting::{Origin, Setting};

pub struct Choices<'a> {
    pub rules: Rules,
    pub usage: &'a Usage,
    /// In order of precedence.
    candidates: Vec<Candidate<'a>>,
    /// Whether an override has replaced a scaling that the file or the model has.
    pub replaces_scaling: bool,
    settings: Vec<Setting>,
}

impl<'a> Choices<'a> {
    pub fn new(
        candidates: Vec<Candidate<'a>>,
        replaces_scaling: bool,
        rules: Rules,
        usage: &'a Usage,
    ) -> Self {
        Self {
            rules,
            usage,
            candidates,
            replaces_scaling,
            settings: Vec::new(),
        }
    }

    /// The candidates for a key, best first. A null override hides what the file says.
    fn candidates(&self, key: &str) -> impl Iterator<Item = &Candidate<'a>> {
        let mut is_removed = false;
        self.candidates.iter().filter(move |candidate| {
            let Field { value, origin, .. } = &candidate.field;
            if candidate.key != key {
                return false;
            }
            is_removed |= value.is_null() && *origin == Origin::Override;
            !(value.is_null() || (is_removed && *origin == Origin::File))
        })
    }

    /// The best value of a key, without counting it as used.
    pub fn peek(&self, key: &str) -> Option<Field<'a>> {
        self.candidates(key).next().map(|best| best.field.clone())
    }

    /// Where the best value of a key comes from.
    pub fn origin(&self, key: &str) -> Option<Origin> {
        self.candidates(key).next().map(|best| best.field.origin)
    }

    /// The best value of a key, if the file has it among the rope parameters.
    pub fn stated_parameter(&self, key: &str) -> Option<&Field<'a>> {
        let best = self.candidates(key).next()?;
        (best.rank == Rank::Parameters).then_some(&best.field)
    }

    pub fn has_candidate(&self, key: &str, value: &str) -> bool {
        self.candidates(key)
            .any(|candidate| *candidate.field.value == value)
    }

    pub fn stated_null(&self, key: &str) -> Option<&Field<'a>> {
        let is_null =
            |candidate: &&Candidate| candidate.key == key && candidate.field.value.is_null();
        self.candidates
            .iter()
            .find(is_null)
            .map(|candidate| &candidate.field)
    }

    /// The best value of a key, which goes on record as a setting.
    pub fn take(&mut self, key: Key) -> Option<Field<'a>> {
        let basis: Vec<_> = self
            .candidates(key)
            .flat_map(|candidate| candidate.basis)
            .collect();
        for input in basis {
            self.take(input);
        }
        let best = self.candidates(key).next()?;
        let field = best.field.clone();
        for Candidate { field: other, .. } in self.candidates(key) {
            match (field.origin, other.origin) {
                // Replacing the file's value is the whole point of an override.
                (Origin::Override, Origin::File) => self.usage.mark_used(other),
                _ => {
                    let reason = format_args!("{} takes precedence", field.path);
                    self.usage.confirm(other, &field.value, reason);
                }
            }
        }
        let theirs = self
            .candidates(key)
            .find(|candidate| !candidate.ignored_upstream);
        if best.ignored_upstream && !theirs.is_some_and(|theirs| theirs.field.holds(&field.value)) {
            self.usage.depart(&field);
        }
        Some(self.record(key, field))
    }

    /// A key that holds one of the variants of an enum.
    pub fn take_variant<T: Serialize + DeserializeOwned>(
        &mut self,
        key: Key,
        default: T,
    ) -> Result<T> {
        self.take_or(key, json!(default)).variant()
    }

    pub fn take_or(&mut self, key: Key, default: impl Into<Value>) -> Field<'a> {
        self.take_or_else(key, Field::new(Origin::Default, key, default))
    }

    pub fn take_or_else(&mut self, key: Key, fallback: Field<'a>) -> Field<'a> {
        let candidate = Candidate::new(key, fallback.clone(), Rank::Default);
        self.candidates.push(candidate);
        self.take(key).unwrap_or(fallback)
    }

    pub fn require(&mut self, key: Key) -> Result<Field<'a>> {
        self.take(key).ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> Error {
        let remedy = match key {
            THETA => ": give it to ConfigReader::parameters, with RopeParameters::with_theta",
            HEAD_DIM => ": state it with ConfigReader::head_dim",
            TRAINED_LEN => {
                ": state it with RopeParameters::with_original_max_position_embeddings, which for a \
                 file goes to ConfigReader::parameters"
            }
            "short_factor" | "long_factor" => {
                ": take both lists from the model's config.json, and give them to \
                 ConfigReader::parameters, with RopeParameters::longrope"
            }
            _ => "",
        };
        match self.peek(ROPE_TYPE) {
            Some(rope_type) if !matches!(key, THETA | HEAD_DIM) => {
                let name = &rope_type.value;
                rope_type.error(format_args!("{name} needs {key}, which is missing{remedy}"))
            }
            _ => Error::new(
                ErrorKind::BadValue,
                format!("{key} is missing, and this model has no one default{remedy}"),
            ),
        }
    }

    /// Says why the values that a key could take are not used.
    pub fn decline(&self, key: &str, reason: &str) {
        for candidate in self.candidates(key) {
            self.usage.pass_over(&candidate.field, reason);
        }
    }

    /// Accepts a key that only repeats what is known, and declines one that says otherwise.
    pub fn confirm(&self, key: &str, known: impl Into<Value>, reason: &str) {
        let known = known.into();
        for candidate in self.candidates(key) {
            self.usage.confirm(&candidate.field, &known, reason);
        }
    }

    pub fn record(&mut self, key: Key, field: Field<'a>) -> Field<'a> {
        self.settings.retain(|setting| setting.key != key);
        self.settings.push(Setting {
            key,
            value: (*field.value).clone(),
            origin: field.origin,
            source: field.path.clone(),
        });
        field
    }

    pub fn into_settings(self) -> Vec<Setting> {
        self.settings
    }
}
