//! Turns a file and its overrides into rotations and notes.

use std::sync::Arc;

use candle_core::{Result, bail};
use serde_json::Value;

use super::families::{self, Family, Switch};
use super::field::{Field, Section};
use super::json::{self, Document, Object};
use super::layer_plan::LayerPlan;
use super::ledger::{Ledger, is_about_rope};
use super::rotation::{self, Resolution};
use super::sources::Sources;
use super::tower::{self, Located};
use super::{
    Direction, MAX_PARAMETERS, Note, NoteKind, Origin, RopeParameters, RotarySlice, Tower,
};
use crate::Pairing;

/// Everything that the user has said. Each override resolves it afresh.
#[derive(Clone, Debug, Default)]
pub(super) struct Request {
    pub document: Option<Arc<Document>>,
    pub tower: Option<Tower>,
    pub convention: Option<String>,
    pub parameters: RopeParameters,
    pub pairing: Option<Pairing>,
    pub direction: Option<Direction>,
    pub slice: Option<RotarySlice>,
    /// Overrides of keys outside `rope_parameters`.
    pub keys: Object,
}

#[derive(Debug)]
pub(super) struct Resolved {
    pub model_type: Option<&'static str>,
    pub groups: Vec<Group>,
    pub layer_count: Option<usize>,
    pub notes: Vec<Note>,
    family: &'static Family,
    unrotated_types: Vec<String>,
}

/// Layers of one type that rotate alike.
#[derive(Debug)]
pub(super) struct Group {
    pub layer_type: Option<String>,
    pub layers: Vec<usize>,
    pub resolution: Resolution,
}

/// The tower being read, as each step sees it.
pub(super) struct Model<'a> {
    pub request: &'a Request,
    pub family: &'static Family,
    pub tower: Section<'a>,
    /// What the enclosing model gives its tower in place of the family's defaults.
    pub inherited: Section<'a>,
    /// `rope_scaling` and `rope_parameters`, where they are stated, in that order.
    pub stated: Vec<Section<'a>>,
    pub ledger: Ledger,
}

impl Request {
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(key.to_owned(), value.into());
    }

    pub fn resolve(&self) -> Result<Resolved> {
        let (ledger, no_file) = (Ledger::default(), Document::default());
        let document = self.document.as_deref().unwrap_or(&no_file);
        let root = Section::root(&document.root, Origin::File);
        let located = match self.document {
            Some(_) => tower::locate(root, self, &ledger)?,
            None => Located::untyped(root, &families::BUILT_IN_CODE),
        };
        let inherited = json::literal(located.inherited)?;
        let model = Model {
            request: self,
            family: located.family,
            stated: stated_parameters(&located.section)?,
            tower: located.section.clone(),
            inherited: Section::root(&inherited, Origin::Default),
            ledger,
        };
        model.require_rotation()?;

        let plan = LayerPlan::new(&model)?;
        let mut groups = Vec::new();
        for class in &plan.classes {
            match Sources::new(&model, &plan, class).and_then(rotation::resolve) {
                Ok(resolution) => groups.push(Group {
                    layer_type: class.layer_type.clone(),
                    layers: class.layers.clone(),
                    resolution,
                }),
                // A default that no layer uses need not fit this model's sizes.
                Err(_) if class.is_spare => {}
                Err(error) => return Err(error),
            }
        }
        model.audit(&located, &document.conflicts);
        Ok(Resolved {
            model_type: located.model_type,
            groups,
            layer_count: plan.layer_count,
            family: model.family,
            unrotated_types: plan.unrotated_types,
            notes: model.ledger.into_notes(),
        })
    }
}

fn stated_parameters<'a>(tower: &Section<'a>) -> Result<Vec<Section<'a>>> {
    let scaling = tower.section("rope_scaling")?;
    let scaling = scaling.filter(|scaling| !scaling.object.is_empty());
    let stated: Vec<_> = scaling
        .into_iter()
        .chain(tower.section("rope_parameters")?)
        .collect();
    // Each kind of layer looks through all of these keys.
    if let Some(large) = stated.iter().find(|s| s.object.len() > MAX_PARAMETERS) {
        let (path, got) = (&large.path, large.object.len());
        bail!("{path} may have at most {MAX_PARAMETERS} keys, got {got}")
    }
    Ok(stated)
}

