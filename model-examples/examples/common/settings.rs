//! A checkpoint's JSON files, read as Python writes them.

use anyhow::{Context, Result, bail, ensure};
use candle_rope::{ConfigReader, RopeConfig};
use jiter::serde::JiterDeserializer;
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
    /// `origin` goes before each key in errors.
    pub fn new(origin: &str, values: Map<String, Value>) -> Self {
        let origin = origin.to_owned();
        Self { origin, values }
    }

    /// Parses a config.json once, into its keys and its rotation.
    pub fn of_config(json: &str, reader: &ConfigReader) -> Result<(Self, RopeConfig)> {
        let (values, rope) = reader.parse(json).context("config.json")?;
        Ok((Self::new("config.json: ", values), rope))
    }

    /// Parses one of the other files.
    pub fn parse(file_name: &str, text: &str) -> Result<Self> {
        // transformers writes a length with no limit as 10^30, which jiter refuses, or as Infinity,
        // which serde_json refuses.
        let mut python = JiterDeserializer::new(text.as_bytes()).with_allow_inf_nan();
        let values = serde_json::from_str(text)
            .or_else(|error| Map::deserialize(&mut python).map_err(|_| error))
            .with_context(|| format!("{file_name} is not a JSON object"))?;
        Ok(Self::new(&format!("{file_name}: "), values))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        // `8192.0` must serve as a size.
        let whole = value
            .as_f64()
            .filter(|&number| number as i32 as f64 == number);
        let whole = whole.map(|number| Value::from(number as i32));
        Option::deserialize(whole.as_ref().unwrap_or(value)).with_context(|| self.name(key))
    }

    /// Whether the key is there and null, which in some models switches off its default.
    pub fn is_null(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(Value::is_null)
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

    /// The one of `supported` that `key` holds, or the first if it is missing.
    pub fn one_of<'a>(&self, key: &str, supported: &[&'a str]) -> Result<&'a str> {
        let value: String = self.get(key)?.unwrap_or(supported[0].to_owned());
        let found = supported.iter().find(|&&name| name == value);
        found.copied().with_context(|| {
            let (name, supported) = (self.name(key), supported.join(" or "));
            format!("{name} must be {supported} in this example, got {value:?}")
        })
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
