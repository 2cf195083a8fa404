//! From a model's file to its way of numbering tokens.
//!
//! This runs only when it is asked for, so that a key which only ids need never stops anyone who
//! wants the rotation. A front end says where such keys are, in `places`. Then `values` chooses a
//! value for each, and `recipes` fills in the rule of the model's row.

pub mod places;
mod recipes;
mod values;

use crate::error::{Result, bail};

use super::request::{Request, ResolvedModel};
use super::section::Section;
use crate::models::numbering::decoders::{ALL_AS_TEXT, TEXT};
use crate::models::numbering::recipe::{Recipe, Vision};
use crate::models::numbering::{Ids, Rule};
use crate::positions::Numbering;
use crate::{Origin, Tower, models};
use places::Places;
use values::{MODEL_TYPE, RuleValues};

/// `built` is the file's rotation, or why it has none. Only a rule that numbers everything as
/// text needs it, for the number of axes.
pub fn read(request: &Request, built: Result<&ResolvedModel>) -> Result<Numbering> {
    let stated = Section::root(&request.overrides.numbering, Origin::Override);
    let mut places = request.source.places(&request.overrides)?;
    let rotations = || built.iter().flat_map(|model| &model.classes);
    let frequencies = || rotations().map(|class| &class.rotation.spec.unscaled);
    places.model = places
        .model
        .or(built.as_ref().ok().and_then(|model| model.model_type));
    if let Some(field) = stated.get(MODEL_TYPE) {
        let is_axial = places.is_vision || frequencies().any(|each| !each.accepts_one_axis());
        let tower = if is_axial { Tower::Vision } else { Tower::Text };
        let Some((name, ids)) = models::ids_of(field.text()?, tower) else {
            return Err(field.must_be("a known model that has this config's kind of tower"));
        };
        places.has_defaults &= places.model == Some(name);
        (places.model, places.ids) = (Some(name), ids);
    }
    let axes = frequencies()
        .map(|each| each.axis_count())
        .max()
        .unwrap_or(1);
    let model = places.model.unwrap_or("a model of no known type");
    let rule = choose_rule(&places, model, axes)?;
    if let Recipe::Prompt(prompt) = rule.recipe
        && !matches!(prompt.vision, Vision::Blocks(_))
    {
        built?;
    }
    let values = RuleValues::new(&places, stated, rule, model)?;
    let recipe = recipes::fill_in(rule.recipe, &values, axes)?;
    Ok(Numbering::new(
        recipe,
        model,
        rule.summary,
        values.into_settings(),
    ))
}

fn choose_rule(places: &Places, model: &str, axes: usize) -> Result<&'static Rule> {
    match places.ids {
        Some(Ids::Rule(rule)) => Ok(rule),
        Some(Ids::Refused(reason)) => bail!(Unsupported:
            "the position ids of {model} are not supported: {reason}. Its rotation still works, \
             with ids that you build"
        ),
        None if axes > 1 => bail!(ChoiceNeeded:
            "the position ids of {model} have {axes} axes, and its file gives no rule for them. \
             Read the original model's config.json, or state its model_type and the keys of its \
             rule, such as image_token_id, with ConfigReader::numbering_key"
        ),
        None if places.is_composite => Ok(&ALL_AS_TEXT),
        None => Ok(&TEXT),
    }
}
