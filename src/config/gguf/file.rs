//! A model's metadata and factor tensors, from one file or from the parts of a split one.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::io::{Read, Seek};

use candle_core::{Error, Result, bail};
use serde_json::Value;

use super::header::Header;
use crate::config::field::Field;
use crate::config::report::Origin;
use crate::config::resolve::usage::Usage;
use crate::config::value::printable;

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
        for mut part in parts {
            let header = Header::read(&mut part)?;
            let (number, count) = place_in_split(&header)?;
            if !numbers.insert(number) || *part_count.get_or_insert(count) != count {
                bail!(
                    "the GGUF files must be different parts of one model, got a stray part {number} of {count}"
                )
            }
            merged.factors.extend(header.factors);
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

    pub(super) fn architecture(&self) -> Result<Field<'_>> {
        let field = field(&self.header, ARCHITECTURE);
        field.ok_or_else(|| Error::msg(format!("{ARCHITECTURE} is missing")))
    }

    pub(super) fn tensor(&self, name: &str) -> Option<Field<'_>> {
        Some(stated(name, self.header.factors.get(name)?))
    }

    /// Every key and tensor with "rope" in its name, whatever architecture it is filed under.
    pub(super) fn rope_fields(&self) -> impl Iterator<Item = Field<'_>> {
        let keys = self.header.keys.iter();
        let keys = keys.filter(|(key, _)| key.contains("rope"));
        let tensors = self.header.factors.iter();
        (keys.map(|(key, value)| stated(key, value)))
            .chain(tensors.map(|(name, value)| stated(name, value)))
    }
}

/// The keys of a file's own architecture, by what follows its name.
pub(super) struct Keys<'a, 'u> {
    pub file: &'a GgufFile,
    pub prefix: &'u str,
    pub usage: &'u Usage,
}

impl<'a> Keys<'a, '_> {
    pub fn get(&self, key: &str) -> Option<Field<'a>> {
        field(&self.file.header, &format!("{}.{key}", self.prefix))
    }

    /// A value that the front end uses itself, and does not offer.
    pub fn take(&self, key: &str) -> Option<Field<'a>> {
        self.get(key).inspect(|field| self.usage.mark_used(field))
    }

    pub fn require(&self, key: &str) -> Result<Field<'a>> {
        self.take(key).ok_or_else(|| self.missing(key))
    }

    pub fn missing(&self, key: &str) -> Error {
        Error::msg(format!("{}.{key} is missing", printable(self.prefix)))
    }

    /// A value for which the format lets 0 stand for none.
    pub fn nonzero(&self, key: &str) -> Option<Field<'a>> {
        let field = self.get(key)?;
        let is_zero = field.holds(&0.into());
        if is_zero {
            self.usage.mark_used(&field);
        }
        (!is_zero).then_some(field)
    }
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
