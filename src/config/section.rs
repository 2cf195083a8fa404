//! JSON objects that know their place in a file.

use std::borrow::Cow;

use serde_json::Value;

use super::field::Field;
use super::value::{Object, printable};
use crate::error::Result;
use crate::setting::Origin;

/// A JSON object and its place in the config.
#[derive(Clone, Debug)]
pub struct Section<'a> {
    pub object: &'a Object,
    /// Dotted, and empty for the root.
    pub path: String,
    pub origin: Origin,
}

impl<'a> Section<'a> {
    pub fn root(object: &'a Object, origin: Origin) -> Self {
        Self {
            object,
            path: String::new(),
            origin,
        }
    }

    /// The value of a key, unless it is missing or null.
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        self.entry(key).filter(|field| !field.value.is_null())
    }

    /// The value of a key, null included.
    pub fn entry(&self, key: &str) -> Option<Field<'a>> {
        Some(Field {
            value: Cow::Borrowed(self.object.get(key)?),
            path: self.path_of(key),
            origin: self.origin,
        })
    }

    /// The value at a dotted path of one or two keys, unless it is missing or null.
    pub fn at(&self, path: &str) -> Option<Field<'a>> {
        match path.split_once('.') {
            Some((outer, key)) => self.child(outer)?.get(key),
            None => self.get(path),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.object.get(key).is_some_and(|value| !value.is_null())
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.object.get(key).is_some_and(Value::is_null)
    }

    /// Every key whose value is not null.
    pub fn fields(&self) -> impl Iterator<Item = (&'a str, Field<'a>)> {
        let keys = self.object.keys();
        keys.filter_map(|key| Some((key.as_str(), self.get(key)?)))
    }

    /// The object under a key, if that is what the key holds.
    pub fn child(&self, key: &str) -> Option<Self> {
        Some(Self {
            object: self.object.get(key)?.as_object()?,
            path: self.path_of(key),
            origin: self.origin,
        })
    }

    /// The object under a key that may only hold an object or null.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        match self.get(key) {
            Some(field) if !field.value.is_object() => Err(field.must_be("an object")),
            _ => Ok(self.child(key)),
        }
    }

    /// The names of the model's classes. A real file has one, of a few dozen letters.
    pub fn architectures(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let list = self.object.get("architectures").and_then(Value::as_array);
        let names = list
            .into_iter()
            .flatten()
            .take(16)
            .filter_map(Value::as_str);
        names.filter(|name| name.len() <= 256)
    }

    pub fn path_of(&self, key: &str) -> String {
        let dot = if self.path.is_empty() { "" } else { "." };
        format!("{}{dot}{}", self.path, printable(key))
    }
}
