//! What each model type does that its `config.json` does not say, as transformers 5.27.1 has it.
//!
//! The tables hold only what differs from Llama. `row` explains each column, and
//! `docs/models.md` how to add a model.

mod containers;
mod layers;
mod mrope;
mod refused;
mod row;
mod setters;
mod shared;
mod text;
mod vision;

pub(super) use containers::{Container, Part};
pub(super) use layers::{Flat, LayerType, OwnHead, Pattern, Place, Rotated};
pub(super) use row::{Channels, Family, Head, Switch};

/// For a file without a `model_type`: Llama, with the older spellings that are unambiguous.
pub(super) static UNTYPED: Family = row::family("").generic().channels(None).keys(&[
    ("rope_theta", "rotary_emb_base"),
    ("partial_rotary_factor", "rotary_pct"),
    ("hidden_size", "n_embd"),
    ("num_attention_heads", "n_head"),
]);

/// For a config without a file, which has no layers and no length until it is given them.
pub(super) static BUILT_IN_CODE: Family = row::family("").generic().layers(0).no_length();

#[derive(Clone, Copy)]
pub(super) enum Known {
    Family(&'static Family),
    Container(&'static Container),
    Refused(&'static str),
}

/// Looks up a `model_type`, and returns the table's own copy of the name too.
pub(super) fn find(model_type: &str) -> Option<(&'static str, Known)> {
    all().find(|(name, _)| *name == model_type)
}

fn all() -> impl Iterator<Item = (&'static str, Known)> {
    let families = text::TEXT.iter().chain(mrope::MROPE).chain(vision::VISION);
    let families = families.map(|family| (family.names, Known::Family(family)));
    let containers = containers::CONTAINERS
        .iter()
        .map(|row| (row.names, Known::Container(row)));
    let refused = refused::REFUSED
        .iter()
        .map(|&(names, why)| (names, Known::Refused(why)));
    let rows = families.chain(containers).chain(refused);
    rows.flat_map(|(names, known)| names.split_whitespace().map(move |name| (name, known)))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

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
            for part in container.text.iter().chain(&container.vision) {
                assert!(find(part.model_type).is_some(), "{}", part.model_type);
            }
        }
    }
}
