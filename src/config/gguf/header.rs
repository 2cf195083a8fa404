//! The bytes of one GGUF file: the few keys and tensors that concern the rotation.
//!
//! Candle's reader and the GGUF crates either reject a whole file over one tensor of a type that
//! they lack, or allocate by the counts in the file. This one skips whatever it does not need.

use std::collections::BTreeMap;
use std::io::{BufReader, Read, Seek, SeekFrom};

use half::{bf16, f16};
use serde_json::{Map, Value};

use crate::config::value::{number, printable};
use crate::error::{Error, Result, bail};

const MAGIC: &[u8; 4] = b"GGUF";

/// The largest vocabularies take about 16 MiB.
const MAX_HEADER_BYTES: u64 = 256 << 20;
const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 20;
/// The format's own limit on a key, which is used for tensor names and kept strings too.
const MAX_TEXT_BYTES: u64 = (1 << 16) - 1;
/// What the keys and values that are kept may take in the file.
const MAX_KEPT_BYTES: u64 = 1 << 20;
const MAX_NESTING: usize = 8;
const MAX_RANK: u64 = 8;
const MAX_FACTORS: u64 = 8192;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

pub(super) const FREQUENCY_FACTORS: &str = "rope_freqs.weight";
pub(super) const SHORT_FACTORS: &str = "rope_factors_short.weight";
pub(super) const LONG_FACTORS: &str = "rope_factors_long.weight";
const FACTOR_TENSORS: [&str; 3] = [FREQUENCY_FACTORS, SHORT_FACTORS, LONG_FACTORS];

#[derive(Debug, Default, PartialEq)]
pub(super) struct Header {
    pub keys: Map<String, Value>,
    /// Each factor tensor, as a list of numbers.
    pub factors: BTreeMap<&'static str, Value>,
    /// Whether it also holds a vision tower, as only Ollama's files do.
    pub has_vision_tensors: bool,
}

impl Header {
    /// Reads from the start of `file`, and puts its position back.
    pub fn read(file: &mut (impl Read + Seek)) -> Result<Self> {
        let position = file.stream_position()?;
        let header = Bytes::new(&mut *file).and_then(|mut bytes| bytes.header());
        file.seek(SeekFrom::Start(position))?;
        header
    }
}

/// Whether a key can matter to the rotation. Its architecture may not be known yet.
fn is_wanted(key: &str) -> bool {
    const WORDS: [&str; 8] = [
        "rope",
        "attention.",
        "_count",
        "_length",
        "layer",
        "interval",
        "mm.",
        "hyper_connection.",
    ];
    match key.split_once('.') {
        Some(("general", name)) => matches!(name, "architecture" | "alignment" | "type"),
        Some(("split", _)) => true,
        Some(("tokenizer" | "quantize", _)) | None => false,
        Some((_, name)) => WORDS.iter().any(|word| name.contains(word)),
    }
}

struct TensorInfo {
    name: String,
    elements: u64,
    dtype: u32,
    offset: u64,
}

impl TensorInfo {
    /// The size of an element of f32, f16 or bf16.
    fn float_size(&self) -> Option<u64> {
        match self.dtype {
            0 => Some(4),
            1 | 30 => Some(2),
            _ => None,
        }
    }

    /// How far into the data it reaches at least. No quantization has less than a bit per element.
    fn least_end(&self) -> u64 {
        let size = self.float_size();
        let bytes = size.map_or(self.elements / 8, |size| self.elements.saturating_mul(size));
        self.offset.saturating_add(bytes)
    }
}

/// A cursor that checks every length against what is left before it reads or allocates.
struct Bytes<R> {
    file: BufReader<R>,
    position: u64,
    file_len: u64,
    /// Version 1 has 32-bit lengths, and later ones have 64-bit lengths.
    length_size: u64,
}

impl<R: Read + Seek> Bytes<R> {
    fn new(mut file: R) -> Result<Self> {
        let file_len = file.seek(SeekFrom::End(0))?;
        file.rewind()?;
        Ok(Self {
            file: BufReader::with_capacity(64 << 10, file),
            position: 0,
            file_len,
            length_size: 8,
        })
    }

    fn header(&mut self) -> Result<Header> {
        let magic = self.array::<4>()?;
        if magic != *MAGIC {
            let got = magic.escape_ascii();
            bail!("a GGUF file must start with \"GGUF\", got \"{got}\"")
        }
        self.length_size = match self.u32()? {
            1 => 4,
            2 | 3 => 8,
            swapped if swapped.swap_bytes() <= 3 && swapped != 0 => {
                bail!("a GGUF file must be little-endian, got a big-endian one")
            }
            version => bail!("the GGUF version must be 1, 2 or 3, got {version}"),
        };
        let tensor_count = self.count("the number of tensors", MAX_TENSORS)?;
        let key_count = self.count("the number of keys", MAX_KEYS)?;
        let keys = self.keys(key_count)?;
        self.tensors(tensor_count, keys)
    }

