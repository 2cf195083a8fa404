//! Runs the steps: gather, then choose and build for each class of layers.

use std::sync::Arc;

use candle_core::Result;

use super::build::{Built, build};
use super::choose::choose;
use super::json::{self, document::Document};
use super::overrides::Overrides;
use super::report::Note;
use super::stated::{Layers, Stated};

/// A file and its overrides. An override can change the classes, so each runs all steps afresh.
#[derive(Clone, Debug)]
pub struct Request {
    pub source: Source,
    pub overrides: Overrides,
}

#[derive(Clone, Debug)]
pub enum Source {
    /// There is no file.
    Code,
    Json(Arc<Document>),
}

#[derive(Debug)]
pub struct BuiltModel {
    pub model_type: Option<&'static str>,
    pub layers: Layers,
    pub classes: Vec<BuiltClass>,
    pub notes: Vec<Note>,
}

#[derive(Debug)]
pub struct BuiltClass {
    pub layer_type: Option<String>,
    pub layers: Vec<usize>,
    pub rotation: Built,
}

impl Request {
    pub fn run(&self) -> Result<BuiltModel> {
        let stated = self.gather()?;
        let mut classes = Vec::new();
        for class in &stated.classes {
            match choose(&stated, class, &self.overrides).and_then(build) {
                Ok(rotation) => classes.push(BuiltClass {
                    layer_type: class.layer_type.clone(),
                    layers: class.layers.clone(),
                    rotation,
                }),
                Err(_) if class.is_spare => {}
                Err(error) => return Err(error),
            }
        }
        for unread in stated.unread.iter().chain(&self.overrides.unread()) {
            stated.usage.pass_over(&unread.field, unread.reason);
        }
        Ok(BuiltModel {
            model_type: stated.model_type,
            layers: stated.layers,
            classes,
            notes: stated.usage.into_notes(),
        })
    }

    fn gather(&self) -> Result<Stated<'_>> {
        match &self.source {
            Source::Code => json::gather(None, &self.overrides),
            Source::Json(document) => json::gather(Some(document), &self.overrides),
        }
    }
}
