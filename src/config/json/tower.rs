//! Finds a tower's part of a composite config, and the family that it belongs to.

use std::sync::LazyLock;

use candle_core::{Result, bail};

use super::families::{self, Container, Family, Known, Part};
use super::section::{Section, is_about_rope};
use crate::config::convention::Tower;
use crate::config::overrides::Overrides;
use crate::config::report::{NoteKind, Origin};
use crate::config::stated::Axes;
use crate::config::usage::Usage;
use crate::config::value::{Object, printable};

static EMPTY: LazyLock<Object> = LazyLock::new(Object::new);

pub struct Located<'a> {
    pub section: Section<'a>,
    pub family: &'static Family,
    pub model_type: Option<&'static str>,
    /// The defaults that the enclosing model gives the tower, as JSON.
    pub inherited: &'static str,
    /// The configs around a text tower, whose rope keys may have been meant for it.
    pub enclosing: Vec<Section<'a>>,
}

impl<'a> Located<'a> {
    pub fn in_code() -> Self {
        Self::untyped(
            Section::root(&EMPTY, Origin::File),
            &families::BUILT_IN_CODE,
        )
    }

    fn untyped(section: Section<'a>, family: &'static Family) -> Self {
        Self {
            section,
            family,
            model_type: None,
            inherited: "{}",
            enclosing: Vec::new(),
        }
    }
}

pub fn locate<'a>(root: Section<'a>, overrides: &Overrides, usage: &Usage) -> Result<Located<'a>> {
    let mut search = Search {
        at: Located::untyped(root, &families::UNTYPED),
        tower: overrides.tower,
        usage,
    };
    let mut convention = None;
    let mut name = match &overrides.convention {
        None => search.stated_type()?,
        Some(name) => match families::find(name) {
            None => bail!(
                "the convention must be a known model_type, got {:?}",
                printable(name)
            ),
            Some((name, Known::Family(family))) => {
                convention = Some((name, family));
                search.stated_type()?
            }
            Some(_) => Some(name.clone()),
        },
    };
    loop {
        let found = name.as_deref().and_then(families::find);
        name = match (found, convention) {
            (Some((name, Known::Container(container))), _) => search.enter(name, container)?,
            (Some((name, Known::Family(family))), None) => return search.finish(name, family),
            (Some((name, Known::Refused(reason))), None) => {
                bail!("model_type {name:?} is not supported: {reason}")
            }
            (None, None) if name.is_some() => return Err(search.unknown(name.as_deref())),
            _ if search.enter_usual_key()? => search.stated_type()?,
            (_, Some((name, family))) => return search.finish_as(name, family),
            (_, None) => return search.finish_untyped(),
        };
    }
}

struct Search<'a, 'b> {
    at: Located<'a>,
    tower: Option<Tower>,
    usage: &'b Usage,
}

