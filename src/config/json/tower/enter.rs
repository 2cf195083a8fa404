//! Steps from a composite model into one of its towers.

use super::{EMPTY, Search, tower_name};
use crate::config::json::identify::{self, inner_towers};
use crate::config::json::vocabulary::topics;
use crate::config::report::NoteKind;
use crate::config::section::Section;
use crate::convention::Tower;
use crate::error::{Result, bail};
use crate::models::{self, Container, Family, Part};

impl<'a> Search<'a, '_> {
    /// Steps into a known composite model, and returns the model type found there.
    pub(super) fn enter(
        &mut self,
        name: &'static str,
        container: &'static Container,
    ) -> Result<Option<String>> {
        let section = self.at.section.clone();
        self.at.composites.push((name, container, section));
        let tower = *self.tower.get_or_insert(match container.text {
            Some(_) => Tower::Text,
            None => Tower::Vision,
        });
        let Some(part) = container.part(tower, |key| self.at.section.has(key)) else {
            // Any model may have been given a tower other than its usual one.
            if self.enter_usual_key()?
                && let Some(stated) = self.stated_type()?
            {
                return Ok(Some(stated));
            }
            return Err(self.no_such_tower(name, tower));
        };
        match self.at.section.section(part.key)? {
            Some(section) => {
                self.step_into(section);
                if part.always_inherits {
                    self.at.inherited = part.defaults;
                }
                if part.is_open
                    && let Some(stated) = self.stated_type()?
                {
                    return Ok(Some(stated));
                }
            }
            None if tower == Tower::Text && self.is_flat(&part) => {}
            None => {
                let path = self.at.section.path_of(part.key);
                if part.is_required {
                    let tower = tower_name(tower);
                    bail!(NoRotation: "this {name} has no {tower} tower: {path} is missing or null")
                }
                self.step_into(Section {
                    object: &EMPTY,
                    path,
                    origin: self.at.section.origin,
                });
                self.at.inherited = part.defaults;
            }
        }
        Ok(part.model_type.map(str::to_owned))
    }

    /// Whether the text tower's keys are in the enclosing config, as in older checkpoints.
    fn is_flat(&self, part: &Part) -> bool {
        let section = &self.at.section;
        let has_text_keys = section.has("num_attention_heads") || section.has("head_dim");
        if has_text_keys && !part.may_be_flat && !part.is_required {
            let path = section.path_of(part.key);
            let message = format_args!(
                "{path} is missing, so the keys beside it are used; transformers ignores them"
            );
            self.usage.note(NoteKind::Departure, &path, message);
        }
        part.model_type.is_some() && (has_text_keys || part.may_be_flat)
    }

    /// Steps into the `text_config` of a file that has a text model's type but not its keys.
    pub(super) fn enter_own_text(&mut self, family: &Family) -> bool {
        let is_text = family.tower() == Tower::Text && self.tower != Some(Tower::Vision);
        let outer = &self.at.section;
        let Some(inner) = outer.child("text_config").filter(|_| is_text) else {
            return false;
        };
        let has_all =
            topics(&inner).next().is_some() && topics(outer).all(|(key, _)| inner.has(key));
        let is_the_tower = has_all && !self.sizes_heads(family);
        if is_the_tower {
            self.step_into(inner);
        }
        is_the_tower
    }

    /// Steps into the `vision_config` of a text model that has one beside its own keys.
    pub(super) fn enter_own_vision(&mut self, family: &Family) -> bool {
        let is_wanted = self.tower == Some(Tower::Vision) && family.vision.is_some();
        let inner = self.at.section.child("vision_config").filter(|_| is_wanted);
        inner.map(|inner| self.step_into(inner)).is_some()
    }

    pub(super) fn enter_usual_key(&mut self) -> Result<bool> {
        let keys = identify::usual_keys(self.tower.unwrap_or(Tower::Text));
        let key = keys.iter().find(|key| self.at.section.has(key));
        let section = key.map(|key| self.at.section.section(key)).transpose()?;
        Ok(section
            .flatten()
            .map(|inner| self.step_into(inner))
            .is_some())
    }

    /// The known models inside a config that is no tower itself.
    pub(super) fn inner_towers(&self) -> Vec<identify::InnerTower<'a>> {
        match self.sizes_heads(&models::STATED) {
            true => Vec::new(),
            false => inner_towers(&self.at.section, self.tower.unwrap_or(Tower::Text)),
        }
    }

    /// Steps into the one model of this type that an unknown model holds.
    pub(super) fn enter_model_of_type(&mut self, name: &str) -> Result<bool> {
        if self
            .stated_type()?
            .is_some_and(|stated| models::find(&stated).is_some())
        {
            return Ok(false);
        }
        let mut inner = self.inner_towers();
        inner.retain(|tower| tower.model_type == name);
        let Ok([only]) = <[_; 1]>::try_from(inner) else {
            return Ok(false);
        };
        let (path, inner_path) = (self.at.section.path_of(self.naming_key()), only.path());
        let message = format_args!("only {inner_path} is read, as the {name} that it says it is");
        self.usage.note(NoteKind::Reminder, &path, message);
        only.way
            .into_iter()
            .for_each(|section| self.step_into(section));
        Ok(true)
    }

    fn step_into(&mut self, section: Section<'a>) {
        let outer = std::mem::replace(&mut self.at.section, section);
        self.at.enclosing.push(outer);
        (self.at.is_untyped, self.at.inherited) = (false, "{}");
    }

    /// Whether the config has a say in the size of a head, and so is a tower's own.
    pub(super) fn sizes_heads(&self, family: &Family) -> bool {
        let keys = ["num_attention_heads", "head_dim", "qk_rope_head_dim"].into_iter();
        let mut spellings = keys.flat_map(|key| family.own_keys(key).chain([key]));
        spellings.any(|key| self.at.section.has(key))
    }
}
