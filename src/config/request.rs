//! Runs the steps: gather, then choose and build for each class of layers.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use serde_json::Value;

use super::keys::Key;
use super::numbering::places::Places;
use super::overrides::Overrides;
use super::report::{Note, NoteKind};
use super::resolve::build::{ResolvedRotation, build};
use super::resolve::choose::choose;
use super::stated::{GrowingScale, Layers, Stated, Unread};
use super::usage::Usage;
use super::value::quote;
use crate::error::{Result, bail};

/// A file and its overrides. An override can change the classes, so each runs all steps afresh.
#[derive(Clone, Debug)]
pub struct Request {
    pub source: Arc<dyn FrontEnd>,
    pub overrides: Overrides,
    /// Whether a value with no effect is an error.
    pub is_strict: bool,
}

/// A front end with its file. It is a trait so that a program links only the front ends that it
/// calls, each with its tables of models.
pub trait FrontEnd: Debug + Send + Sync + RefUnwindSafe {
    fn gather<'a>(&'a self, overrides: &'a Overrides) -> Result<Stated<'a>>;

    /// What the file says of position ids, which in most formats is nothing.
    fn places<'a>(&'a self, _: &'a Overrides) -> Result<Places<'a>> {
        Ok(Places::default())
    }
}

#[derive(Debug)]
pub struct ResolvedModel {
    pub model_type: Option<&'static str>,
    pub layers: Layers,
    pub classes: Vec<ResolvedClass>,
    pub growing_scale: Option<GrowingScale>,
    pub notes: Vec<Note>,
}

#[derive(Debug)]
pub struct ResolvedClass {
    pub layer_type: Option<String>,
    pub layers: Vec<usize>,
    pub rotation: ResolvedRotation,
}

impl Request {
    pub fn run(&self) -> Result<ResolvedModel> {
        let stated = self.source.gather(&self.overrides)?;
        let mut classes = Vec::new();
        for class in &stated.classes {
            match choose(&stated, class, &self.overrides).and_then(build) {
                Ok(rotation) => classes.push(ResolvedClass {
                    layer_type: class.layer_type.clone(),
                    layers: class.layers.clone(),
                    rotation,
                }),
                Err(_) if class.is_spare => {}
                Err(error) => return Err(error),
            }
        }
        for unread in stated.unread.iter().chain(&self.overrides.unread()) {
            account_for(unread, &classes, &stated.usage)?;
        }
        let notes = stated.usage.into_notes();
        let mut idle = notes.iter().filter(|note| note.kind == NoteKind::NoEffect);
        if let Some(note) = idle.next().filter(|_| self.is_strict) {
            bail!("a strict reader needs every value to have an effect, but {note}")
        }
        Ok(ResolvedModel {
            model_type: stated.model_type,
            layers: stated.layers,
            classes,
            growing_scale: stated.growing_scale,
            notes,
        })
    }
}

/// Reports a value that no class has used, unless it says what all of them do anyway.
fn account_for(unread: &Unread, classes: &[ResolvedClass], usage: &Usage) -> Result<()> {
    let Unread { field, claim, .. } = unread;
    let holds =
        |(key, value): &(Key, Value)| classes.iter().all(|class| class.rotation.has(key, value));
    if claim.as_ref().is_some_and(holds) {
        usage.mark_used(field);
    } else if let Some(refusal) = &unread.refusal
        && !usage.is_used(field)
        && !usage.is_passed_over(field)
    {
        bail!("{} = {} {refusal}", field.path, quote(&field.value))
    }
    usage.pass_over(field, unread.reason);
    Ok(())
}

pub type BuiltModel = ResolvedModel;