impl<'a> Search<'a, '_> {
    fn stated_type(&self) -> Result<Option<String>> {
        let Some(field) = self.at.section.get("model_type") else {
            return Ok(None);
        };
        self.usage.mark_used(&field);
        // A config class without a type of its own is saved with an empty one.
        Ok(Some(field.text()?.to_owned()).filter(|name| !name.is_empty()))
    }

    /// Steps into a known composite model, and returns the model type found there.
    fn enter(&mut self, name: &str, container: &Container) -> Result<Option<String>> {
        let (text, vision) = (container.text, container.vision);
        let tower = *self.tower.get_or_insert(match text {
            Some(_) => Tower::Text,
            None => Tower::Vision,
        });
        let Some(part) = (if tower == Tower::Text { text } else { vision }) else {
            // Any model may have been given a tower other than its usual one.
            if self.enter_usual_key()?
                && let Some(stated) = self.stated_type()?
            {
                return Ok(Some(stated));
            }
            return Err(no_such_tower(name, tower));
        };
        match self.at.section.section(part.key)? {
            Some(section) => {
                self.step_into(section);
                self.at.inherited = if part.always_inherits {
                    part.defaults
                } else {
                    "{}"
                };
                if part.is_open
                    && let Some(stated) = self.stated_type()?
                {
                    return Ok(Some(stated));
                }
            }
            None if tower == Tower::Text && self.is_flat(&part) => {}
            None => {
                let path = self.at.section.path_of(part.key);
                if part.is_optional {
                    bail!("this {name} has no vision tower: {path} is missing or null")
                }
                self.step_into(Section {
                    object: &EMPTY,
                    path,
                    origin: self.at.section.origin,
                });
                self.at.inherited = part.defaults;
            }
        }
        Ok(Some(part.model_type.to_owned()))
    }

    /// Whether the text tower's keys are in the enclosing config, as in older checkpoints.
    fn is_flat(&self, part: &Part) -> bool {
        let section = &self.at.section;
        let has_text_keys = section.has("num_attention_heads");
        if has_text_keys && !part.may_be_flat {
            let path = section.path_of(part.key);
            let message = format!(
                "{path} is missing, so the keys beside it are used; transformers ignores them"
            );
            self.usage.note(NoteKind::Departure, &path, message);
        }
        has_text_keys || part.may_be_flat
    }

    fn enter_usual_key(&mut self) -> Result<bool> {
        let key = match self.tower {
            Some(Tower::Vision) => "vision_config",
            _ => "text_config",
        };
        let section = self.at.section.section(key)?;
        Ok(section.map(|section| self.step_into(section)).is_some())
    }

    fn step_into(&mut self, section: Section<'a>) {
        let outer = std::mem::replace(&mut self.at.section, section);
        if self.tower != Some(Tower::Vision) {
            self.at.enclosing.push(outer);
        }
    }

    fn finish(mut self, name: &'static str, family: &'static Family) -> Result<Located<'a>> {
        let is_vision = matches!(family.rules.axes, Axes::Axial(_));
        if let Some(tower) = self.tower
            && is_vision != (tower == Tower::Vision)
        {
            return Err(no_such_tower(name, tower));
        }
        (self.at.model_type, self.at.family) = (Some(name), family);
        Ok(self.at)
    }

    /// Follows a stated convention.
    fn finish_as(self, name: &'static str, family: &'static Family) -> Result<Located<'a>> {
        if let Some(stated) = self.stated_type()?.filter(|stated| stated != name) {
            let (path, stated) = (self.at.section.path_of("model_type"), printable(&stated));
            let message = format!("{path} {stated:?} is read with the conventions of {name}");
            self.usage.note(NoteKind::Reminder, &path, message);
        }
        self.finish(name, family)
    }

    fn finish_untyped(self) -> Result<Located<'a>> {
        let section = &self.at.section;
        let path = section.path_of("model_type");
        let is_size = |key| matches!(key, "head_dim" | "hidden_size" | "n_embd");
        if !section
            .fields()
            .any(|(key, _)| is_size(key) || is_about_rope(key))
        {
            bail!("this is no model config: {path}, hidden_size and all rope keys are missing")
        }
        let parameters = section.object.get("rope_parameters");
        let is_axial = parameters.is_some_and(|parameters| parameters["rope_type"] == "axial");
        if self.tower == Some(Tower::Vision) && !is_axial {
            bail!("a vision tower needs a {path}, or rope_parameters with a rope_type of axial")
        }
        let message = format!("{path} is missing, so Llama's conventions are assumed");
        self.usage.note(NoteKind::Reminder, &path, message);
        Ok(self.at)
    }

    fn unknown(&self, name: Option<&str>) -> candle_core::Error {
        let path = self.at.section.path_of("model_type");
        let name = printable(name.unwrap_or_default());
        let like = match self.tower {
            Some(Tower::Vision) => "pixtral",
            _ => "llama",
        };
        candle_core::Error::msg(format!(
            "{path} \"{name}\" is not a model known to use RoPE; if it does, name one that rotates \
             the same way, with ConfigReader::convention({like:?}) or --convention {like}"
        ))
    }
}

fn no_such_tower(model_type: &str, tower: Tower) -> candle_core::Error {
    let tower = match tower {
        Tower::Text => "text",
        Tower::Vision => "vision",
    };
    candle_core::Error::msg(format!(
        "model_type {model_type:?} has no {tower} tower with RoPE"
    ))
}
