//! Values that remember where they were found, so that errors and notes can say so.

use std::borrow::Cow;
use std::fmt::Display;

use serde::de::DeserializeOwned;
use serde_json::Value;

use super::limits::{MAX_HEAD_DIM, MAX_LAYERS};
use super::value::{MAX_WHOLE, printable, quote};
use crate::error::{Error, ErrorKind, Result};
use crate::setting::Origin;

#[derive(Clone, Debug)]
pub struct Field<'a> {
    pub value: Cow<'a, Value>,
    /// The dotted path of a stated value, the key of a default, or the formula of a derived one.
    pub path: String,
    pub origin: Origin,
}

impl Field<'_> {
    pub fn new(origin: Origin, path: impl Into<String>, value: impl Into<Value>) -> Self {
        Self {
            value: Cow::Owned(value.into()),
            path: path.into(),
            origin,
        }
    }

    pub fn into_owned(self) -> Field<'static> {
        Field::new(self.origin, self.path, self.value.into_owned())
    }

    /// Whether this is that value, however a number is written.
    pub fn holds(&self, value: &Value) -> bool {
        match (self.value.as_f64(), value.as_f64()) {
            (Some(a), Some(b)) => a == b,
            _ => *self.value == *value,
        }
    }

    /// An error of the form "`path` `complaint`".
    pub fn error(&self, complaint: impl Display) -> Error {
        let default = match self.origin {
            Origin::Default => "the model's default ",
            _ => "",
        };
        let message = format_args!("{default}{} {complaint}", self.path);
        Error::new(ErrorKind::BadValue, message)
    }

    pub fn must_be(&self, rule: impl Display) -> Error {
        let got = quote(&self.value);
        self.error(format_args!("must be {rule}, got {got}"))
    }

    pub fn positive(&self) -> Result<f64> {
        let number = self.value.as_f64().filter(|&x| x > 0.0);
        number.ok_or_else(|| self.must_be("a finite number above 0"))
    }

    pub fn non_negative(&self) -> Result<f64> {
        let number = self.value.as_f64().filter(|&x| x >= 0.0);
        number.ok_or_else(|| self.must_be("a finite number of at least 0"))
    }

    pub fn whole(&self, min: usize, max: usize) -> Result<usize> {
        let allowed = |x: &f64| x.fract() == 0.0 && (min as f64..=max as f64).contains(x);
        let number = self.value.as_f64().filter(allowed).map(|x| x as usize);
        number.ok_or_else(|| {
            let is_limit =
                matches!(max, MAX_HEAD_DIM | MAX_LAYERS) && self.value.as_f64() > Some(max as f64);
            let error = self.must_be(format_args!("a whole number from {min} to {max}"));
            match is_limit {
                true => error.with_kind(ErrorKind::Limit),
                false => error,
            }
        })
    }

    /// A size or length.
    pub fn count(&self) -> Result<usize> {
        self.whole(1, MAX_WHOLE as usize)
    }

    pub fn boolean(&self) -> Result<bool> {
        let flag = self.value.as_bool();
        flag.ok_or_else(|| self.must_be("true or false"))
    }

    /// A switch that Python tests for truth, and that files also write as a number.
    pub fn flag(&self) -> Result<bool> {
        let flag = self.value.as_bool();
        flag.map_or_else(|| Ok(self.non_negative()? != 0.0), Ok)
    }

    pub fn text(&self) -> Result<&str> {
        self.value.as_str().ok_or_else(|| self.must_be("a string"))
    }

    /// One of the variants of an enum.
    pub fn variant<T: DeserializeOwned>(&self) -> Result<T> {
        let name = Value::from(printable(self.text()?));
        T::deserialize(name).map_err(|error| self.error(format_args!("is an {error}")))
    }

    /// Reads each item of a list of at most `max_len`.
    pub fn list<T>(&self, max_len: usize, read: impl Fn(Field) -> Result<T>) -> Result<Vec<T>> {
        let items = self
            .value
            .as_array()
            .ok_or_else(|| self.must_be("a list"))?;
        if items.len() > max_len {
            let got = items.len();
            let rule = format_args!("may have at most {max_len} entries, got {got}");
            return Err(self.error(rule).with_kind(ErrorKind::Limit));
        }
        let item = |(index, value)| Field {
            value: Cow::Borrowed(value),
            path: format!("{}[{index}]", self.path),
            origin: self.origin,
        };
        items.iter().enumerate().map(item).map(read).collect()
    }
}
