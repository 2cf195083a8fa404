//! The front end for JSON: from a document to `Stated`.
//!
//! `tower` finds the part of the file to read and its row in `models`. `layer_list` lists its
//! layers, and `classes` groups those that rotate alike. For each class, `offers` and `head`
//! collect the values. `unread` lists whatever else looks as if it bears on the rotation,
//! going by `vocabulary`.

mod classes;
mod conditions;
pub mod document;
mod head;
mod layer_list;
mod offers;
pub mod parameter_object;
pub mod section;
mod tower;
mod tower_config;
mod unread;
mod vocabulary;

use candle_core::Result;

use super::overrides::Overrides;
use super::report::Origin;
use super::resolve::usage::Usage;
use super::stated::{LayerClass, Layers, Stated};
use classes::{Class, Classes};
use document::Document;
use offers::Offers;
use section::Section;
use tower::Located;
use tower_config::TowerConfig;

/// Without a document, this gathers the conventions of a config that is built in code.
pub fn gather<'a>(document: Option<&'a Document>, overrides: &'a Overrides) -> Result<Stated<'a>> {
    let usage = Usage::new("transformers");
    let located = match document {
        Some(document) => {
            let root = Section::root(&document.root, Origin::File);
            tower::locate(root, overrides, &usage)?
        }
        None => Located::in_code(),
    };
    let config = TowerConfig::new(&located, overrides, usage)?;
    let all = Classes::new(&config)?;
    let mut classes = Vec::new();
    for class in &all.rotated {
        match gather_class(&config, &all, class) {
            Err(_) if class.is_spare => {}
            class => classes.push(class?),
        }
    }
    let unread = unread::collect(&config, &located)?;
    let (family, mut usage) = (config.family, config.usage);
    for path in document.iter().flat_map(|document| &document.conflicts) {
        usage.mark_repeated(
            path,
            vocabulary::is_about_rope(path) || path.ends_with("_config"),
        );
    }
    Ok(Stated {
        model_type: located.model_type,
        layers: Layers {
            count: all.layer_count,
            unrotated_types: all.unrotated_types,
            synonyms: family.synonyms().collect(),
        },
        classes,
        unread,
        usage,
    })
}

fn gather_class<'a>(
    config: &TowerConfig<'a>,
    all: &Classes<'a>,
    class: &Class,
) -> Result<LayerClass<'a>> {
    let mut offers = Offers::new(config, all, class)?;
    head::add_head(&mut offers)?;
    head::add_width(&mut offers)?;
    head::add_blocks(&mut offers);
    Ok(LayerClass {
        layer_type: class.layer_type.clone(),
        layers: class.layers.clone(),
        is_spare: class.is_spare,
        rules: offers.rules(),
        offers: offers.list,
    })
}
