//! Lays the overrides over what a file states, and ranks the candidates.

use super::choices::Choices;
use crate::config::keys::ROPE_TYPE;
use crate::config::overrides::Overrides;
use crate::config::rope_types::{self, RopeType};
use crate::config::stated::{Candidate, LayerClass, Rank, Stated};
use crate::error::Result;
use crate::setting::Origin;

/// The values that count for one class of layers.
pub fn choose<'a>(
    stated: &'a Stated,
    class: &'a LayerClass,
    overrides: &'a Overrides,
) -> Result<Choices<'a>> {
    let names = class.layer_type.iter();
    let names = names.flat_map(|name| stated.layers.spellings_of(name));
    let mut candidates = overrides.candidates(names, class.rules.takes_flat_overrides)?;
    candidates.extend(class.candidates.iter().cloned());
    candidates.sort_by_key(|candidate| candidate.rank);
    for candidate in &candidates {
        rope_types::check(candidate.key, &candidate.field)?;
        if candidate.rank == Rank::Override && candidate.field.value.is_null() {
            // Removing a value is as good as replacing it.
            let removed = candidates.iter().filter(|other| other.key == candidate.key);
            let removed = removed.filter(|other| other.field.origin == Origin::File);
            for Candidate { field, .. } in removed.chain([candidate]) {
                stated.usage.mark_used(field);
            }
        }
    }
    let old_type = replaced_type(&candidates);
    candidates.retain(
        |Candidate {
             key, field, rank, ..
         }| {
            let is_stale =
                *rank != Rank::Override && old_type.is_some_and(|old| old.takes_along(key));
            if is_stale {
                stated.usage.mark_used(field);
            }
            !is_stale
        },
    );
    let replaces_scaling = old_type.is_some_and(RopeType::scales);
    Ok(Choices::new(
        candidates,
        replaces_scaling,
        class.rules,
        &stated.usage,
    ))
}

/// The rope type of the file or the model, if an override names another.
fn replaced_type(candidates: &[Candidate]) -> Option<&'static RopeType> {
    let named = |is_override| {
        let mut types = candidates
            .iter()
            .filter(|candidate| candidate.key == ROPE_TYPE);
        let best = types.find(|candidate| {
            (candidate.rank == Rank::Override) == is_override && !candidate.field.value.is_null()
        })?;
        RopeType::named_by(&best.field).ok()
    };
    let (new, old) = (named(true)?, named(false)?);
    (new.name() != old.name()).then_some(old)
}