    fn keys(&mut self, count: u64) -> Result<Map<String, Value>> {
        let (mut keys, mut kept_bytes) = (Map::new(), 0);
        for _ in 0..count {
            let start = self.position;
            let key = self.text("the length of a key")?;
            let name = printable(&key);
            let in_key = |error: Error| error.after(format_args!("{name}:"));
            let kind = self.u32().map_err(in_key)?;
            let value_start = self.position;
            self.skip_value(kind, 0).map_err(in_key)?;
            if !is_wanted(&key) {
                continue;
            }
            kept_bytes += self.position - start;
            if kept_bytes > MAX_KEPT_BYTES {
                bail!(
                    Limit: "the keys that describe the model may take {MAX_KEPT_BYTES} bytes, got \
                     {kept_bytes} at {name}"
                )
            }
            self.seek(value_start)?;
            let value = self.value(kind, 0).map_err(in_key)?;
            if keys.get(&key).is_some_and(|earlier| *earlier != value) {
                bail!("{name} must have one value, got two that differ")
            }
            keys.insert(key, value);
        }
        Ok(keys)
    }

    fn tensors(&mut self, count: u64, keys: Map<String, Value>) -> Result<Header> {
        let (alignment, mut has_vision_tensors) = (alignment(&keys)?, false);
        let (mut wanted, mut data_len) = (BTreeMap::new(), 0);
        for _ in 0..count {
            let tensor = self.tensor_info()?;
            has_vision_tensors |= matches!(tensor.name.split_once('.'), Some(("v" | "mm", _)));
            data_len = data_len.max(tensor.least_end());
            if let Some(name) = FACTOR_TENSORS.into_iter().find(|&name| name == tensor.name)
                && wanted.insert(name, tensor).is_some()
            {
                bail!("the file must hold one {name}, got two")
            }
        }
        let data_start = self.position.next_multiple_of(alignment);
        if data_len > 0 {
            self.check_within_file(data_start.saturating_add(data_len))?;
        }
        let read = |(name, tensor)| Ok((name, self.floats(&tensor, data_start)?));
        let factors = wanted.into_iter().map(read).collect::<Result<_>>()?;
        Ok(Header {
            keys,
            factors,
            has_vision_tensors,
        })
    }

    fn tensor_info(&mut self) -> Result<TensorInfo> {
        let name = self.text("the length of a tensor's name")?;
        let rank = u64::from(self.u32()?);
        if rank > MAX_RANK {
            let name = printable(&name);
            bail!(Limit: "the tensor {name} may have at most {MAX_RANK} dimensions, got {rank}")
        }
        let mut elements = 1u64;
        for _ in 0..rank {
            elements = elements.saturating_mul(self.length()?);
        }
        Ok(TensorInfo {
            name,
            elements,
            dtype: self.u32()?,
            offset: u64::from_le_bytes(self.array()?),
        })
    }

