//! A checkpoint's JSON files, read as Python writes them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiter::JsonValue;
use serde::de::{Deserialize, DeserializeOwned};
use serde_json::{Map, Value};

/// Far above any model's width or vocabulary, and small enough that products cannot overflow.
const MAX_SIZE: usize = 1 << 20;

/// A JSON object whose errors name the file and the key. A null counts as absent.
#[derive(Clone, Default)]
pub struct Settings {
    origin: String,
    values: Map<String, Value>,
}

impl Settings {
    pub fn parse(file_name: &str, text: &str) -> Result<Self> {
        let bytes = text.as_bytes();
        let allow_infinity_and_nan = true;
        let json = match JsonValue::parse(bytes, allow_infinity_and_nan) {
            Ok(json) => to_serde(&json),
            // transformers writes 10^30 for a `model_max_length` that has no limit.
            Err(_) => serde_json::from_str(text)
                .map_err(|error| anyhow!("{file_name} is not JSON: {error}"))?,
        };
        match json {
            Value::Object(values) => Ok(Self {
                origin: format!("{file_name}: "),
                values,
            }),
            other => bail!("{file_name} must hold a JSON object, got {other:.40}"),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        Option::deserialize(value).with_context(|| self.name(key))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?
            .with_context(|| format!("{} is missing", self.name(key)))
    }

    /// A width or a count, which is required unless it has a `default`.
    pub fn size(&self, key: &str, default: impl Into<Option<usize>>) -> Result<usize> {
        let size = match default.into() {
            Some(default) => self.get(key)?.unwrap_or(default),
            None => self.require(key)?,
        };
        ensure!(
            (1..=MAX_SIZE).contains(&size),
            "{} must be from 1 to {MAX_SIZE}, got {size}",
            self.name(key)
        );
        Ok(size)
    }

    /// Refuses any value of `key` but the one that the example implements.
    pub fn expect(&self, key: &str, supported: impl Into<Value>) -> Result<()> {
        let supported = supported.into();
        match self.get::<Value>(key)? {
            Some(value) if value != supported => {
                bail!(
                    "{} must be {supported} in this example, got {value}",
                    self.name(key)
                )
            }
            _ => Ok(()),
        }
    }

    /// The object under `key`.
    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let origin = format!("{}.", self.name(key));
        Ok(self.get(key)?.map(|values| Self { origin, values }))
    }

    /// How errors refer to `key`.
    pub fn name(&self, key: &str) -> String {
        format!("{}{key}", self.origin)
    }
}

fn to_serde(json: &JsonValue) -> Value {
    match json {
        JsonValue::Null => Value::Null,
        JsonValue::Bool(flag) => Value::from(*flag),
        JsonValue::Int(number) => Value::from(*number),
        // `8192.0` must serve as a size.
        JsonValue::Float(number) if *number as i32 as f64 == *number => Value::from(*number as i32),
        JsonValue::Float(number) if number.is_finite() => Value::from(*number),
        // As text, Infinity and NaN are an error only in a key that is read.
        JsonValue::Float(number) => Value::from(number.to_string()),
        JsonValue::Str(text) => Value::from(text.as_ref()),
        JsonValue::Array(items) => items.iter().map(to_serde).collect(),
        JsonValue::Object(entries) => entries
            .iter()
            .map(|(key, value)| (key.as_ref(), to_serde(value)))
            .collect(),
    }
}
