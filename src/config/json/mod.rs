//! The front end for JSON: from a document to `Stated`.
//!
//! `tower` finds the part of the file to read and its row in `models`, with the help of `identify`.
//! `layer_list` lists its layers, and `classes` groups those that rotate alike. For each class,
//! `candidates` and `head` collect the values, and `query_scale` reads the scale on q. `unread` lists
//! whatever else looks as if it bears on the rotation, going by `vocabulary`, and `contradictions`
//! says which of those may not be left unread.

mod candidates;
mod classes;
mod conditions;
mod contradictions;
mod head;
mod identify;
mod layer_list;
#[cfg(feature = "candle")]
mod numbering;
mod query_scale;
mod tower;
mod tower_config;
mod unread;
mod vocabulary;

use super::document::Document;
use super::limits::MAX_LAYERS;
#[cfg(feature = "candle")]
use super::numbering::places::Places;
use super::overrides::Overrides;
use super::request::FrontEnd;
use super::section::Section;
use super::stated::{LayerClass, Layers, Stated};
use super::usage::Usage;
use crate::error::{Result, bail};
use crate::setting::Origin;
use candidates::Candidates;
use classes::{Class, Classes};
use tower::Located;
use tower_config::TowerConfig;

const UPSTREAM: &str = "transformers";
/// The keys that count the layers for multi-token prediction.
const DRAFT_KEYS: [&str; 2] = ["num_nextn_predict_layers", "mtp_num_hidden_layers"];

/// The source of a config that is built in code, which has Llama's conventions.
#[derive(Debug)]
pub struct NoFile;

impl FrontEnd for NoFile {
    fn gather<'a>(&'a self, overrides: &'a Overrides) -> Result<Stated<'a>> {
        gather(&Located::in_code(), overrides, Usage::new(UPSTREAM))
    }
}

impl FrontEnd for Document {
    fn gather<'a>(&'a self, overrides: &'a Overrides) -> Result<Stated<'a>> {
        let mut usage = Usage::new(UPSTREAM);
        for path in &self.conflicts {
            let matters = vocabulary::is_about_rope(path) || path.ends_with("_config");
            usage.mark_repeated(path, matters);
        }
        let located = tower::locate(Section::root(&self.root, Origin::File), overrides, &usage)?;
        gather(&located, overrides, usage)
    }

    #[cfg(feature = "candle")]
    fn places<'a>(&'a self, overrides: &'a Overrides) -> Result<Places<'a>> {
        numbering::places(self, overrides)
    }
}

fn gather<'a>(located: &Located<'a>, overrides: &'a Overrides, usage: Usage) -> Result<Stated<'a>> {
    let config = TowerConfig::new(located, overrides, usage)?;
    if let (Some(both), None) = (config.family.open_pairing, overrides.pairing) {
        bail!(
            ChoiceNeeded: "two checkpoints share this config, and their pairing differs: {both}. Give the one \
             for your weights to ConfigReader::pairing"
        )
    }
    let growing_scale = query_scale::read(&config)?;
    let indexer = head::indexer(&config)?;
    let all = Classes::new(&config)?;
    let mut classes = Vec::new();
    for class in &all.rotated {
        match gather_class(&config, &all, class) {
            Err(_) if class.is_spare => {}
            class => classes.push(class?),
        }
    }
    let unread = unread::collect(&config, located, &classes)?;
    let count = |key| config.values(key).first()?.whole(0, MAX_LAYERS).ok();
    let draft_count = DRAFT_KEYS.into_iter().find_map(count).unwrap_or(0);
    let head_count = count("num_attention_heads");
    let (family, usage) = (config.family, config.usage);
    Ok(Stated {
        model_type: located.model_type,
        layers: Layers {
            count: all.layer_count,
            unrotated_types: all.unrotated_types,
            unrotated_attention: all.unrotated_attention,
            draft_count,
            head_count,
            synonyms: family.synonyms().collect(),
        },
        classes,
        growing_scale,
        indexer,
        unread,
        usage,
    })
}

fn gather_class<'a>(
    config: &TowerConfig<'a>,
    all: &Classes<'a>,
    class: &Class,
) -> Result<LayerClass<'a>> {
    let mut candidates = Candidates::new(config, all, class)?;
    head::add_head(&mut candidates)?;
    head::add_width(&mut candidates)?;
    head::add_blocks(&mut candidates);
    Ok(LayerClass {
        layer_type: class.layer_type.clone(),
        layers: class.layers.clone(),
        is_spare: class.is_spare,
        rules: candidates.rules(),
        candidates: candidates.list,
    })
}
