//! Runs the steps: gather, then choose and build for each class of layers.

use std::fmt::Debug;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use serde_json::Value;

use super::keys::Key;
#[cfg(feature = "candle")]
use super::numbering::places::Places;
use super::overrides::Overrides;
use super::report::Note;
use super::resolve::build::{ResolvedRotation, build};
use super::resolve::choose::choose;
use super::resolve::indexer;
use super::stated::{GrowingScale, Layers, Refusal, Stated, Unread};
use super::usage::Usage;
use super::value::{printable, quote};
use crate::error::{Error, Result, bail};
use crate::setting::Origin;

/// A file and its overrides. An override can change the classes, so each runs all steps afresh.
#[derive(Clone, Debug)]
pub struct Request {
    pub source: Arc<dyn FrontEnd>,
    pub overrides: Overrides,
}

/// A front end with its file. It is a trait so that a program links only the front ends that it
/// calls, each with its tables of models.
pub trait FrontEnd: Debug + Send + Sync + RefUnwindSafe {
    fn gather<'a>(&'a self, overrides: &'a Overrides) -> Result<Stated<'a>>;

    /// What the file says of position ids, which in most formats is nothing.
    #[cfg(feature = "candle")]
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
        let mut stated = self.source.gather(&self.overrides)?;
        if self.overrides.is_for_indexer {
            indexer::select(&mut stated)?;
        }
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
        self.check_layer_types(&stated.layers, &classes)?;
        for unread in self.overrides.unread().iter().chain(&stated.unread) {
            self.account_for(unread, &classes, &stated.usage)?;
        }
        Ok(ResolvedModel {
            model_type: stated.model_type,
            layers: stated.layers,
            classes,
            growing_scale: stated.growing_scale,
            notes: stated.usage.into_notes(),
        })
    }

    /// Fails on an override for a layer type that no layer has.
    fn check_layer_types(&self, layers: &Layers, classes: &[ResolvedClass]) -> Result<()> {
        let in_use = classes
            .iter()
            .filter(|class| layers.count.is_none() || !class.layers.is_empty());
        let mut known: Vec<_> = in_use
            .filter_map(|class| class.layer_type.as_deref())
            .collect();
        let mut names = self.overrides.parameters.layer_types().into_iter();
        let Some(idle) = names.find(|name| !known.contains(&layers.usual_name(name))) else {
            return Ok(());
        };
        known.sort_unstable();
        known.dedup();
        let remedy = match known.is_empty() {
            true => "give the layers types first, with RopeConfig::with_layer_types".to_owned(),
            false => format!("the types are {}", printable(&known.join(", "))),
        };
        let idle = printable(idle);
        bail!("the override {idle} changes nothing, since no rotated layer has that type: {remedy}")
    }

    /// Refuses or notes a value that no class has used, unless it says what all of them do anyway.
    fn account_for(&self, unread: &Unread, classes: &[ResolvedClass], usage: &Usage) -> Result<()> {
        let Unread { field, claim, .. } = unread;
        let rotations = || classes.iter().map(|class| &class.rotation);
        let holds =
            |(key, value): &(Key, Value)| rotations().all(|rotation| rotation.has(key, value));
        if claim.as_ref().is_some_and(holds) {
            usage.mark_used(field);
        } else if let Some(Refusal {
            kind,
            message,
            unless_stated,
        }) = &unread.refusal
            && !usage.is_used(field)
            && !usage.is_passed_over(field)
            && !self.overrides.ignores(field)
            && !rotations().any(|rotation| unless_stated.iter().any(|key| rotation.states(key)))
        {
            let (path, value) = (&field.path, quote(&field.value));
            let stop = if message.ends_with('?') { "" } else { "." };
            let message = match field.origin {
                Origin::Override => format!("the override {path} = {value} {message}"),
                _ => format!(
                    "{path} = {value} {message}{stop} If the model's code does not use it for this \
                     rotation, give \"{path}\" to ConfigReader::ignore_key"
                ),
            };
            return Err(Error::new(*kind, message));
        }
        usage.pass_over(field, unread.reason);
        Ok(())
    }
}