    fn floats(&mut self, tensor: &TensorInfo, data_start: u64) -> Result<Value> {
        let TensorInfo {
            name,
            elements,
            dtype,
            offset,
        } = tensor;
        let Some(size) = tensor.float_size() else {
            bail!("{name} must be f32, f16 or bf16, got GGML type {dtype}")
        };
        if !(1..=MAX_FACTORS).contains(elements) {
            bail!("{name} must have from 1 to {MAX_FACTORS} entries, got {elements}")
        }
        self.seek(data_start + offset)?;
        let mut bytes = vec![0; (elements * size) as usize];
        self.file.read_exact(&mut bytes)?;
        self.position += elements * size;
        let float = |bytes: &[u8]| match (dtype, bytes) {
            (1, &[a, b]) => f16::from_le_bytes([a, b]).to_f64(),
            (_, &[a, b]) => bf16::from_le_bytes([a, b]).to_f64(),
            _ => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]).into(),
        };
        Ok(bytes.chunks(size as usize).map(float).map(number).collect())
    }

    /// Reads a value that [`Self::skip_value`] has measured.
    fn value(&mut self, kind: u32, depth: usize) -> Result<Value> {
        Ok(match kind {
            0 => u8::from_le_bytes(self.array()?).into(),
            1 => i8::from_le_bytes(self.array()?).into(),
            2 => u16::from_le_bytes(self.array()?).into(),
            3 => i16::from_le_bytes(self.array()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.array()?).into(),
            6 => number(as_written(f32::from_le_bytes(self.array()?))),
            7 => (self.array()? != [0]).into(),
            STRING => self.text("the length of a string")?.into(),
            ARRAY => {
                let (kind, len) = self.array_start(depth)?;
                let items = (0..len).map(|_| self.value(kind, depth + 1));
                items.collect::<Result<_>>()?
            }
            10 => u64::from_le_bytes(self.array()?).into(),
            11 => i64::from_le_bytes(self.array()?).into(),
            _ => number(f64::from_le_bytes(self.array()?)),
        })
    }

    fn skip_value(&mut self, kind: u32, depth: usize) -> Result<()> {
        let bytes = match kind {
            STRING => self.length()?,
            ARRAY => match self.array_start(depth)? {
                (kind @ (STRING | ARRAY), len) => {
                    return (0..len).try_for_each(|_| self.skip_value(kind, depth + 1));
                }
                (kind, len) => len * self.least_size(kind)?,
            },
            _ => self.least_size(kind)?,
        };
        self.check_room(bytes)?;
        self.seek(self.position + bytes)
    }

    /// The type and number of an array's items, for all of which there is room.
    fn array_start(&mut self, depth: usize) -> Result<(u32, u64)> {
        if depth == MAX_NESTING {
            bail!(Limit: "arrays may be nested {MAX_NESTING} deep, got more")
        }
        let (kind, len) = (self.u32()?, self.length()?);
        self.check_room(len.saturating_mul(self.least_size(kind)?))?;
        Ok((kind, len))
    }

    fn least_size(&self, kind: u32) -> Result<u64> {
        Ok(match kind {
            0 | 1 | 7 => 1,
            2 | 3 => 2,
            4..=6 => 4,
            10..=12 => 8,
            STRING => self.length_size,
            ARRAY => 4 + self.length_size,
            _ => bail!("the type of a GGUF value must be from 0 to 12, got {kind}"),
        })
    }

    fn text(&mut self, what: &str) -> Result<String> {
        let len = self.count(what, MAX_TEXT_BYTES)?;
        let mut bytes = vec![0; len as usize];
        self.fill(&mut bytes)?;
        // Some writers end their strings with a zero.
        Ok(String::from_utf8_lossy(&bytes)
            .trim_end_matches('\0')
            .into())
    }

    fn count(&mut self, what: &str, max: u64) -> Result<u64> {
        match self.length()? {
            count if count <= max => Ok(count),
            count => bail!(Limit: "{what} in a GGUF file may be at most {max}, got {count}"),
        }
    }

    fn length(&mut self) -> Result<u64> {
        match self.length_size {
            4 => self.u32().map(u64::from),
            _ => self.array().map(u64::from_le_bytes),
        }
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_le_bytes)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.check_room(bytes.len() as u64)?;
        self.position += bytes.len() as u64;
        Ok(self.file.read_exact(bytes)?)
    }

    fn seek(&mut self, position: u64) -> Result<()> {
        // A relative seek keeps the buffer, so skipping a token costs no system call.
        let distance = position.wrapping_sub(self.position) as i64;
        self.position = position;
        Ok(self.file.seek_relative(distance)?)
    }

    /// Fails unless the header has room for so many more bytes.
    fn check_room(&self, bytes: u64) -> Result<()> {
        let end = self.position.saturating_add(bytes);
        self.check_within_file(end)?;
        if end > MAX_HEADER_BYTES {
            bail!(Limit: "a GGUF header may take {MAX_HEADER_BYTES} bytes, got one of at least {end}")
        }
        Ok(())
    }

    fn check_within_file(&self, end: u64) -> Result<()> {
        let got = self.file_len;
        if end > got {
            bail!("the GGUF file is truncated or damaged: it needs at least {end} bytes, got {got}")
        }
        Ok(())
    }
}

fn alignment(keys: &Map<String, Value>) -> Result<u64> {
    let Some(value) = keys.get("general.alignment") else {
        return Ok(32);
    };
    match value.as_u64() {
        Some(alignment) if alignment.is_power_of_two() && alignment <= 1 << 31 => Ok(alignment),
        _ => {
            let got = printable(&value.to_string());
            bail!("general.alignment must be a power of two up to 2^31, got {got}")
        }
    }
}

/// The decimal that an f32 was made from, such as 0.0707 for 0.07069999724626541.
fn as_written(x: f32) -> f64 {
    x.to_string().parse().unwrap_or(x.into())
}
