//! One tower's config, read with the spellings and defaults of its family.

use serde_json::Value;

use super::conditions::Subject;
use super::tower::Located;
use super::vocabulary::topics;
use crate::config::document::literal;
use crate::config::field::Field;
use crate::config::keys::{PARTIAL, THETA};
use crate::config::limits::MAX_PARAMETERS;
use crate::config::overrides::Overrides;
use crate::config::parameter_object::layer_entries;
use crate::config::report::NoteKind;
use crate::config::section::Section;
use crate::config::usage::Usage;
use crate::config::value::{Object, number, quote};
use crate::convention::Tower;
use crate::error::{Result, bail};
use crate::models::{Family, Switch, Then};
use crate::setting::Origin;

pub struct TowerConfig<'a> {
    pub section: Section<'a>,
    pub family: Family,
    /// `rope_scaling` and `rope_parameters`, where they are stated, in that order.
    pub parameters: Vec<Section<'a>>,
    pub overrides: &'a Overrides,
    pub usage: Usage,
    /// The key that switches on a scaling in the model's own way, and that scaling as JSON.
    pub own_scaling: Option<(Field<'a>, &'static str)>,
    /// Whether the family's default sizes may stand in for missing ones.
    pub lends_sizes: bool,
    /// What the enclosing model gives its tower in place of the family's defaults.
    inherited: Object,
    /// The configs around a text tower that may hold its rope keys, the innermost first.
    pub around: Vec<Section<'a>>,
}

impl<'a> TowerConfig<'a> {
    pub fn new(located: &Located<'a>, overrides: &'a Overrides, usage: Usage) -> Result<Self> {
        let section = located.section.clone();
        let has_sizes = topics(&section).any(|(_, topic)| topic.is_size());
        let has_own_rope = (located.composites.iter()).any(|(_, row, _)| row.has_own_rope);
        let mut config = Self {
            family: *located.family,
            parameters: stated_parameters(&section)?,
            section,
            overrides,
            usage,
            own_scaling: None,
            // Another model's conventions may be borrowed or inferred, but not half of its sizes.
            lends_sizes: !(located.is_borrowed || (located.is_untyped && has_sizes)),
            inherited: literal(located.inherited)?,
            around: match located.family.tower() {
                Tower::Text if !has_own_rope => located.enclosing.iter().rev().cloned().collect(),
                _ => Vec::new(),
            },
        };
        if config.family.has_own_code {
            config.usage.upstream = "the model's own code";
        }
        config.apply_cases(&located.enclosing)?;
        config.require_rotation()?;
        if let Some(reminder) = config.family.reminder {
            config
                .usage
                .note(NoteKind::Reminder, "model_type", reminder);
        }
        Ok(config)
    }

    /// Settles which of the models that share the row this one is.
    fn apply_cases(&mut self, enclosing: &[Section<'a>]) -> Result<()> {
        for &(when, then) in self.family.cases {
            let mut subject = Subject {
                section: &self.section,
                enclosing,
                switches: Vec::new(),
            };
            let decided = when.decide(&mut subject)?;
            let is_decisive =
                |switch: &Field| decided.as_ref().is_some_and(|d| d.path == switch.path);
            for switch in subject
                .switches
                .iter()
                .filter(|switch| !is_decisive(switch))
            {
                self.usage.mark_used(switch);
            }
            let Some(field) = decided else { continue };
            match then {
                Then::Accept => self.usage.mark_used(&field),
                Then::Change(change) | Then::Depart(change) => {
                    self.family = change(self.family);
                    self.usage.mark_used(&field);
                    if matches!(then, Then::Depart(_)) {
                        self.usage.depart(&field);
                    }
                }
                Then::Scale(parameters) => self.own_scaling = Some((field, parameters)),
                Then::NoRope(reason) => {
                    bail!(NoRotation: "{} = {} means that there is no RoPE: {reason}", field.path, quote(&field.value))
                }
                Then::Refuse(reason) if field.value.is_null() => {
                    bail!(
                        Unsupported: "{} is missing, which is not supported: {reason}",
                        field.path
                    )
                }
                Then::Refuse(reason) => {
                    bail!(
                        Unsupported: "{} = {} is not supported: {reason}",
                        field.path,
                        quote(&field.value)
                    )
                }
            }
        }
        Ok(())
    }

    /// The values that a key has under the family's own names for it.
    pub fn own_values(&self, key: &str) -> Vec<Field<'a>> {
        let computed = self.family.computed.filter(|computed| computed.key == key);
        let computed = computed.and_then(|computed| {
            let mut field = self.section.get(computed.from)?;
            // Any other value is left as it is, for the error to show.
            if let Ok(stated) = field.positive() {
                *field.value.to_mut() = number((computed.formula)(stated));
            }
            Some(field)
        });
        let spelt = self
            .family
            .own_keys(key)
            .filter_map(|path| self.section.at(path));
        computed.into_iter().chain(spelt).collect()
    }

    /// Every value given for a key outside `rope_parameters`, the one that counts first.
    pub fn values(&self, key: &str) -> Vec<Field<'a>> {
        let inherited = Section::root(&self.inherited, Origin::Default).get(key);
        let inherited = inherited.filter(|_| !self.section.is_null(key));
        let mut fields = self.own_values(key);
        fields.extend(self.section.get(key));
        if fields.is_empty() {
            fields.extend(self.stated_around(key));
        }
        fields.extend(inherited.map(Field::into_owned));
        fields
    }

    /// A base or a fraction around a tower that has none. It beats a mere default, as in Fuyu-8B.
    fn stated_around(&self, key: &str) -> Option<Field<'a>> {
        let mut types = self.family.layer_types.iter();
        let is_open = match key {
            PARTIAL => !self.section.is_null(PARTIAL) && !self.has_parameter(PARTIAL),
            _ if key == THETA || types.any(|known| known.theta_key == Some(key)) => {
                !self.has_parameter(THETA)
            }
            _ => false,
        };
        let stated = |outer: &Section<'a>| {
            let objects = ["rope_scaling", "rope_parameters"].map(|name| outer.child(name));
            let inside = objects.iter().flatten().find_map(|object| object.get(key));
            inside.or_else(|| outer.get(key))
        };
        self.around.iter().filter(|_| is_open).find_map(stated)
    }

    fn has_parameter(&self, key: &str) -> bool {
        let has = |object: &Section| {
            object.has(key) || layer_entries(object).any(|(_, entry)| entry.has(key))
        };
        self.parameters.iter().any(has)
    }

    /// The value that counts for a key outside `rope_parameters`.
    pub fn read(&self, key: &str) -> Option<Field<'a>> {
        let field = self.values(key).into_iter().next()?;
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
                        bail!(NoRotation: "{} is null, so this model does not use RoPE", theta.path)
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
        bail!(NoRotation: "this model uses RoPE only when {path} is {on}, got {got}")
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
        bail!(Limit: "{path} may have at most {MAX_PARAMETERS} keys, got {got}")
    }
    Ok(stated)
}
