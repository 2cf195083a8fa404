//! Works out the size of a head, and how many of its channels are rotated.

use crate::error::{Result, bail};

use super::offers::Offers;
use crate::config::field::Field;
use crate::config::keys::{AXES_DIMS, HEAD_DIM, Key, PARTIAL, ROTARY_DIM};
use crate::config::report::Origin;
use crate::config::stated::{Offer, Rank};
use crate::models::{Blocks, Channels, Head, OwnHead};

const HIDDEN: Key = "hidden_size";
const EMBED: Key = "embed_dim";
const HEADS: Key = "num_attention_heads";
const LATENT: Key = "qk_rope_head_dim";

/// Offers the last dimension of q and k.
pub fn add_head(offers: &mut Offers) -> Result<()> {
    for key in [HEAD_DIM, LATENT, HIDDEN, EMBED, HEADS] {
        offers.add_top_level(key, key, Rank::TopLevel);
    }
    if offers.config.overrides.head_dim.is_some() {
        return Ok(());
    }
    if let Some(field) = head_of_layer_type(offers)? {
        replace_head(offers, field, &[]);
        return Ok(());
    }
    let is_null = offers.config.section.is_null(HEAD_DIM);
    match offers.family.head {
        Head::Latent(default) => {
            let field = offers.best_or(LATENT, default);
            replace_head(offers, field, &[LATENT]);
        }
        Head::Stated => {}
        Head::Fixed(default) => offers.add_default(HEAD_DIM, Some(default)),
        Head::FixedUnlessNull(default) if !is_null => offers.add_default(HEAD_DIM, Some(default)),
        Head::Split | Head::FixedUnlessNull(_) | Head::Doubled | Head::EmbedDim
            if offers.best(HEAD_DIM).is_some() => {}
        // With nothing to work it out from, a stated size beats none.
        _ if offers.best(HEAD_DIM).is_some() && lacks_sizes(offers) => {}
        head => {
            let (derived, basis) = derive(offers, head)?;
            for stated in offers.list.iter().filter(|offer| offer.key == HEAD_DIM) {
                let reason = format_args!("this model's heads have {} channels", derived.path);
                let usage = &offers.config.usage;
                usage.confirm(&stated.field, &derived.value, reason);
            }
            replace_head(offers, derived, basis);
        }
    }
    Ok(())
}

/// The model's width and number of heads, if defaults may stand in for them.
fn default_sizes(offers: &Offers) -> Option<(usize, usize)> {
    offers.family.sizes.filter(|_| offers.config.lends_sizes)
}

fn lacks_sizes(offers: &Offers) -> bool {
    let is_missing = |key| offers.best(key).is_none();
    default_sizes(offers).is_none() && (is_missing(HIDDEN) || is_missing(HEADS))
}

/// For a model in which `head_dim` is not the size that is rotated.
fn replace_head<'a>(offers: &mut Offers<'a, '_>, field: Field<'a>, basis: &'static [Key]) {
    offers.list.retain(|offer| offer.key != HEAD_DIM);
    let offer = Offer::new(HEAD_DIM, field, Rank::TopLevel);
    offers.list.push(offer.based_on(basis));
}

/// The older way to size the heads of one layer type, which `per_layer_config` replaces.
fn head_of_layer_type<'a>(offers: &Offers<'a, '_>) -> Result<Option<Field<'a>>> {
    let config = offers.config;
    let own_head = offers.layer_type.and_then(|known| known.own_head);
    let own_head = own_head.filter(|_| !config.section.has("per_layer_config"));
    Ok(match own_head {
        None => None,
        Some(OwnHead::Global) => {
            let default = Field::new(Origin::Default, "global_head_dim", 512);
            Some(config.read("global_head_dim").unwrap_or(default))
        }
        Some(OwnHead::Sliding) => config.read("swa_head_dim"),
        Some(OwnHead::SlidingLatent) => {
            let whole = config.count_or("swa_head_dim", 256)?;
            let rest = whole.saturating_sub(config.count_or("swa_qk_nope_head_dim", 192)?);
            let derived = Field::new(Origin::Derived, "swa_head_dim - swa_qk_nope_head_dim", rest);
            Some(config.read("swa_qk_rope_head_dim").unwrap_or(derived))
        }
    })
}

