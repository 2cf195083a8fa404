//! Writes GGUF files byte by byte, so that a test can also write bad ones.

use std::collections::BTreeMap;
use std::io::Cursor;

use candle_rope::{ConfigReader, Result, RopeConfig};
use serde_json::{Value, json};

pub const F32: u32 = 0;

#[derive(Clone, Default)]
pub struct Gguf {
    /// Each value's type and bytes.
    pub keys: BTreeMap<String, Vec<u8>>,
    /// Each tensor's name, number of elements, type and bytes.
    pub tensors: Vec<(String, u64, u32, Vec<u8>)>,
}

impl Gguf {
    /// A model of 12 layers with heads of 8 channels, and then `keys`, of which a null is removed.
    pub fn new(architecture: &str, keys: Value) -> Self {
        let usual = json!({"block_count": 12, "embedding_length": 16, "attention.head_count": 2,
            "context_length": 4096});
        let mut gguf = Self::default().with("general.architecture", json!(architecture));
        for (key, value) in [usual, keys]
            .iter()
            .flat_map(|keys| keys.as_object().unwrap())
        {
            gguf = gguf.with(&format!("{architecture}.{key}"), value.clone());
        }
        gguf
    }

    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.keys.remove(key);
        if !value.is_null() {
            let (kind, bytes) = encode(&value);
            self.keys
                .insert(key.into(), [&kind.to_le_bytes(), &bytes[..]].concat());
        }
        self
    }

    pub fn with_factors(mut self, name: &str, factors: &[f32]) -> Self {
        let bytes = factors.iter().flat_map(|x| x.to_le_bytes()).collect();
        (self.tensors).push((format!("{name}.weight"), factors.len() as u64, F32, bytes));
        self
    }

    pub fn part(self, number: usize, count: usize) -> Self {
        self.with("split.no", json!(number - 1))
            .with("split.count", json!(count))
    }

    pub fn bytes(&self) -> Vec<u8> {
        let counts = [self.tensors.len(), self.keys.len()].map(|n| (n as u64).to_le_bytes());
        let mut bytes = [b"GGUF\x03\0\0\0", &counts[0], &counts[1]]
            .map(|x| &x[..])
            .concat();
        for (key, value) in &self.keys {
            bytes.extend([&text(key), &value[..]].concat());
        }
        let mut data = Vec::new();
        for (name, elements, dtype, content) in &self.tensors {
            data.resize(data.len().next_multiple_of(32), 0);
            bytes.extend(text(name));
            bytes.extend(1u32.to_le_bytes());
            bytes.extend(elements.to_le_bytes());
            bytes.extend(dtype.to_le_bytes());
            bytes.extend((data.len() as u64).to_le_bytes());
            data.extend(content);
        }
        if !data.is_empty() {
            bytes.resize(bytes.len().next_multiple_of(32), 0);
        }
        [bytes, data].concat()
    }

    pub fn read(&self) -> Result<RopeConfig> {
        RopeConfig::from_gguf(Cursor::new(self.bytes()))
    }

    pub fn read_with(&self, reader: ConfigReader) -> Result<RopeConfig> {
        reader.read_gguf(Cursor::new(self.bytes()))
    }
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let items: Vec<_> = items.iter().map(encode).collect();
            let mut bytes = items[0].0.to_le_bytes().to_vec();
            bytes.extend((items.len() as u64).to_le_bytes());
            bytes.extend(items.into_iter().flat_map(|(_, item)| item));
            (9, bytes)
        }
        _ => match value.as_i64() {
            Some(whole) => (5, (whole as i32).to_le_bytes().into()),
            None => (6, (value.as_f64().unwrap() as f32).to_le_bytes().into()),
        },
    }
}
