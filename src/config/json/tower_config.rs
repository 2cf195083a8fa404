//! One tower's config, read with the spellings and defaults of its family.

use candle_core::{Result, bail};
use serde_json::Value;

use super::document::literal;
use super::families::{Family, Switch};
use super::section::Section;
use super::tower::Located;
use crate::config::field::Field;
use crate::config::limits::MAX_PARAMETERS;
use crate::config::overrides::Overrides;
use crate::config::report::{NoteKind, Origin};
use crate::config::usage::Usage;
use crate::config::value::{Object, quote};

pub struct TowerConfig<'a> {
    pub section: Section<'a>,
    pub family: &'static Family,
    /// `rope_scaling` and `rope_parameters`, where they are stated, in that order.
    pub parameters: Vec<Section<'a>>,
    pub overrides: &'a Overrides,
    pub usage: Usage,
    /// What the enclosing model gives its tower in place of the family's defaults.
    inherited: Object,
}

impl<'a> TowerConfig<'a> {
    pub fn new(located: &Located<'a>, overrides: &'a Overrides, usage: Usage) -> Result<Self> {
        let config = Self {
            section: located.section.clone(),
            family: located.family,
            parameters: stated_parameters(&located.section)?,
            overrides,
            usage,
            inherited: literal(located.inherited)?,
        };
        config.require_rotation()?;
        if let Some(reminder) = config.family.reminder {
            config
                .usage
                .note(NoteKind::Reminder, "model_type", reminder);
        }
        Ok(config)
    }

    /// Every value given for a key outside `rope_parameters`, the one that counts first.
    pub fn candidates(&self, key: &str) -> Vec<Field<'a>> {
        let own = self.family.own_keys(key);
        let own = own.filter_map(|path| self.section.at(path));
        let inherited = Section::root(&self.inherited, Origin::Default).get(key);
        let inherited = inherited.map(Field::into_owned);
        own.chain(self.section.get(key)).chain(inherited).collect()
    }

    /// The value that counts for a key outside `rope_parameters`.
    pub fn read(&self, key: &str) -> Option<Field<'a>> {
        let field = self.candidates(key).into_iter().next()?;
        self.usage.mark_used(&field);
        Some(field)
    }

    pub fn count_or(&self, key: &str, default: usize) -> Result<usize> {
        self.read(key).map_or(Ok(default), |field| field.count())
    }

    /// Fails if the config selects another kind of position embedding.
    fn require_rotation(&self) -> Result<()> {
        let (key, on, is_on_by_default) = match self.family.switch {
            Switch::None => return Ok(()),
            Switch::Flag { key, on, default } => (key, Value::from(on), default == on),
            Switch::EmbeddingType(name) => ("position_embedding_type", name.into(), false),
            Switch::NullTheta => {
                let mut places = self.parameters.iter().chain([&self.section]);
                match places.find_map(|section| section.entry("rope_theta")) {
                    Some(theta) if theta.value.is_null() => {
                        return Err(theta.error("is null, so this model does not use RoPE"));
                    }
                    _ => return Ok(()),
                }
            }
        };
        let got = match self.read(key) {
            Some(field) if *field.value != on => quote(&field.value),
            None if !is_on_by_default => "no value".to_owned(),
            _ => return Ok(()),
        };
        let path = self.section.path_of(key);
        bail!("this model uses RoPE only when {path} is {on}, got {got}")
    }
}

fn stated_parameters<'a>(tower: &Section<'a>) -> Result<Vec<Section<'a>>> {
    let scaling = tower.section("rope_scaling")?;
    let scaling = scaling.filter(|scaling| !scaling.object.is_empty());
    let stated: Vec<_> = scaling
        .into_iter()
        .chain(tower.section("rope_parameters")?)
        .collect();
    if let Some(large) = stated.iter().find(|s| s.object.len() > MAX_PARAMETERS) {
        let (path, got) = (&large.path, large.object.len());
        bail!("{path} may have at most {MAX_PARAMETERS} keys, got {got}")
    }
    Ok(stated)
}
