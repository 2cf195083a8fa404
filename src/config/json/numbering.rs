//! Finds a model's rule for ids, and the parts of its config that may hold the keys of that rule.

use crate::error::Result;

use super::tower;
use super::tower_config::TowerConfig;
use crate::config::document::{Document, literal};
use crate::config::numbering::places::Places;
use crate::config::overrides::Overrides;
use crate::config::section::Section;
use crate::config::usage::Usage;
use crate::{Origin, Tower};

pub fn places<'a>(document: &'a Document, overrides: &'a Overrides) -> Result<Places<'a>> {
    // The rotation has already given these notes.
    let usage = Usage::new(super::UPSTREAM);
    let root = Section::root(&document.root, Origin::File);
    let located = tower::locate(root, overrides, &usage)?;
    let family = TowerConfig::new(&located, overrides, usage)?.family;
    let own = &located.section;
    let mut places = Places {
        model: located.model_type,
        ids: family.ids,
        is_vision: family.tower() == Tower::Vision,
        is_composite: !(located.composites.is_empty() && located.enclosing.is_empty()),
        has_defaults: overrides.convention.is_none(),
        inherited: literal(located.inherited)?,
        home: Some(own.clone()),
        vision: Some(own.clone()),
        all: located.enclosing.iter().chain([own]).cloned().collect(),
    };
    if !places.is_vision {
        // The whole model numbers a prompt, and its decoder is handed the ids.
        let composites = &located.composites;
        let ruling = composites.iter().find(|(_, row, _)| row.ids.is_some());
        if let Some((name, row, section)) = ruling.or(composites.last()) {
            (places.model, places.ids) = (Some(*name), row.ids.or(family.ids));
            places.home = Some(section.clone());
        } else if let Some(outer) = located.enclosing.last() {
            places.home = Some(outer.clone());
        }
        places.vision = (places.home.as_ref()).and_then(|home| home.child("vision_config"));
        places.all.extend(places.vision.clone());
    }
    Ok(places)
}