/// The size of a head from that of the model, and the keys that go into it.
fn derive(offers: &mut Offers, head: Head) -> Result<(Field<'static>, &'static [Key])> {
    let basis: &[Key] = match head {
        Head::Unsplit => &[HIDDEN],
        Head::EmbedDim => &[EMBED, HEADS],
        _ => &[HIDDEN, HEADS],
    };
    let hidden = size(offers, basis[0])?;
    if head == Head::Unsplit {
        return Ok((Field::new(Origin::Derived, HIDDEN, hidden), basis));
    }
    let heads = size(offers, HEADS)?;
    let (formula, value) = match head {
        Head::Doubled => ("2 * hidden_size / num_attention_heads", 2 * hidden / heads),
        Head::EmbedDim => ("embed_dim / num_attention_heads", hidden / heads),
        Head::Downsampled => {
            let config = offers.config;
            let rate = config.count_or("memory_attention_downsample_rate", 1)?;
            let formula = "hidden_size / downsample rate / num_attention_heads";
            (formula, hidden / rate / heads)
        }
        _ => ("hidden_size / num_attention_heads", hidden / heads),
    };
    Ok((Field::new(Origin::Derived, formula, value), basis))
}

fn size(offers: &mut Offers, key: Key) -> Result<usize> {
    let default =
        default_sizes(offers).map(|(width, heads)| if key == HEADS { heads } else { width });
    offers.add_default(key, default);
    let Some(field) = offers.best(key) else {
        let name = offers.family.own_keys(key).next();
        let name = name.filter(|_| offers.family.has_own_code).unwrap_or(key);
        let path = offers.config.section.path_of(name);
        bail!(
            "{path} is missing: state it, or head_dim, in the file or with ConfigReader::head_dim"
        )
    };
    field.count()
}

/// Offers the channels of each position axis, in a model whose axes differ in width.
pub fn add_blocks(offers: &mut Offers) {
    let overridden = offers.config.overrides.head_dim;
    let stated = offers.best(HEAD_DIM).and_then(|field| field.count().ok());
    match (offers.family.blocks, overridden.or(stated)) {
        (Some(Blocks::Listed(channels)), _) => offers.add_default(AXES_DIMS, Some(channels)),
        (Some(Blocks::OfHead(split)), Some(head)) => {
            offers.add_default(AXES_DIMS, Some(split(head)))
        }
        _ => {}
    }
}

/// Offers the number of rotated channels, in a model that counts them.
pub fn add_width(offers: &mut Offers) -> Result<()> {
    match offers.family.channels {
        Channels::Uncounted => {}
        Channels::Counted(default) => {
            offers.add_top_level(ROTARY_DIM, ROTARY_DIM, Rank::TopLevel);
            // transformers turns the count into a fraction only where there is no such key.
            let family = offers.family;
            if family.partial.is_some()
                && !family.has_own_code
                && offers.config.section.is_null(PARTIAL)
            {
                let counts = offers
                    .list
                    .iter_mut()
                    .filter(|offer| offer.key == ROTARY_DIM);
                counts.for_each(|offer| offer.ignored_upstream = true);
            }
            // In GPT-J, a null stands for the whole head.
            let is_null = offers.config.section.is_null(ROTARY_DIM);
            offers.add_default(ROTARY_DIM, default.filter(|_| !is_null));
        }
        Channels::FromProjection => {
            let projection = offers.config.count_or("projection_dim", 768)?;
            let heads = size(offers, HEADS)?;
            let formula = "max(projection_dim / (2 * num_attention_heads), 32)";
            let field = Field::new(Origin::Derived, formula, (projection / 2 / heads).max(32));
            let offer = Offer::new(ROTARY_DIM, field, Rank::TopLevel);
            offers.list.push(offer.based_on(&[HEADS]));
        }
    }
    // Upstream, such a model has the fraction that its count comes to, and no other.
    let number = |key| offers.best(key)?.value.as_f64();
    if offers.family.overlooks(PARTIAL)
        && offers.config.section.has(PARTIAL)
        && let (Some(channels), Some(head)) = (number(ROTARY_DIM), number(HEAD_DIM))
    {
        offers.add_default(PARTIAL, Some(channels / head));
    }
    Ok(())
}
