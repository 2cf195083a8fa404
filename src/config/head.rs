//! The size of a head, and how much of it is rotated.

use candle_core::{Result, bail};

use super::families::{Head, OwnHead, Width};
use super::field::Field;
use super::sources::Sources;
use super::{MAX_HEAD_DIM, Origin, json};

const PARTIAL: &str = "partial_rotary_factor";

/// The last dimension of q and k, with the field that an error about it should blame.
pub(super) fn head_dim<'a>(sources: &mut Sources<'a>) -> Result<(usize, Field<'a>)> {
    let field = find_head_dim(sources)?;
    let mut field = sources.record("head_dim", field);
    if field.origin == Origin::Derived {
        field.path = format!("head_dim ({})", field.path);
    }
    Ok((field.whole(2, MAX_HEAD_DIM)?, field))
}

fn find_head_dim<'a>(sources: &mut Sources<'a>) -> Result<Field<'a>> {
    let stated = sources.peek("head_dim");
    if stated
        .as_ref()
        .is_some_and(|field| field.origin == Origin::Override)
    {
        return sources.require("head_dim");
    }
    if let Some(field) = head_dim_of_layer_type(sources)? {
        return Ok(field);
    }
    let is_null = sources.model.tower.is_null("head_dim");
    match sources.family.head {
        Head::Latent(default) => Ok(sources.take_or("qk_rope_head_dim", default)),
        Head::Fixed(default) => Ok(sources.take_or("head_dim", default)),
        Head::FixedUnlessNull(default) if !is_null => Ok(sources.take_or("head_dim", default)),
        Head::Split | Head::FixedUnlessNull(_) | Head::Doubled | Head::EmbedDim
            if stated.is_some() =>
        {
            sources.require("head_dim")
        }
        head => {
            let derived = derive(sources, head)?;
            let reason = format!("this model's heads have {} channels", derived.path);
            sources.confirm("head_dim", (*derived.value).clone(), &reason);
            Ok(derived)
        }
    }
}

/// The older way to size the heads of one layer type, which `per_layer_config` replaces.
fn head_dim_of_layer_type<'a>(sources: &Sources<'a>) -> Result<Option<Field<'a>>> {
    let model = sources.model;
    let own_head = sources.layer_type.and_then(|known| known.own_head);
    Ok(
        match own_head.filter(|_| !model.tower.has("per_layer_config")) {
            None => None,
            Some(OwnHead::Global) => {
                let default = Field::new(Origin::Default, "global_head_dim", 512);
                Some(model.read("global_head_dim").unwrap_or(default))
            }
            Some(OwnHead::SlidingLatent) => {
                let whole = model.count_or("swa_head_dim", 256)?;
                let rest = whole.saturating_sub(model.count_or("swa_qk_nope_head_dim", 192)?);
                let derived =
                    Field::new(Origin::Derived, "swa_head_dim - swa_qk_nope_head_dim", rest);
                Some(model.read("swa_qk_rope_head_dim").unwrap_or(derived))
            }
        },
    )
}

fn derive<'a>(sources: &mut Sources<'a>, head: Head) -> Result<Field<'a>> {
    let family = sources.family;
    let hidden_key = if head == Head::EmbedDim {
        "embed_dim"
    } else {
        "hidden_size"
    };
    let hidden = size(sources, hidden_key, family.hidden_size)?;
    if head == Head::Unsplit {
        return Ok(Field::new(Origin::Derived, "hidden_size", hidden));
    }
    let heads = size(sources, "num_attention_heads", family.heads)?;
    let (formula, value) = match head {
        Head::Doubled => ("2 * hidden_size / num_attention_heads", 2 * hidden / heads),
        Head::EmbedDim => ("embed_dim / num_attention_heads", hidden / heads),
        Head::Downsampled => {
            let rate = sources
                .model
                .count_or("memory_attention_downsample_rate", 1)?;
            (
                "hidden_size / downsample rate / num_attention_heads",
                hidden / rate / heads,
            )
        }
        _ => ("hidden_size / num_attention_heads", hidden / heads),
    };
    Ok(Field::new(Origin::Derived, formula, value))
}

fn size(sources: &mut Sources, key: &'static str, default: usize) -> Result<usize> {
    // Another model's conventions may be borrowed, but not its sizes.
    if sources.model.request.convention.is_some() && sources.peek(key).is_none() {
        let path = sources.model.tower.path_of(key);
        bail!(
            "{path} is missing: state it, or head_dim, in the file or with ConfigReader::head_dim"
        )
    }
    sources.take_or(key, default).count()
}

/// The `dim` of the frequency formula. If it is odd, one more channel than that turns.
pub(super) fn rotary_dim(sources: &mut Sources, head_dim: usize) -> Result<usize> {
    let fraction = sources.peek(PARTIAL).map(|field| field.origin);
    let has_fraction = matches!(fraction, Some(Origin::File | Origin::Override));
    match sources.family.width {
        Width::Whole if fraction != Some(Origin::Override) => {
            let reason = "qk_rope_head_dim gives the number of rotated channels";
            sources.confirm(PARTIAL, 1, reason);
            return Ok(head_dim);
        }
        Width::Channels(default) => {
            sources.add_top_level("rotary_dim", "rotary_dim");
            // In GPT-J, a null stands for the whole head.
            if let Some(default) = default.filter(|_| !sources.model.tower.is_null("rotary_dim")) {
                sources.push_default("rotary_dim", default);
            }
            if !has_fraction && let Some(channels) = sources.take("rotary_dim") {
                return channels.whole(1, head_dim);
            }
        }
        Width::FromProjection if !has_fraction => {
            let projection = sources.model.count_or("projection_dim", 768)?;
            let heads = sources.take_or("num_attention_heads", sources.family.heads);
            let channels = (projection / 2 / heads.count()?).max(32);
            let formula = "max(projection_dim / (2 * num_attention_heads), 32)";
            let field = Field::new(Origin::Derived, formula, channels);
            return sources.record("rotary_dim", field).whole(1, head_dim);
        }
        _ => {}
    }
    let (fraction, field) = rotary_fraction(sources)?;
    match (head_dim as f64 * fraction) as usize {
        0 => Err(field.must_be(format_args!(
            "enough to rotate one of the {head_dim} channels"
        ))),
        channels => {
            let reason = format!("{} takes precedence", field.path);
            sources.confirm("rotary_dim", channels, &reason);
            Ok(channels)
        }
    }
}

pub(super) fn rotary_fraction<'a>(sources: &mut Sources<'a>) -> Result<(f64, Field<'a>)> {
    let of_layer_type = sources.layer_type.and_then(|known| known.partial);
    let default = of_layer_type.or(sources.family.partial).unwrap_or(1.0);
    let field = sources.take_or(PARTIAL, json::number(default));
    match field.positive()? {
        fraction if fraction <= 1.0 => Ok((fraction, field)),
        _ => Err(field.must_be("a partial_rotary_factor of at most 1")),
    }
}
