//! Chooses the value of each key that a rule for ids reads, and records where it came from.

use crate::error::{Result, bail};

use super::places::Places;
use crate::config::field::Field;
use crate::config::section::Section;
use crate::config::value::quote;
use crate::models::numbering::Rule;
use crate::models::numbering::keys::{SPELLINGS, VISION_KEYS};
use crate::{Origin, Setting};

/// The key that borrows another model's rule.
pub const MODEL_TYPE: &str = "model_type";

/// Far above any real size of a patch, a window or an image, and small enough to multiply.
const MAX_SIZE: usize = 1 << 16;

const HOW_TO_STATE: &str = "ConfigReader::numbering_key";

/// Each getter gives `None` for a key that the rule does not read.
pub struct RuleValues<'a> {
    /// The rule's keys that have a value.
    chosen: Vec<(&'static str, Field<'a>)>,
}

impl<'a> RuleValues<'a> {
    /// `stated` holds the caller's own values.
    pub fn new(places: &Places<'a>, stated: Section<'a>, rule: &Rule, model: &str) -> Result<Self> {
        let is_read = |key: &str| key == MODEL_TYPE || rule.reads(key);
        if let Some(idle) = stated.object.keys().find(|key| !is_read(key)) {
            let read: Vec<_> = rule.names().chain([MODEL_TYPE]).collect();
            let (read, got) = (read.join(", "), stated.path_of(idle));
            bail!("a key for the ids of {model} must be one of {read}, got {got}")
        }

        let (mut chosen, mut missing) = (Vec::new(), Vec::new());
        for &(key, default) in rule.keys {
            let inherited = places.inherited.get(key).cloned();
            let default = Field::new(Origin::Default, key, inherited.unwrap_or(default.into()));
            let default = places.has_defaults.then_some(default);
            let field = match stated.entry(key) {
                Some(field) => Some(field),
                None => find(places, key, default)?,
            };
            match field {
                Some(field) => chosen.push((key, field)),
                None => missing.push(key),
            }
        }
        if !missing.is_empty() {
            bail!(ChoiceNeeded:
                "the ids of {model} need {}, which this file does not give: state each with \
                 {HOW_TO_STATE}",
                missing.join(", ")
            )
        }
        if let Some(key) = rule.switch {
            let field = stated.entry(key).or_else(|| places.home.as_ref()?.get(key));
            chosen.extend(field.filter(|f| !f.value.is_null()).map(|f| (key, f)));
        }
        Ok(Self { chosen })
    }

    pub fn get(&self, key: &str) -> Option<&Field<'a>> {
        let found = self.chosen.iter().find(|(name, _)| *name == key);
        found.map(|(_, field)| field)
    }

    fn read<T>(&self, key: &str, read: impl Fn(&Field) -> Result<T>) -> Result<Option<T>> {
        self.get(key).map(read).transpose()
    }

    pub fn size(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, |field| field.whole(1, MAX_SIZE))
    }

    pub fn count(&self, key: &str) -> Result<Option<usize>> {
        self.read(key, |field| field.whole(0, MAX_SIZE))
    }

    /// How many times a `part` of this many pixels fits in a size, which must be at least once.
    pub fn times(&self, key: &str, pixels: usize, part: &str) -> Result<Option<usize>> {
        self.read(key, |field| match field.whole(1, MAX_SIZE)? / pixels {
            0 => Err(field.must_be(format_args!("at least the {pixels} pixels of {part}"))),
            times => Ok(times),
        })
    }

    /// A height and a width, which one number may give.
    pub fn sides(&self, key: &str) -> Result<Option<[usize; 2]>> {
        self.read(key, |field| {
            if !field.value.is_array() {
                return Ok([field.whole(1, MAX_SIZE)?; 2]);
            }
            let sides = field.list(2, |side| side.whole(1, MAX_SIZE))?;
            (sides.try_into()).map_err(|_| field.must_be("one size, or a height and a width"))
        })
    }

    /// Ids for each second.
    pub fn rate(&self, key: &str) -> Result<Option<f32>> {
        self.read(key, |field| {
            let rate = Some(field.positive()? as f32).filter(|rate| rate.is_normal());
            rate.ok_or_else(|| field.must_be("within the range of an f32"))
        })
    }

    /// A token's id, which no other of the rule's tokens may have.
    pub fn token(&self, key: &str) -> Result<Option<u32>> {
        self.read(key, |field| {
            let id = field.whole(0, u32::MAX as usize)?;
            for (name, other) in &self.chosen {
                if is_token(name) && *name != key && other.holds(&field.value) {
                    let complaint = format!("and {} must differ, got {id} for both", other.path);
                    return Err(field.error(complaint));
                }
            }
            Ok(id as u32)
        })
    }

    pub fn into_settings(self) -> Vec<Setting> {
        let setting = |(key, field): (_, Field)| Setting {
            key,
            value: field.value.into_owned(),
            origin: field.origin,
            source: field.path,
        };
        self.chosen.into_iter().map(setting).collect()
    }
}

fn is_token(key: &str) -> bool {
    key.ends_with("_token_id")
}

/// The value where the model looks for it. The default counts only if no other place says otherwise.
fn find<'a>(
    places: &Places<'a>,
    key: &'static str,
    default: Option<Field<'a>>,
) -> Result<Option<Field<'a>>> {
    let home = match VISION_KEYS.contains(&key) {
        true => &places.vision,
        false => &places.home,
    };
    if let Some(field) = agreed(home.as_slice(), key)? {
        return Ok(Some(field));
    }
    let elsewhere = agreed(&places.all, key)?;
    // transformers has moved token ids between the top and `text_config`, and they mean the same
    // in both. A size in another place may be another part's.
    if is_token(key) && elsewhere.is_some() {
        return Ok(elsewhere);
    }
    let is_default = |field: &Field| default.as_ref().is_some_and(|d| d.holds(&field.value));
    if let Some(stray) = elsewhere.filter(|field| !is_default(field)) {
        bail!(ChoiceNeeded:
            "{key} is missing where this model looks for it, while {} is {}: state the right value \
             with {HOW_TO_STATE}",
            stray.path,
            quote(&stray.value)
        )
    }
    // A null is no value, and does not ask for the default either.
    let null = (home.iter()).find_map(|home| spellings(key).find_map(|name| home.entry(name)));
    Ok(null.or(default))
}

fn spellings(key: &'static str) -> impl Iterator<Item = &'static str> {
    let others = SPELLINGS.iter().filter(move |(usual, _)| *usual == key);
    std::iter::once(key).chain(others.map(|(_, other)| *other))
}

/// The one value that a key has in these sections, under any of its names.
fn agreed<'a>(sections: &[Section<'a>], key: &'static str) -> Result<Option<Field<'a>>> {
    let mut fields =
        (sections.iter()).flat_map(|section| spellings(key).filter_map(|name| section.get(name)));
    let Some(first) = fields.next() else {
        return Ok(None);
    };
    if let Some(other) = fields.find(|other| !other.holds(&first.value)) {
        bail!(ChoiceNeeded:
            "{} and {} must agree, got {} and {}: state the right {key} with {HOW_TO_STATE}",
            first.path,
            other.path,
            quote(&first.value),
            quote(&other.value)
        )
    }
    Ok(Some(first))
}
