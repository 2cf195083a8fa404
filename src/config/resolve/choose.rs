//! Lays the overrides over what a file states, and ranks the offers.

use crate::error::Result;

use super::choices::Choices;
use super::scaling::{self, RopeType};
use crate::config::keys::ROPE_TYPE;
use crate::config::overrides::Overrides;
use crate::config::report::Origin;
use crate::config::stated::{LayerClass, Offer, Rank, Stated};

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
    let old_type = replaced_type(&offers);
    let of_old_type = |offer: &Offer| old_type.filter(|old_type| old_type.has_key(offer.key));
    // A preset is the model's default for its own type alone.
    let is_preset = |offer: &Offer| matches!(offer.rank, Rank::FixedPreset | Rank::Preset);
    offers.retain(|offer| !(is_preset(offer) && of_old_type(offer).is_some()));
    let carried = offers.iter().filter_map(|offer| {
        let stated_for = match offer.field.origin {
            Origin::File => of_old_type(offer).map(RopeType::name),
            _ => overrides.carried_from(&offer.field),
        };
        Some((offer.field.clone(), stated_for?))
    });
    let carried = carried.collect();
    Ok(Choices::new(offers, carried, class.rules, &stated.usage))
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
