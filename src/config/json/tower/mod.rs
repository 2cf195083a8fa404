//! Finds a tower's part of a composite config, and the family that it belongs to.

mod enter;
mod finish;

use std::sync::LazyLock;

use super::identify::{format_behind, format_of, still_to_state, usual_keys};
use crate::config::overrides::Overrides;
use crate::config::report::NoteKind;
use crate::config::section::Section;
use crate::config::usage::Usage;
use crate::config::value::{Object, printable};
use crate::convention::Tower;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::models::{self, Container, Family, Known};
use crate::setting::Origin;

static EMPTY: LazyLock<Object> = LazyLock::new(Object::new);

pub struct Located<'a> {
    pub section: Section<'a>,
    pub family: &'static Family,
    pub model_type: Option<&'static str>,
    /// Whether the family was inferred, so that any key which does not fit it shows it to be wrong.
    pub is_untyped: bool,
    /// Whether the user has stated the rotation, and so answers for rope keys that do not fit it.
    pub is_stated: bool,
    /// Whether the family is another model's, whose conventions the user has asked for.
    pub is_borrowed: bool,
    /// The defaults that the enclosing model gives the tower, as JSON.
    pub inherited: &'static str,
    /// The configs around the tower, the outermost first.
    pub enclosing: Vec<Section<'a>>,
    /// The known composite models among them, each with its name and its row.
    pub composites: Vec<(&'static str, &'static Container, Section<'a>)>,
}

impl<'a> Located<'a> {
    pub fn in_code() -> Self {
        let nothing = Section::root(&EMPTY, Origin::File);
        Self::new(nothing, &models::BUILT_IN_CODE)
    }

    fn new(section: Section<'a>, family: &'static Family) -> Self {
        Self {
            section,
            family,
            model_type: None,
            is_untyped: false,
            is_stated: false,
            is_borrowed: false,
            inherited: "{}",
            enclosing: Vec::new(),
            composites: Vec::new(),
        }
    }
}

pub fn locate<'a>(root: Section<'a>, overrides: &Overrides, usage: &Usage) -> Result<Located<'a>> {
    let mut search = Search {
        at: Located::new(root, &models::LLAMA),
        tower: overrides.tower,
        overrides,
        usage,
    };
    let mut convention = None;
    let mut name = match &overrides.convention {
        None => search.stated_type()?,
        Some(name) => match models::find(name) {
            None => bail!(
                UnknownModel: "the convention must be a known model_type, got {:?}",
                printable(name)
            ),
            Some((name, _)) if search.enter_model_of_type(name)? => Some(name.to_owned()),
            Some((name, Known::Family(family))) => {
                convention = Some((name, family));
                search.stated_type()?
            }
            Some(_) => Some(name.clone()),
        },
    };
    search.at.is_borrowed = overrides.convention.is_some() && search.at.enclosing.is_empty();
    // Each turn goes one level down, or from no name to a name.
    loop {
        if let (Some(name), None) = (&name, convention) {
            if let Some(format) = format_behind(name, &search.at.section)? {
                return search.finish_as_format(format, Some(name));
            }
            if let Some(doubt) = search.doubt_about_type(name)? {
                return search.finish_as_stated(&doubt);
            }
        }
        let found = name.as_deref().and_then(models::find);
        name = match (found, convention) {
            (Some((name, Known::Container(container))), _) => search.enter(name, container)?,
            (Some((_, Known::Family(family))), None) if search.enter_own_vision(family) => {
                family.vision.map(str::to_owned)
            }
            (Some((name, Known::Family(family))), None) => match search.enter_own_text(family) {
                true => search.stated_type()?.or(Some(name.to_owned())),
                false => return search.finish(Some(name), family),
            },
            (Some((name, Known::Refused(reason))), None) => {
                let path = search.at.section.path_of(search.naming_key());
                match reason {
                    models::DOES_NOT_ROTATE => {
                        bail!(NoRotation: "{path} {name:?} does not use RoPE: {reason}")
                    }
                    models::HAS_PARTS => {
                        bail!(ChoiceNeeded: "{path} {name:?} is not one model: {reason}")
                    }
                    _ => bail!(Unsupported: "{path} {name:?} is not supported: {reason}"),
                }
            }
            (None, None) if name.is_some() => return search.finish_as_unknown(name.as_deref()),
            (None, None) => match search.infer_type()? {
                Inferred::Name(name) => Some(name.to_owned()),
                Inferred::Format(name) => return search.finish_as_format(name, None),
                Inferred::Wrapper => search.stated_type()?,
                Inferred::Llama => return search.finish_as_llama(),
            },
            _ if search.enter_usual_key()? => search.stated_type()?,
            (_, Some((name, family))) => return search.finish_as(name, family),
        };
    }
}

