//! Lays the overrides over what a file states, and ranks the offers.

use candle_core::Result;

use super::choices::Choices;
use super::overrides::Overrides;
use super::scaling;
use super::stated::{LayerClass, Stated};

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
    }
    Ok(Choices::new(offers, class.rules, &stated.usage))
}
