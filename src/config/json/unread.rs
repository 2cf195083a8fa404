//! Lists the keys that look as if they bear on the rotation, and what each would claim of it.

use serde_json::{Value, json};

use super::contradictions::{base_inside, contradiction};
use super::tower::Located;
use super::tower_config::TowerConfig;
use super::vocabulary::{Purpose, Topic, is_about_rope, meant_by, nested_keys};
use crate::config::field::Field;
use crate::config::keys::*;
use crate::config::limits::MAX_ROPE_KEYS;
use crate::config::parameter_object::{stated_type, unread_parameters};
use crate::config::rope_types::RopeType;
use crate::config::section::Section;
use crate::config::stated::{LayerClass, Rank, Refusal, Unread, WHAT_TO_FIND_OUT};
use crate::convention::{Axes, Tower};
use crate::error::{ErrorKind, Result, bail};
use crate::pairing::interleaved_if;

const NOT_READ: &str = "this model does not read it";
const OUTSIDE: &str = "it is outside the text tower's own config";

pub fn collect<'a>(
    config: &TowerConfig<'a>,
    located: &Located<'a>,
    classes: &[LayerClass],
) -> Result<Vec<Unread<'a>>> {
    let mut list = List {
        config,
        located,
        classes,
        all: Vec::new(),
    };
    let tower = &config.section;
    list.add_tower(tower)?;
    let layers = tower.child("per_layer_config");
    if let Some(layers) = &layers {
        for layer in layers.object.keys().filter_map(|key| layers.child(key)) {
            list.add_tower(&layer)?;
        }
    }
    let kind = config.family.tower();
    let sections = located.enclosing.iter().chain([tower]).chain(&layers);
    let read: Vec<_> = sections.map(|section| section.object).collect();
    for (topic, field) in nested_keys(tower, Purpose::Audit(kind), &read)? {
        list.add(topic, field, NOT_READ)?;
    }
    // The keys around a vision tower are the text tower's.
    for outer in located.enclosing.iter().filter(|_| kind == Tower::Text) {
        list.add_enclosing(outer)?;
        for (topic, field) in nested_keys(outer, Purpose::Audit(kind), &read)? {
            list.add(topic, field, OUTSIDE)?;
        }
    }
    Ok(list.all)
}

struct List<'a, 'c> {
    config: &'c TowerConfig<'a>,
    located: &'c Located<'a>,
    classes: &'c [LayerClass<'c>],
    all: Vec<Unread<'a>>,
}

