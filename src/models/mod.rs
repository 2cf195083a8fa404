//! What each model does that its file does not say, as transformers 5.27.1, llama.cpp or its own
//! code has it. This is data only: `config` reads a file with the help of its row.
//!
//! The tables hold only what differs from Llama. `row` explains each column, and
//! `docs/architecture.md` how to add a model. GGUF files have names and rows of their own, in `gguf`.

mod builders;
mod containers;
pub mod diffusion;
mod generic;
pub mod gguf;
mod layers;
mod mrope;
pub mod numbering;
mod own_code;
mod refused;
mod row;
mod shared;
mod text;
mod untyped;
mod vision;
mod when;

pub use containers::{Container, Part, TEXT_KEYS};
pub use generic::*;
pub use layers::{Flat, LayerType, OwnHead, Pattern, Place, Rotated, full_if};
pub use refused::{DOES_NOT_ROTATE, HAS_PARTS, WITHOUT_ROPE};
pub use row::{Blocks, Channels, Family, Head, ScaleRule, Switch, Then};
pub use untyped::{ADDED_TYPES, PARAMS, SIGNATURES};
pub use when::When;

use crate::convention::Tower;
use numbering::Ids;

#[derive(Clone, Copy)]
pub enum Known {
    Family(&'static Family),
    Container(&'static Container),
    Refused(&'static str),
}

/// Looks up a `model_type`, and returns the table's own copy of the name too.
pub fn find(model_type: &str) -> Option<(&'static str, Known)> {
    all().find(|(name, _)| *name == model_type)
}

/// What the tables say of the ids of a model's usual tower, and the name of the row that says it.
pub fn ids_of(model_type: &str, tower: Tower) -> Option<(&'static str, Option<Ids>)> {
    match find(model_type)? {
        (name, Known::Family(row)) => (row.tower() == tower).then_some((name, row.ids)),
        (name, Known::Container(row)) if tower == Tower::Text && row.ids.is_some() => {
            Some((name, row.ids))
        }
        (_, Known::Container(row)) => ids_of(row.part(tower, |_| false)?.model_type?, tower),
        (_, Known::Refused(_)) => None,
    }
}

/// The model type that a class such as `GPTNeoXForCausalLM` is named after. In a config that has
/// no towers, `Gemma3` stands for `gemma3_text`.
pub fn of_architecture(class: &str, has_towers: bool) -> Option<(&'static str, Known)> {
    let end = ["For", "LMHead", "Model"]
        .iter()
        .find_map(|word| class.find(word));
    let stem = &class[..end.unwrap_or(class.len())];
    if let Some((_, name)) = untyped::ARCHITECTURES.iter().find(|(odd, _)| *odd == stem) {
        return find(name);
    }
    let named = |suffix: &str| {
        let letters = || {
            stem.bytes()
                .chain(suffix.bytes())
                .filter(u8::is_ascii_alphanumeric)
        };
        let is_alike = |name: &str| {
            let own = name.bytes().filter(u8::is_ascii_alphanumeric);
            (own.map(|c| c.to_ascii_lowercase())).eq(letters().map(|c| c.to_ascii_lowercase()))
        };
        all().find(|(name, _)| is_alike(name))
    };
    named("text").filter(|_| !has_towers).or_else(|| named(""))
}

pub fn all() -> impl Iterator<Item = (&'static str, Known)> {
    let families = [
        text::TEXT,
        mrope::MROPE,
        vision::VISION,
        own_code::OWN_CODE,
        untyped::FORMATS,
        diffusion::DIFFUSION,
    ]
    .into_iter()
    .flatten();
    let families = families.map(|family| (family.names, Known::Family(family)));
    let containers = containers::CONTAINERS
        .iter()
        .map(|row| (row.names, Known::Container(row)));
    let refused = refused::REFUSED.iter().chain(diffusion::REFUSED);
    let refused = refused.map(|&(names, why)| (names, Known::Refused(why)));
    let rows = families.chain(containers).chain(refused);
    rows.flat_map(|(names, known)| names.split_whitespace().map(move |name| (name, known)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::convention::Axes;

    #[test]
    fn no_model_type_has_two_rows() {
        let mut seen = BTreeSet::new();
        for (name, _) in all() {
            assert!(seen.insert(name), "{name}");
        }
    }

    #[test]
    fn every_tower_of_a_container_has_a_row() {
        for container in containers::CONTAINERS {
            let parts = [container.text, container.original_text, container.vision];
            for name in parts.into_iter().filter_map(|part| part?.model_type) {
                assert!(find(name).is_some(), "{name}");
            }
        }
    }

    #[test]
    fn every_row_with_several_axes_has_a_rule_for_ids_or_a_refusal() {
        for (name, known) in all() {
            if let Known::Family(row) = known {
                assert!(row.rules.axes == Axes::One || row.ids.is_some(), "{name}");
            }
        }
    }

    /// Such a decoder's own rule is for text alone, and would refuse the model's images.
    #[test]
    fn every_model_around_a_decoder_with_several_axes_has_a_rule_of_its_own() {
        for container in containers::CONTAINERS {
            let name = container.names.split(' ').next().unwrap();
            if let Some((_, Some(Ids::Rule(rule)))) = ids_of(name, Tower::Text) {
                assert!(!rule.is_for_text_alone(), "{name}");
            }
        }
    }

    #[test]
    fn every_signature_has_a_row() {
        let names = untyped::SIGNATURES.iter().map(|(_, name)| name);
        let names = names.chain(ADDED_TYPES.iter().map(|(.., name)| name));
        for name in names.chain(untyped::ARCHITECTURES.iter().map(|(_, name)| name)) {
            assert!(find(name).is_some(), "{name}");
        }
    }
}
