//! JSON as Python writes it.

use jiter::{Jiter, JiterError, Peek};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::limits::{MAX_BYTES, MAX_COLLECTIONS, MAX_CONFLICTS, MAX_DEPTH, MAX_VALUES};
use super::value::{MAX_WHOLE, Object, normalize_numbers, number, printable, quote};
use crate::error::{Error, ErrorKind, Result, bail};

#[derive(Debug)]
pub struct Document {
    pub root: Object,
    /// The paths of keys that are given twice with different values. As in Python, the last wins.
    pub conflicts: Vec<String>,
}

impl Document {
    pub fn parse(json: &[u8]) -> Result<Self> {
        if json.starts_with(b"GGUF") {
            bail!("a config must be JSON, got a GGUF file: read it with RopeConfig::from_gguf")
        }
        if json.len() > MAX_BYTES {
            let (limit, got) = (MAX_BYTES >> 20, json.len());
            bail!(Limit: "a config may be at most {limit} MiB, got {got} bytes or more")
        }
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        if let Err(error) = std::str::from_utf8(json) {
            bail!("a config must be saved as UTF-8: {error}")
        }
        let mut builder = Builder {
            jiter: Jiter::new(json).with_allow_inf_nan(),
            values: 0,
            collections: 0,
            path: Vec::new(),
            conflicts: Vec::new(),
        };
        match builder.document() {
            Ok(Value::Object(root)) => Ok(Self {
                root,
                conflicts: builder.conflicts,
            }),
            Ok(other) => bail!("a config must be a JSON object, got {}", quote(&other)),
            Err(Failure::Syntax(error)) => {
                bail!("invalid JSON: {}", error.description(&builder.jiter))
            }
            Err(Failure::Limit(limit, what)) => {
                let position = builder.jiter.current_position();
                bail!(Limit: "a config may have at most {limit} {what}, got more at {position}")
            }
        }
    }

    pub fn from_value(value: &Value) -> Result<Self> {
        if is_deeper_than(MAX_DEPTH, value) {
            bail!(Limit: "a config may have at most {MAX_DEPTH} levels of nesting, got more")
        }
        let Some(mut root) = value.as_object().cloned() else {
            bail!("a config must be a JSON object, got {}", quote(value))
        };
        root.values_mut().for_each(normalize_numbers);
        let conflicts = Vec::new();
        Ok(Self { root, conflicts })
    }

    /// The document as a type of the caller's.
    pub fn deserialize<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&self.root).map_err(|error| {
            let name = std::any::type_name::<T>();
            let message = format_args!("the config is not a {name}: {error}");
            Error::new(ErrorKind::BadValue, message)
        })
    }
}

fn is_deeper_than(levels: usize, value: &Value) -> bool {
    let is_too_deep = |inner| is_deeper_than(levels - 1, inner);
    match value {
        Value::Array(items) => levels == 0 || items.iter().any(is_too_deep),
        Value::Object(object) => levels == 0 || object.values().any(is_too_deep),
        _ => false,
    }
}

enum Failure {
    Syntax(JiterError),
    Limit(usize, &'static str),
}

impl From<JiterError> for Failure {
    fn from(error: JiterError) -> Self {
        Self::Syntax(error)
    }
}

/// Builds values from the parser's events, as its own tree refuses integers beyond `i64`.
struct Builder<'a> {
    jiter: Jiter<'a>,
    values: usize,
    collections: usize,
    path: Vec<String>,
    conflicts: Vec<String>,
}

impl Builder<'_> {
    fn document(&mut self) -> std::result::Result<Value, Failure> {
        let first = self.jiter.peek()?;
        let value = self.value(first, 0)?;
        self.jiter.finish()?;
        Ok(value)
    }

    fn value(&mut self, peek: Peek, depth: usize) -> std::result::Result<Value, Failure> {
        self.values += 1;
        self.collections += usize::from(matches!(peek, Peek::Array | Peek::Object));
        Ok(match peek {
            _ if self.values > MAX_VALUES => return Err(Failure::Limit(MAX_VALUES, "values")),
            _ if self.collections > MAX_COLLECTIONS => {
                return Err(Failure::Limit(MAX_COLLECTIONS, "lists and objects"));
            }
            Peek::Array | Peek::Object if depth == MAX_DEPTH => {
                return Err(Failure::Limit(MAX_DEPTH, "levels of nesting"));
            }
            Peek::Array => self.array(depth + 1)?,
            Peek::Object => self.object(depth + 1)?,
            Peek::Null => self.jiter.known_null().map(|()| Value::Null)?,
            Peek::True | Peek::False => self.jiter.known_bool(peek)?.into(),
            Peek::String => self.jiter.known_str()?.into(),
            _ => self.number(peek)?,
        })
    }

    /// The caller's own config may hold a whole number that an `f64` would round, such as a seed.
    fn number(&mut self, peek: Peek) -> std::result::Result<Value, Failure> {
        let start = self.jiter.current_index();
        let rounded = self.jiter.known_float(peek)?;
        let digits = self.jiter.slice_to_current(start);
        let exact = (rounded.abs() >= MAX_WHOLE).then(|| serde_json::from_slice::<Value>(digits));
        let exact = exact
            .and_then(|exact| exact.ok())
            .filter(|exact| !exact.is_f64());
        Ok(exact.unwrap_or_else(|| number(rounded)))
    }

    fn array(&mut self, depth: usize) -> std::result::Result<Value, Failure> {
        let mut items = Vec::new();
        let mut next = self.jiter.known_array()?;
        while let Some(peek) = next {
            items.push(self.value(peek, depth)?);
            next = self.jiter.array_step()?;
        }
        Ok(items.into())
    }

    fn object(&mut self, depth: usize) -> std::result::Result<Value, Failure> {
        let mut object = Object::new();
        let mut next = self.jiter.known_object()?.map(str::to_owned);
        while let Some(key) = next {
            self.path.push(printable(&key));
            let peek = self.jiter.peek()?;
            let value = self.value(peek, depth)?;
            if object.get(&key).is_some_and(|earlier| *earlier != value) {
                if self.conflicts.len() == MAX_CONFLICTS {
                    return Err(Failure::Limit(MAX_CONFLICTS, "repeated keys"));
                }
                self.conflicts.push(self.path.join("."));
            }
            self.path.pop();
            object.insert(key, value);
            next = self.jiter.next_key()?.map(str::to_owned);
        }
        Ok(object.into())
    }
}

/// Parses an object from the table of families, all of which the tests load.
pub fn literal(json: &str) -> Result<Object> {
    Ok(Document::parse(json.as_bytes())?.root)
}