struct Search<'a, 'b> {
    at: Located<'a>,
    tower: Option<Tower>,
    overrides: &'b Overrides,
    usage: &'b Usage,
}

enum Inferred {
    Name(&'static str),
    Format(&'static str),
    /// The search has stepped into a tower.
    Wrapper,
    Llama,
}

/// Telling what a config is.
impl<'a> Search<'a, '_> {
    /// The key that names the model. Beside a known class, `model_type` means something else.
    fn naming_key(&self) -> &'static str {
        let section = &self.at.section;
        let name = |key| section.object.get(key).and_then(|value| value.as_str());
        let is_known = |key| name(key).and_then(models::find).is_some();
        // VoxCPM's key. Other tools have the name of a tower there, with weights in their own order.
        let is_container = matches!(
            name("architecture").and_then(models::find),
            Some((_, Known::Container(_)))
        );
        if is_container && !section.has("model_type") && section.has("lm_config") {
            return "architecture";
        }
        let is_class = is_known("_class_name") || !is_known("model_type");
        match is_class && section.has("_class_name") {
            true => "_class_name",
            false => "model_type",
        }
    }

    fn stated_type(&self) -> Result<Option<String>> {
        let Some(field) = self.at.section.get(self.naming_key()) else {
            return Ok(None);
        };
        self.usage.mark_used(&field);
        // A config class without a type of its own is saved with an empty one.
        Ok(Some(field.text()?.to_owned()).filter(|name| !name.is_empty()))
    }

    /// Tells a config that has no type by its other keys.
    fn infer_type(&mut self) -> Result<Inferred> {
        let section = self.at.section.clone();
        let by_class = section.architectures().find_map(|class| {
            let has_towers = models::TEXT_KEYS.iter().any(|key| section.has(key));
            models::of_architecture(class, has_towers || self.tower == Some(Tower::Vision))
        });
        let name = match (format_of(&section)?, by_class) {
            (_, Some((name, Known::Container(_)))) => name,
            _ if self.enter_usual_key()? => return Ok(Inferred::Wrapper),
            (Some(format), _) => return Ok(Inferred::Format(format)),
            // The row for no type in particular reads more spellings than Llama's own.
            (None, None | Some(("llama", _))) => return Ok(Inferred::Llama),
            (None, Some((name, _))) => name,
        };
        self.remind_untyped(format_args!(
            "is missing, so the file is read as {name}, going by its architectures"
        ))?;
        Ok(Inferred::Name(name))
    }

    /// Says what a file was taken for, in words that follow `model_type`.
    fn remind_untyped(&mut self, message: std::fmt::Arguments) -> Result<()> {
        let path = self.at.section.path_of(self.naming_key());
        self.usage
            .note(NoteKind::Reminder, &path, format_args!("{path} {message}"));
        self.at.is_untyped = true;
        self.at.is_stated = still_to_state(&self.at.section, self.overrides)?.is_none();
        Ok(())
    }

    /// A tower that the file describes may rotate, though the crate has no row for it.
    fn no_such_tower(&self, model_type: &str, tower: Tower) -> Error {
        let (section, name) = (&self.at.section, tower_name(tower));
        let key = usual_keys(tower).iter().find(|key| section.has(key));
        match key.map(|key| section.path_of(key)) {
            Some(path) => Error::new(
                ErrorKind::UnknownModel,
                format!(
                    "{path} of the model_type {model_type:?} is not a {name} tower known to use RoPE"
                ),
            ),
            None => Error::new(
                ErrorKind::NoRotation,
                format!("model_type {model_type:?} has no {name} tower with RoPE"),
            ),
        }
    }

    /// A `params.json` may have its weights in another order than a file of transformers has.
    fn doubt_about_type(&self, name: &str) -> Result<Option<String>> {
        let is_unexpected = match models::find(name) {
            Some((_, Known::Family(family))) => !family.has_own_key("dim"),
            Some((_, Known::Container(_))) => true,
            Some((_, Known::Refused(_))) | None => false,
        };
        let dim = models::PARAMS
            .holds_in(&self.at.section)?
            .filter(|_| is_unexpected);
        Ok(dim.map(|dim| {
            format!(
                "{} and n_heads are the keys of a params.json, and not of the model_type {name:?}, so \
                 the order of its weights is unknown",
                dim.path
            )
        }))
    }
}

fn tower_name(tower: Tower) -> &'static str {
    match tower {
        Tower::Text => "text",
        Tower::Vision => "vision",
    }
}
