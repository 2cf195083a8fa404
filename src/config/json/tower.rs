//! Finds a tower's part of a composite config, and the family that it belongs to.

use std::sync::LazyLock;

use candle_core::{Error, Result, bail};

use super::identify::{self, format_behind, format_of, inner_towers, still_to_state};
use super::section::Section;
use super::vocabulary::{Purpose, Topic, is_familiar, nested_keys, topics};
use crate::config::overrides::Overrides;
use crate::config::report::{NoteKind, Origin};
use crate::config::resolve::usage::Usage;
use crate::config::value::{Object, printable};
use crate::convention::Tower;
use crate::models::{self, Container, Family, Known, Part};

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
                "the convention must be a known model_type, got {:?}",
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
            (Some((name, Known::Family(family))), None) => match search.enter_own_text(family) {
                true => search.stated_type()?.or(Some(name.to_owned())),
                false => return search.finish(Some(name), family),
            },
            (Some((name, Known::Refused(reason))), None) => {
                let path = search.at.section.path_of(search.naming_key());
                bail!("{path} {name:?} is not supported: {reason}")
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

/// Stepping into a tower.
impl<'a> Search<'a, '_> {
    /// Steps into a known composite model, and returns the model type found there.
    fn enter(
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
            return Err(no_such_tower(name, tower));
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
                    bail!("this {name} has no {tower} tower: {path} is missing or null")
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
    fn enter_own_text(&mut self, family: &Family) -> bool {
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

    fn enter_usual_key(&mut self) -> Result<bool> {
        let keys = identify::usual_keys(self.tower.unwrap_or(Tower::Text));
        let key = keys.iter().find(|key| self.at.section.has(key));
        let section = key.map(|key| self.at.section.section(key)).transpose()?;
        Ok(section
            .flatten()
            .map(|inner| self.step_into(inner))
            .is_some())
    }

    /// The known models inside a config that is no tower itself.
    fn inner_towers(&self) -> Vec<identify::InnerTower<'a>> {
        match self.sizes_heads(&models::STATED) {
            true => Vec::new(),
            false => inner_towers(&self.at.section, self.tower.unwrap_or(Tower::Text)),
        }
    }

    /// Steps into the one model of this type that an unknown model holds.
    fn enter_model_of_type(&mut self, name: &str) -> Result<bool> {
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
    fn sizes_heads(&self, family: &Family) -> bool {
        let keys = ["num_attention_heads", "head_dim", "qk_rope_head_dim"].into_iter();
        let mut spellings = keys.flat_map(|key| family.own_keys(key).chain([key]));
        spellings.any(|key| self.at.section.has(key))
    }
}

/// Checking what was found.
impl<'a> Search<'a, '_> {
    fn finish(
        mut self,
        name: Option<&'static str>,
        family: &'static Family,
    ) -> Result<Located<'a>> {
        if let (Some(name), Some(tower)) = (name, self.tower)
            && !family.is_only_tower
            && tower != family.tower()
        {
            return Err(no_such_tower(name, tower));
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
                "a vision tower needs a known {}, or a rope_type of axial, in rope_parameters or \
                 given to ConfigReader::parameters",
                self.at.section.path_of("model_type")
            )
        }
        if !self.sizes_heads(family) {
            self.refuse_stray_tower(family)?;
        }
        (self.at.model_type, self.at.family) = (name, family);
        Ok(self.at)
    }

    /// Defaults must not stand in for a tower that the file keeps somewhere else.
    fn refuse_stray_tower(&self, family: &Family) -> Result<()> {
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
                bail!(
                    "this model keeps its {} tower at {expected}, which gives no head size, while \
                     {} is in a place that it does not read; if {object} is that tower, pass it alone",
                    tower_name(tower),
                    stray.path,
                )
            }
        }
        Ok(())
    }

    /// Follows a stated convention.
    fn finish_as(mut self, name: &'static str, family: &'static Family) -> Result<Located<'a>> {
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
    fn finish_as_format(mut self, name: &'static str, stated: Option<&str>) -> Result<Located<'a>> {
        let Some((_, Known::Family(format))) = models::find(name) else {
            bail!("the format {name} has no row")
        };
        match (
            identify::doubt_about_format(&self.at.section, name, format),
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

    fn finish_as_llama(mut self) -> Result<Located<'a>> {
        let (section, family) = (self.at.section.clone(), &models::LLAMA);
        let path = section.path_of("model_type");
        let stated = || topics(&section).map(|(_, topic)| topic);
        if stated().all(Topic::is_about_layers) {
            self.refuse_stray_tower(family)?;
            bail!("this is no model config: {path}, hidden_size and all rope keys are missing")
        }
        if let Some(doubt) = identify::doubt_about_llama(&section, self.overrides)? {
            return self.finish_as_untyped(&doubt);
        }
        let is_sized = self.overrides.head_dim.is_some() || stated().any(Topic::is_size);
        if !is_sized && let Some((_, other)) = section.fields().find(|(key, _)| !is_familiar(key)) {
            self.refuse_stray_tower(family)?;
            bail!(
                "{path} and the size of a head are missing, and {} is not a key of Llama's, so this \
                 may be another model. Add its model_type, or else state the size with \
                 ConfigReader::head_dim, if it has Llama's conventions",
                other.path
            )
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

    fn finish_as_unknown(mut self, name: Option<&str>) -> Result<Located<'a>> {
        let path = self.at.section.path_of(self.naming_key());
        let name = printable(name.unwrap_or_default());
        let doubt = format!("{path} \"{name}\" is not a model known to use RoPE");
        let inner = self.inner_towers();
        if !inner.is_empty() {
            return Err(identify::unknown_wrapper(&doubt, &inner));
        }
        if !self.sizes_heads(&models::STATED) {
            self.enter_usual_key()?;
        }
        self.finish_as_stated(&doubt)
    }

    /// Reads a file that no row is known to fit, if the user has stated its rotation.
    fn finish_as_stated(mut self, doubt: &str) -> Result<Located<'a>> {
        if let Some(advice) = still_to_state(&self.at.section, self.overrides)? {
            bail!("{doubt}. {advice}")
        }
        self.remind_untyped(format_args!(
            "does not tell how this model rotates, so every layer rotates as stated"
        ))?;
        self.finish(None, &models::STATED)
    }
}

fn tower_name(tower: Tower) -> &'static str {
    match tower {
        Tower::Text => "text",
        Tower::Vision => "vision",
    }
}

fn no_such_tower(model_type: &str, tower: Tower) -> Error {
    let tower = tower_name(tower);
    Error::msg(format!(
        "model_type {model_type:?} has no {tower} tower with RoPE"
    ))
}
