//! A model's metadata and factor tensors, from one file or from the parts of a split one.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Seek};

use serde_json::Value;

use super::header::Header;
use crate::config::field::Field;
use crate::config::usage::Usage;
use crate::config::value::{printable, quote};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::models::gguf::{Spellings, without_settings};
use crate::setting::Origin;

const ARCHITECTURE: &str = "general.architecture";

#[derive(Debug)]
pub struct GgufFile {
    /// The keys of the first part, and the factor tensors of all that were given.
    header: Header,
    pub(super) part_count: usize,
    /// The first part that was not given, counted from 1 as in the files' names.
    pub(super) missing_part: Option<usize>,
}

impl GgufFile {
    pub fn read<R: Read + Seek>(parts: impl IntoIterator<Item = R>) -> Result<Self> {
        let (mut merged, mut numbers, mut part_count) = (Header::default(), BTreeSet::new(), None);
        let mut holders = BTreeMap::new();
        let parts = parts.into_iter();
        let is_alone = parts.size_hint().1 == Some(1);
        for (index, mut part) in parts.enumerate() {
            let in_part = |error: Error| match is_alone {
                true => error,
                false => error.after(format_args!("in file {} of those given,", index + 1)),
            };
            let header = Header::read(&mut part).map_err(in_part)?;
            let (number, count) = place_in_split(&header).map_err(in_part)?;
            if !numbers.insert(number) || *part_count.get_or_insert(count) != count {
                bail!(
                    "the GGUF files must be different parts of one model, got a stray part {number} of {count}"
                )
            }
            for (name, factors) in header.factors {
                let holder = *holders.entry(name).or_insert(number);
                if merged
                    .factors
                    .entry(name)
                    .or_insert_with(|| factors.clone())
                    != &factors
                {
                    bail!(
                        "{name} must be the same in every part that has it, got different ones in parts {holder} and {number}"
                    )
                }
            }
            merged.has_vision_tensors |= header.has_vision_tensors;
            if number == 1 {
                merged.keys = header.keys;
            }
        }
        let Some(part_count) = part_count else {
            bail!("there must be at least one GGUF file to read, got none")
        };
        if !numbers.contains(&1) {
            bail!(
                "only the first part of a split GGUF model has its metadata: pass the file whose \
                 name ends in -00001-of-{part_count:05}.gguf"
            )
        }
        Ok(Self {
            header: merged,
            part_count,
            missing_part: (1..=part_count).find(|number| !numbers.contains(number)),
        })
    }

    /// Fails on the kinds of file that hold weights alone.
    pub(super) fn architecture(&self) -> Result<Field<'_>> {
        let Some(architecture) = field(&self.header, ARCHITECTURE) else {
            return Err(holds_no_rotation(format_args!("{ARCHITECTURE} is missing")));
        };
        let (name, shown) = (architecture.text()?, quote(&architecture.value));
        if let Some(what) = without_settings(name) {
            return Err(holds_no_rotation(format_args!(
                "{ARCHITECTURE} {shown} is {what}"
            )));
        }
        if field(&self.header, "general.type").is_some_and(|kind| *kind.value == "adapter") {
            bail!(
                UnknownModel: "general.type is \"adapter\", and an adapter's file does not state a rotation: pass \
                 the GGUF file of its base model, or that model's config.json"
            )
        }
        let is_own = |key: &String| {
            key.strip_prefix(name)
                .is_some_and(|rest| rest.starts_with('.'))
        };
        if !self.header.keys.keys().any(is_own) {
            return Err(holds_no_rotation(format_args!(
                "{ARCHITECTURE} {shown} comes with no sizes"
            )));
        }
        Ok(architecture)
    }

    pub(super) fn has_vision_tensors(&self) -> bool {
        self.header.has_vision_tensors
    }

    pub(super) fn tensor(&self, name: &str) -> Option<Field<'_>> {
        Some(stated(name, self.header.factors.get(name)?))
    }

    /// Every key and tensor with "rope" in its name, whatever architecture it is filed under,
    /// but for those of other towers.
    pub(super) fn rope_fields(&self) -> impl Iterator<Item = Field<'_>> {
        let keys = self.header.keys.iter();
        let keys = keys.filter(|(key, _)| {
            key.contains("rope") && !key.contains(".vision.") && !key.contains(".audio.")
        });
        let tensors = self.header.factors.iter();
        (keys.map(|(key, value)| stated(key, value)))
            .chain(tensors.map(|(name, value)| stated(name, value)))
    }
}

/// The keys of a file's own architecture, by what follows its name.
pub(super) struct Metadata<'a, 'u> {
    pub file: &'a GgufFile,
    pub prefix: &'u str,
    pub spellings: Spellings,
    pub usage: &'u Usage,
}

impl<'a> Metadata<'a, '_> {
    /// The value under llama.cpp's key, or else under Ollama's.
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        let others = self.spellings.iter().filter(|(usual, _)| *usual == key);
        let names = std::iter::once(key).chain(others.map(|(_, other)| *other));
        let mut stated =
            names.filter_map(|name| field(&self.file.header, &format!("{}.{name}", self.prefix)));
        let first = stated.next()?;
        for other in stated {
            self.usage.confirm(
                &other,
                &first.value,
                format_args!("{} takes precedence", first.path),
            );
        }
        Some(first)
    }

    /// A value that the front end uses itself, and does not pass on.
    pub fn take(&self, key: &str) -> Option<Field<'a>> {
        self.get(key).inspect(|field| self.usage.mark_used(field))
    }

    pub fn require(&self, key: &str) -> Result<Field<'a>> {
        self.take(key).ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> Error {
        let prefix = printable(self.prefix);
        Error::new(ErrorKind::BadValue, format!("{prefix}.{key} is missing"))
    }

    /// A factor, unless it is 1 and so changes nothing.
    pub fn other_than_one(&self, key: &str) -> Option<Field<'a>> {
        self.other_than(1, key)
    }

    /// A value for which the format lets 0 stand for none.
    pub fn nonzero(&self, key: &str) -> Option<Field<'a>> {
        self.other_than(0, key)
    }

    pub fn other_than(&self, neutral: i32, key: &str) -> Option<Field<'a>> {
        let field = self.get(key)?;
        let is_neutral = field.holds(&neutral.into());
        if is_neutral {
            self.usage.mark_used(&field);
        }
        (!is_neutral).then_some(field)
    }
}

fn holds_no_rotation(evidence: std::fmt::Arguments) -> Error {
    Error::new(
        ErrorKind::UnknownModel,
        format!(
            "{evidence}, so this GGUF file holds weights but does not state their rotation: pass the model's config.json"
        ),
    )
}

/// The number of this part, counted from 1, and the number of parts.
fn place_in_split(header: &Header) -> Result<(usize, usize)> {
    let whole = |key, max| field(header, key).map_or(Ok(0), |field| field.whole(0, max));
    let count = whole("split.count", u16::MAX.into())?.max(1);
    Ok((whole("split.no", count - 1)? + 1, count))
}

fn field<'a>(header: &'a Header, key: &str) -> Option<Field<'a>> {
    Some(stated(key, header.keys.get(key)?))
}

fn stated<'a>(name: &str, value: &'a Value) -> Field<'a> {
    Field {
        value: Cow::Borrowed(value),
        path: printable(name),
        origin: Origin::File,
    }
}