impl<'a> Model<'a> {
    /// Every value given for a key outside `rope_parameters`, the one that counts first.
    pub fn candidates(&self, key: &str) -> Vec<Field<'a>> {
        let overridden = Section::root(&self.request.keys, Origin::Override).get(key);
        let own = self.family.own_keys(key).filter_map(|own| self.at(own));
        let common = [self.tower.get(key), self.inherited.get(key)];
        (overridden.into_iter().chain(own))
            .chain(common.into_iter().flatten())
            .collect()
    }

    /// The value that counts for a key outside `rope_parameters`.
    pub fn read(&self, key: &str) -> Option<Field<'a>> {
        let field = self.candidates(key).into_iter().next()?;
        self.ledger.mark_used(&field);
        Some(field)
    }

    pub fn count_or(&self, key: &str, default: usize) -> Result<usize> {
        self.read(key).map_or(Ok(default), |field| field.count())
    }

    fn at(&self, path: &str) -> Option<Field<'a>> {
        match path.split_once('.') {
            Some((outer, key)) => self.tower.child(outer)?.get(key),
            None => self.tower.get(path),
        }
    }

    /// Fails if the config selects another kind of position embedding.
    fn require_rotation(&self) -> Result<()> {
        let (key, on, is_on_by_default) = match self.family.switch {
            Switch::None => return Ok(()),
            Switch::Flag { key, on, default } => (key, Value::from(on), default == on),
            Switch::EmbeddingType(name) => ("position_embedding_type", name.into(), false),
            Switch::NullTheta => {
                let mut places = self.stated.iter().chain([&self.tower]);
                match places.find_map(|section| section.entry("rope_theta")) {
                    Some(theta) if theta.value.is_null() => {
                        return Err(theta.error("is null, so this model does not use RoPE"));
                    }
                    _ => return Ok(()),
                }
            }
        };
        let got = match self.read(key) {
            Some(field) if *field.value != on => json::quote(&field.value),
            None if !is_on_by_default => "no value".to_owned(),
            _ => return Ok(()),
        };
        let path = self.tower.path_of(key);
        bail!("this model uses RoPE only when {path} is {on}, got {got}")
    }

    fn audit(&self, located: &Located, conflicts: &[String]) {
        let ledger = &self.ledger;
        ledger.audit_tower(&self.tower);
        ledger.audit_parameters(&self.request.parameters.section());
        ledger.audit_conflicts(conflicts);
        for (key, field) in located.enclosing.iter().flat_map(Section::fields) {
            if is_about_rope(key) && self.tower.object.get(key) != Some(&field.value) {
                ledger.pass_over(&field, "it is outside the text tower's own config");
            }
        }
        if let Some(reminder) = self.family.reminder {
            ledger.note(NoteKind::Reminder, "model_type", reminder);
        }
    }
}

impl Resolved {
    /// The name under which a layer type's groups are kept, or `None` if layers have no types.
    pub fn find_layer_type(&self, name: &str) -> Result<Option<String>> {
        let name = self
            .family
            .layer_type(name)
            .map_or(name, |known| known.name);
        let mut rotated: Vec<_> = self.groups.iter().flat_map(|g| &g.layer_type).collect();
        if rotated.iter().any(|known| *known == name) {
            return Ok(Some(name.to_owned()));
        }
        let shown = json::printable(name);
        if self.unrotated_types.iter().any(|known| known == name) {
            bail!("layers of type {shown} are not rotated in this model")
        }
        if rotated.is_empty() {
            if matches!(name, families::FULL | families::SLIDING) {
                return Ok(None);
            }
            bail!("this config has no layer types, got the layer type {shown}")
        }
        rotated.sort();
        rotated.dedup();
        let known: Vec<_> = rotated.iter().map(|name| json::printable(name)).collect();
        bail!(
            "the layer type must be one of {}, got {shown}",
            known.join(", ")
        )
    }
}

impl Group {
    pub fn label(&self) -> String {
        let name = json::printable(self.layer_type.as_deref().unwrap_or("one"));
        match self.layers.first() {
            Some(first) => format!("{name} from layer {first}"),
            None => name,
        }
    }
}
