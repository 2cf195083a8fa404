//! Settles on a row for the tower that was found, and refuses a file that does not fit it.

use super::{Located, Search, tower_name};
use crate::config::json::identify::{self, still_to_state};
use crate::config::json::vocabulary::{Purpose, Topic, is_about_rope, lists, nested_keys, topics};
use crate::config::report::NoteKind;
use crate::config::value::printable;
use crate::convention::Tower;
use crate::error::{Result, bail};
use crate::models::{self, Family, Known};

impl<'a> Search<'a, '_> {
    pub(super) fn finish(
        mut self,
        name: Option<&'static str>,
        family: &'static Family,
    ) -> Result<Located<'a>> {
        if let (Some(name), Some(tower)) = (name, self.tower)
            && !family.is_only_tower
            && tower != family.tower()
        {
            return Err(self.no_such_tower(name, tower));
        }
        let stated = self.at.section.child("rope_parameters");
        let mut parameters = stated
            .into_iter()
            .chain([self.overrides.parameters.section()]);
        if name.is_none()
            && self.tower == Some(Tower::Vision)
            && !parameters.any(|p| identify::is_axial(&p))
        {
            bail!(
                UnknownModel: "a vision tower needs a known {}, or a rope_type of axial, in rope_parameters or \
                 given to ConfigReader::parameters",
                self.at.section.path_of("model_type")
            )
        }
        if !self.sizes_heads(family) {
            self.refuse_stray_tower(family, true)?;
        }
        (self.at.model_type, self.at.family) = (name, family);
        Ok(self.at)
    }

    /// Defaults must not stand in for a tower that the file keeps somewhere else.
    fn refuse_stray_tower(&self, family: &Family, is_identified: bool) -> Result<()> {
        let Located {
            section, enclosing, ..
        } = &self.at;
        let tower = self.tower.unwrap_or(family.tower());
        let inner = section.object.iter();
        let inner = inner.filter(|(key, _)| *key == "per_layer_config" || family.reads_inside(key));
        let mut read: Vec<_> = inner.filter_map(|(_, value)| value.as_object()).collect();
        read.extend(enclosing.iter().chain([section]).map(|known| known.object));
        let is_blank = topics(section).next().is_none();
        for around in [section]
            .into_iter()
            .chain(enclosing.iter().filter(|_| is_blank))
        {
            let keys = nested_keys(around, Purpose::Find(tower), &read)?;
            if let Some((_, stray)) = keys.iter().find(|(topic, _)| !topic.is_about_layers()) {
                let (object, _) = stray.path.rsplit_once('.').unwrap_or_default();
                let expected = match section.path.as_str() {
                    "" => "the top level",
                    path => path,
                };
                let (tower, stray) = (tower_name(tower), &stray.path);
                if !is_identified {
                    bail!(
                        UnknownModel: "{expected} has no model_type and no head size, while {stray} is a rope \
                         or size key; if {object} is the {tower} tower, pass it alone"
                    )
                }
                bail!(
                    ChoiceNeeded: "this model keeps its {tower} tower at {expected}, which gives no head size, while \
                     {stray} is in a place that it does not read; if {object} is that tower, pass it alone"
                )
            }
        }
        Ok(())
    }

    /// Follows a stated convention.
    pub(super) fn finish_as(
        mut self,
        name: &'static str,
        family: &'static Family,
    ) -> Result<Located<'a>> {
        self.at.is_borrowed = true;
        if let Some(stated) = self.stated_type()?.filter(|stated| stated != name) {
            let path = self.at.section.path_of(self.naming_key());
            let stated = printable(&stated);
            let message = format_args!("{path} {stated:?} is read with the conventions of {name}");
            self.usage.note(NoteKind::Reminder, &path, message);
        }
        self.finish(Some(name), family)
    }

    /// Follows a file format, perhaps in spite of the type that the file states.
    pub(super) fn finish_as_format(
        mut self,
        name: &'static str,
        stated: Option<&str>,
    ) -> Result<Located<'a>> {
        let Some((_, Known::Family(format))) = models::find(name) else {
            bail!("the format {name} has no row")
        };
        match (
            identify::doubt_about_format(&self.at.section, name, format, self.overrides),
            stated,
        ) {
            (Some(doubt), None) => return self.finish_as_untyped(&doubt),
            (Some(doubt), Some(_)) => return self.finish_as_stated(&doubt),
            (None, None) => self.remind_untyped(format_args!(
                "is missing, so the file is read as {name}, going by its keys"
            ))?,
            (None, Some(stated)) => self.remind_untyped(format_args!(
                "is {stated:?}, but the file is read as {name}, going by its keys"
            ))?,
        }
        self.finish(Some(name), format)
    }

    pub(super) fn finish_as_llama(mut self) -> Result<Located<'a>> {
        let (section, family) = (self.at.section.clone(), &models::LLAMA);
        let path = section.path_of("model_type");
        let stated = || topics(&section).map(|(_, topic)| topic);
        if stated().all(Topic::is_about_layers) {
            self.refuse_stray_tower(family, false)?;
            bail!(UnknownModel: "this is no model config: {path}, hidden_size and all rope keys are missing")
        }
        if let Some(doubt) = identify::doubt_about_llama(&section)? {
            return self.finish_as_untyped(&doubt);
        }
        self.remind_untyped(format_args!(
            "is missing, so Llama's conventions are assumed"
        ))?;
        self.finish(None, family)
    }

    fn finish_as_untyped(self, doubt: &str) -> Result<Located<'a>> {
        let path = self.at.section.path_of("model_type");
        self.finish_as_stated(&format!(
            "{path} is missing, and {doubt}. Add the model's model_type, or state its rotation"
        ))
    }

    pub(super) fn finish_as_unknown(mut self, name: Option<&str>) -> Result<Located<'a>> {
        let path = self.at.section.path_of(self.naming_key());
        let name = printable(name.unwrap_or_default());
        let doubt = format!("{path} \"{name}\" is not a model known to use RoPE");
        let inner = self.inner_towers();
        if !inner.is_empty() {
            return Err(identify::unknown_wrapper(&doubt, &inner));
        }
        // Forks of these keep the type and add RoPE, which their keys then show.
        let mentions_rope = self.at.section.fields().any(|(key, field)| {
            is_about_rope(key)
                || (key == "position_embedding_type" && field.text().is_ok_and(is_about_rope))
        }) || self
            .at
            .section
            .at("attn_config.rope")
            .is_some_and(|mpt| *mpt.value == true);
        let is_listed =
            lists(models::WITHOUT_ROPE, &name) || lists(models::diffusion::WITHOUT_ROPE, &name);
        if is_listed && !mentions_rope && self.overrides.pairing.is_none() {
            bail!(NoRotation: "{path} \"{name}\" does not use RoPE")
        }
        if !self.sizes_heads(&models::STATED) {
            self.enter_usual_key()?;
        }
        self.finish_as_stated(&doubt)
    }

    /// Reads a file that no row is known to fit, if the user has stated its rotation.
    pub(super) fn finish_as_stated(mut self, doubt: &str) -> Result<Located<'a>> {
        if let Some(advice) = still_to_state(&self.at.section, self.overrides)? {
            bail!(UnknownModel: "{doubt}. {advice}")
        }
        self.remind_untyped(format_args!(
            "does not tell how this model rotates, so every layer rotates as stated"
        ))?;
        self.finish(None, &models::STATED)
    }
}