impl<'a> List<'a, '_> {
    fn add_tower(&mut self, tower: &Section<'a>) -> Result<()> {
        let family = &self.config.family;
        for (key, field) in tower.fields() {
            if let Some(misspelt) = self.misspelling(key, &field) {
                self.push(misspelt)?;
                continue;
            }
            let Some(topic) = Topic::of(key).filter(|_| !family.switches_ids_by(key)) else {
                continue;
            };
            match tower.child(key) {
                Some(inner) if matches!(key, "rope_parameters" | "rope_scaling") => {
                    unread_parameters(&inner)
                        .into_iter()
                        .try_for_each(|unread| self.push(unread))?
                }
                Some(inner) if family.reads_inside(key) => {
                    for (_, field) in inner.fields() {
                        self.add(Topic::Rope, field, NOT_READ)?;
                    }
                }
                // These say nothing new where another key gives the size of a head.
                _ if matches!(key, "head_dim" | "hidden_size" | "num_attention_heads") => {}
                _ if topic.is_size() && family.has_own_key(key) => {}
                _ => {
                    let refusal = contradiction(family, key, topic, &field.value);
                    self.add_or_refuse(topic, field, NOT_READ, refusal)?
                }
            }
        }
        Ok(())
    }

    /// Lists the keys of a config that encloses the text tower.
    fn add_enclosing(&mut self, outer: &Section<'a>) -> Result<()> {
        let tower = &self.config.section;
        let lent = [THETA, PARTIAL].map(|key| self.config.values(key));
        for (key, field) in outer.fields() {
            if let Some(misspelt) = self.misspelling(key, &field) {
                self.push(misspelt)?;
                continue;
            }
            let Some(topic) = Topic::of(key) else {
                continue;
            };
            // An enclosing model has sizes of its own.
            let is_own = (topic.is_size() && (tower.has(key) || tower.has(HEAD_DIM)))
                || (topic.is_about_layers() && tower.has(key));
            if is_own || tower.object.get(key) == Some(&field.value) {
                continue;
            }
            let is_inside = |value: &Field| {
                (value.path.strip_prefix(&field.path)).is_some_and(|rest| rest.starts_with('.'))
            };
            let is_parameters = matches!(key, "rope_parameters" | "rope_scaling");
            match outer.child(key).filter(|_| is_parameters) {
                // Someone who adds a scaling to a composite model is apt to put it at the top.
                Some(object) if stated_type(&object).is_some_and(RopeType::scales) => {
                    let path = &tower.path;
                    let message = format!("is outside {path}, which has no scaling: move it there");
                    let refusal =
                        Refusal::new(ErrorKind::ChoiceNeeded, message).unless_stated(&[ROPE_TYPE]);
                    self.add_or_refuse(topic, field, OUTSIDE, Some(refusal))?
                }
                Some(object) if lent.iter().flatten().any(is_inside) => unread_parameters(&object)
                    .into_iter()
                    .try_for_each(|unread| self.push(unread))?,
                _ => self.add(topic, field, OUTSIDE)?,
            }
        }
        Ok(())
    }

    /// A misspelt rope key is an error, unless the tower has the same value under the right one.
    fn misspelling(&self, key: &str, field: &Field<'a>) -> Option<Unread<'a>> {
        let TowerConfig {
            family, section, ..
        } = self.config;
        let meant = meant_by(key, family.rope_keys().filter(|key| is_about_rope(key)))?;
        let is_repeat = (section.get(meant)).is_some_and(|right| right.holds(&field.value));
        let message = format!("is not a key that this model reads: did you mean {meant}?");
        Some(Unread {
            refusal: (!is_repeat).then(|| Refusal::new(ErrorKind::BadValue, message)),
            ..Unread::new(field.clone(), NOT_READ)
        })
    }

    fn add(&mut self, topic: Topic, field: Field<'a>, reason: &'static str) -> Result<()> {
        self.add_or_refuse(topic, field, reason, None)
    }

    fn add_or_refuse(
        &mut self,
        topic: Topic,
        field: Field<'a>,
        reason: &'static str,
        refusal: Option<Refusal>,
    ) -> Result<()> {
        if self.is_harmless(topic, &field) {
            return Ok(());
        }
        self.push(Unread {
            claim: claim(topic, &field.value),
            refusal: self
                .doubt(topic, &field)
                .map(|doubt| Refusal::new(ErrorKind::UnknownModel, doubt))
                .or(refusal),
            ..Unread::new(field, reason)
        })
    }

    fn push(&mut self, unread: Unread<'a>) -> Result<()> {
        if self.all.len() == MAX_ROPE_KEYS {
            let path = &unread.field.path;
            bail!(
                Limit: "a config may have at most {MAX_ROPE_KEYS} rope and size keys, got more at {path}"
            )
        }
        self.all.push(unread);
        Ok(())
    }

    /// Why the value, if it is left unread, shows the file to be of another model.
    fn doubt(&self, topic: Topic, field: &Field) -> Option<String> {
        let Located {
            is_untyped,
            is_stated,
            section,
            ..
        } = self.located;
        if topic.is_size() {
            let is_beside =
                field.path.rsplit_once('.').map_or("", |(outer, _)| outer) == section.path;
            let is_doubtful = *is_untyped || (is_beside && self.default_stands_for(topic));
            return (is_doubtful && self.config.overrides.head_dim.is_none()).then(|| {
                "is a size that is not read, so this file may be of another model than it is taken \
                 for. Check or add its model_type, or state the size of a head with ConfigReader::head_dim"
                    .to_owned()
            });
        }
        (*is_untyped && !is_stated && !topic.is_about_layers()).then(|| {
            format!(
                "does not fit the model that the other keys point to, so this may be another. Add \
                 its own model_type, or state its rotation. {WHAT_TO_FIND_OUT}"
            )
        })
    }

    /// Whether the size of a head rests on the model's default for such a key.
    fn default_stands_for(&self, topic: Topic) -> bool {
        self.classes.iter().any(|class| {
            let of_topic = || {
                class
                    .candidates
                    .iter()
                    .filter(|candidate| Topic::of(candidate.key) == Some(topic))
            };
            of_topic().next().is_some()
                && of_topic().all(|candidate| candidate.rank == Rank::Default)
        })
    }

    /// Whether the key agrees with what is known before the rotation is built.
    fn is_harmless(&self, topic: Topic, field: &Field) -> bool {
        let (config, value) = (self.config, &*field.value);
        let family = &config.family;
        let repeats = |key, default: Option<usize>| match config.values(key).first() {
            Some(known) => field.holds(&known.value),
            None => field.holds(&json!(default)),
        };
        let sizes = family.sizes;
        match topic {
            Topic::UsesRope => field.flag().is_ok_and(|is_on| is_on),
            Topic::Rope => field.path.ends_with("rope_mode") && *value == "3d",
            Topic::ReplacesRope => field.flag().is_ok_and(|is_on| !is_on),
            Topic::Factor => field.holds(&json!(1)),
            Topic::RotatedLayers => {
                let is_set = |flag: &Value| *flag == true || *flag == 1;
                value
                    .as_array()
                    .is_some_and(|flags| flags.iter().all(is_set))
            }
            Topic::UsesMrope => *value == matches!(family.rules.axes, Axes::Mrope(_)),
            Topic::EmbeddingType => matches!(value.as_str(), Some("rope" | "ROPE" | "rotary")),
            Topic::HiddenSize => repeats("hidden_size", sizes.map(|sizes| sizes.0)),
            Topic::HeadCount => repeats("num_attention_heads", sizes.map(|sizes| sizes.1)),
            // A diffusion transformer has several stacks, all of which rotate alike.
            Topic::LayerCount => {
                family.is_only_tower || repeats("num_hidden_layers", Some(family.layer_count))
            }
            Topic::LayerPattern => {
                let is_all_attention = |flags: &Vec<Value>| flags.iter().all(|flag| *flag == 1);
                let is_attention_list = field.path.ends_with("attn_type_list");
                (is_attention_list && value.as_array().is_some_and(is_all_attention))
                    || config.section.has("layer_types")
            }
            _ => false,
        }
    }
}

/// The value that a key would give to one of the rotation's own.
fn claim(topic: Topic, value: &Value) -> Option<(Key, Value)> {
    let key = match topic {
        Topic::Interleaved | Topic::HalfSplit => {
            let pairing = interleaved_if(value.as_bool()? == (topic == Topic::Interleaved));
            return Some((PAIRING, json!(pairing)));
        }
        Topic::EmbeddingType if value == "rope_gptj" || value == "rope_gpt_neox" => {
            return Some((PAIRING, json!(interleaved_if(value == "rope_gptj"))));
        }
        Topic::RopeType => return Some((ROPE_TYPE, value.as_str()?.into())),
        Topic::Rope => return Some((THETA, base_inside(value)?.into())),
        Topic::Theta => THETA,
        Topic::Factor => "factor",
        Topic::Fraction => PARTIAL,
        Topic::RotaryDim | Topic::RotarySlice => ROTARY_DIM,
        Topic::TrainedLength => MAX_LEN,
        Topic::HeadDim | Topic::GlobalHeadDim => HEAD_DIM,
        _ => return None,
    };
    Some((key, value.as_f64()?.into()))
}
