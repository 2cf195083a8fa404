//! Lays the overrides over what a file states, and ranks the offers.

use candle_core::Result;

use super::choices::Choices;
use super::field::Field;
use super::keys::ROPE_TYPE;
use super::overrides::Overrides;
use super::report::Origin;
use super::scaling::{self, RopeType};
use super::stated::{LayerClass, Offer, Rank, Stated};

/// The values that count for one class of layers.
pub fn choose<'a>(
    stated: &'a Stated,
    class: &'a LayerClass,
    overrides: &'a Overrides,
) -> Result<Choices<'a>> {
    let names = class.layer_type.iter();
    let names = names.flat_map(|name| stated.layers.spellings_of(name));
    let mut offers = overrides.offers(names, class.rules.takes_flat_overrides)?;
    offers.extend(class.offers.iter().cloned());
    offers.sort_by_key(|offer| offer.rank);
    for offer in &offers {
        scaling::check(offer.key, &offer.field)?;
        if offer.rank == Rank::Override && offer.field.value.is_null() {
            // Removing a value is as good as replacing it.
            let removed = offers.iter().filter(|other| other.key == offer.key);
            let removed = removed.filter(|other| other.field.origin == Origin::File);
            for Offer { field, .. } in removed.chain([offer]) {
                stated.usage.mark_used(field);
            }
        }
    }
    let mut carried: Vec<(Field, _)> = Vec::new();
    if let Some(old_type) = replaced_type(&offers) {
        // A preset is the model's default for its own type alone.
        let is_preset = |offer: &Offer| matches!(offer.rank, Rank::FixedPreset | Rank::Preset);
        offers.retain(|offer| !(is_preset(offer) && old_type.has_key(offer.key)));
        let is_stated = |offer: &&Offer| offer.field.origin == Origin::File;
        let own = offers.iter().filter(|offer| old_type.has_key(offer.key));
        carried.extend(
            own.filter(is_stated)
                .map(|offer| (offer.field.clone(), old_type.name())),
        );
    }
    for Offer { field, .. } in &offers {
        carried.extend(
            overrides
                .carried_from(field)
                .map(|old_type| (field.clone(), old_type)),
        );
    }
    let mut choices = Choices::new(offers, class.rules, &stated.usage);
    choices.carried = carried;
    Ok(choices)
}

/// The rope type of the file or the model, if an override names another.
fn replaced_type(offers: &[Offer]) -> Option<&'static RopeType> {
    let named = |is_override| {
        let mut types = offers.iter().filter(|offer| offer.key == ROPE_TYPE);
        let best = types.find(|offer| {
            (offer.rank == Rank::Override) == is_override && !offer.field.value.is_null()
        })?;
        RopeType::named_by(&best.field).ok()
    };
    let (new, old) = (named(true)?, named(false)?);
    (new.name() != old.name()).then_some(old)
}
