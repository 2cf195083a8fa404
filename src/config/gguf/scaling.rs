//! The `rope.scaling` keys and the factor tensors of one class of layers.

use candle_core::{Result, bail};

use super::header::{FREQUENCY_FACTORS, LONG_FACTORS, SHORT_FACTORS};
use super::offers::Offers;
use crate::config::field::Field;
use crate::config::keys::{self, Key, ROPE_TYPE, ROTARY_DIM, TRAINED_LEN};
use crate::config::report::{NoteKind, Origin};
use crate::config::stated::{Offer, Rank};
use crate::config::value::number;
use crate::frequencies::yarn;
use crate::models::gguf::{Factors, Scaling, SlidingScaling, Width};

const TYPE: &str = "rope.scaling.type";
const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";

/// The tensors that divide the frequencies.
enum Divisors<'a> {
    None,
    Always(Field<'a>),
    ByLength { short: Field<'a>, long: Field<'a> },
}

pub(super) fn add(offers: &mut Offers) -> Result<()> {
    let stated = offers.keys;
    let rope_type = stated.get(TYPE);
    // With no type, a factor is linear.
    let name = rope_type.as_ref().map_or(Ok("linear"), Field::text)?;
    if let Some(field) = &rope_type
        && !matches!(name, "none" | "linear" | "yarn" | "longrope")
    {
        return Err(field.must_be("one of none, linear, yarn or longrope"));
    }
    let scaling = match offers.row.scaling {
        Scaling::Never | Scaling::NorBase => SlidingScaling::Plain,
        _ => (offers.sliding).map_or(SlidingScaling::Scaled, |sliding| sliding.scaling),
    };
    let (factor, divisors) = (factor(offers, name)?, divisors(offers)?);
    let is_scaled = scaling == SlidingScaling::Scaled;
    let is_yarn = is_scaled && name == "yarn";
    let ours = match (&factor, &divisors) {
        _ if is_yarn => "yarn",
        (Some(_), _) if is_scaled => "linear",
        (_, Divisors::ByLength { .. }) => "longrope",
        _ => "default",
    };
    match &rope_type {
        Some(field) if is_scaled || name == "none" => offers.add_translated(ROPE_TYPE, field, ours),
        _ if ours == "default" => {}
        _ => offers.add_derived(ROPE_TYPE, "the keys and tensors of the file".into(), ours),
    }
    if let (Some(field), Divisors::None, "longrope") = (&rope_type, &divisors, name) {
        let message = format_args!(
            "{} is longrope, but the file has no factor tensors for it: set short_factor and \
             long_factor from the model's config.json",
            field.path
        );
        stated.usage.note(NoteKind::Reminder, &field.path, message);
    }

    add_trained_len(offers);
    if is_yarn {
        add_yarn(offers, factor.as_ref().map_or(Ok(1.0), Field::positive)?)?;
    }
    offers.add_stated("factor", factor.filter(|_| is_scaled));
    add_divisors(offers, divisors, ours == "longrope");
    let has_multiplier =
        scaling != SlidingScaling::Plain && offers.row.scaling != Scaling::Compressed;
    let multiplier = other_than_one(offers, "rope.scaling.attn_factor").filter(|_| has_multiplier);
    if ours == "longrope" {
        match multiplier {
            Some(field) => offers.add_preset("attention_factor", field),
            None => offers.add_preset_default("attention_factor", 1),
        }
    } else {
        offers.add_stated(keys::ATTENTION_MULTIPLIER, multiplier);
    }
    Ok(())
}

/// The stretch of the context, if there is one.
fn factor<'a>(offers: &Offers<'a, '_>, rope_type: &str) -> Result<Option<Field<'a>>> {
    const KEYS: [&str; 2] = ["rope.scaling.factor", "rope.scale_linear"];
    let stated = offers.keys;
    let Some(key) = KEYS.into_iter().find(|key| stated.get(key).is_some()) else {
        return Ok(None);
    };
    if let (Some(winner), Some(older)) = (stated.get(KEYS[0]), stated.get(KEYS[1])) {
        let reason = format_args!("{} takes precedence", winner.path);
        stated.usage.confirm(&older, &winner.value, reason);
    }
    let Some(factor) = stated.nonzero(key).and(other_than_one(offers, key)) else {
        return Ok(None);
    };
    factor.positive()?;
    if rope_type == "none" {
        stated.usage.pass_over(&factor, "the scaling type is none");
        return Ok(None);
    }
    Ok(Some(factor))
}

fn other_than_one<'a>(offers: &Offers<'a, '_>, key: &str) -> Option<Field<'a>> {
    let field = offers.keys.get(key)?;
    if field.holds(&1.into()) {
        offers.keys.usage.mark_used(&field);
        return None;
    }
    Some(field)
}

fn add_trained_len(offers: &mut Offers) {
    let stated = offers.keys;
    let trained_len = stated.nonzero("rope.scaling.original_context_length");
    if let (Some(trained_len), Some(max_len)) = (&trained_len, stated.get("context_length"))
        && trained_len.holds(&max_len.value)
    {
        stated.usage.mark_used(trained_len);
    }
    offers.add_stated(TRAINED_LEN, trained_len);
}

fn add_yarn(offers: &mut Offers, factor: f64) -> Result<()> {
    use Scaling::*;
    let (stated, scaling) = (offers.keys, offers.row.scaling);
    offers.add_preset_default("factor", 1);
    let reads_betas = matches!(scaling, Betas | Mistral | Grok);
    for (key, name, is_read) in [
        ("beta_fast", "rope.scaling.yarn_beta_fast", reads_betas),
        ("beta_slow", "rope.scaling.yarn_beta_slow", reads_betas),
        ("truncate", "rope.scaling.yarn_truncate", false),
    ] {
        add_departing(offers, key, stated.get(name), !is_read);
    }
    if scaling == Grok {
        offers.add_preset_default("beta_fast", 8);
    }
    match other_than_one(offers, "rope.scaling.yarn_ext_factor") {
        Some(field) if scaling == Grok => return Err(field.must_be("1, for YaRN's usual ramp")),
        Some(field) => stated.usage.pass_over(&field, "only Grok has that factor"),
        None => {}
    }

    let magnitude = add_mscales(offers, factor)?;
    let Some(field) = stated.get("rope.scaling.yarn_attn_factor") else {
        return Ok(());
    };
    let is_near = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-6;
    let value = field.positive()?;
    // The converter writes two keys of a config.json here: `attention_factor`, which replaces
    // YaRN's magnitude, and `attn_factor`, which multiplies it and which transformers ignores.
    // Grok has the second, and so has a model whose value exactly cancels the magnitude.
    if scaling == Grok || (factor > 1.0 && value != 1.0 && is_near(value * magnitude, 1.0)) {
        let reason = "it multiplies YaRN's magnitude, which llama.cpp does not do";
        stated.usage.confirm(&field, &1.into(), reason);
    } else {
        add_departing(
            offers,
            "attention_factor",
            Some(field),
            !is_near(value, magnitude),
        );
    }
    Ok(())
}

/// Offers what changes YaRN's magnitude, and returns that.
fn add_mscales(offers: &mut Offers, factor: f64) -> Result<f64> {
    use Scaling::*;
    let (stated, scaling) = (offers.keys, offers.row.scaling);
    let is_deepseek = matches!(scaling, DeepSeek | DeepSeek2 | Glm);
    offers.rules.scales_softmax = is_deepseek;
    offers.rules.attention_factor_scales_softmax = is_deepseek;
    if scaling == Compressed {
        offers.add_preset_default("attention_factor", 1);
        return Ok(1.0);
    }
    let field = stated.nonzero(LOG_MULTIPLIER);
    let Some(field) = field.filter(|_| is_deepseek || matches!(scaling, Mistral | MistralLarge))
    else {
        return Ok(yarn::magnitude(factor, 1.0));
    };
    let mut all_dim = field.positive()?;
    if is_deepseek {
        all_dim *= 10.0;
        stated.usage.mark_used(&field);
        let formula = format!("10 * {}", field.path);
        offers.add_preset(
            "mscale_all_dim",
            Field::new(Origin::Derived, formula, number(all_dim)),
        );
    } else {
        offers.add_stated("mscale_all_dim", Some(field.clone()));
    }
    if scaling == Glm {
        stated.usage.depart(&field);
    }
    // The file does not hold `mscale`.
    let mscale = if scaling == DeepSeek2 { all_dim } else { 1.0 };
    offers.add_preset_default("mscale", number(mscale));
    Ok(yarn::magnitude(factor, mscale) / yarn::magnitude(factor, all_dim))
}

fn add_departing<'a>(
    offers: &mut Offers<'a, '_>,
    key: Key,
    field: Option<Field<'a>>,
    is_ignored: bool,
) {
    let offer = field.map(|field| Offer::new(key, field, Rank::Parameters));
    (offers.list).extend(offer.map(|offer| offer.ignored_upstream_if(is_ignored)));
}

fn divisors<'a>(offers: &Offers<'a, '_>) -> Result<Divisors<'a>> {
    let (file, factors) = (offers.keys.file, offers.row.factors);
    match factors {
        Factors::Never => return Ok(Divisors::None),
        Factors::GlobalLayers | Factors::RequiredInGlobalLayers if offers.sliding.is_some() => {
            return Ok(Divisors::None);
        }
        _ => {}
    }
    let tensor = |name| {
        file.tensor(name)
            .map(|field| of_rotated_pairs(offers, field))
    };
    match [FREQUENCY_FACTORS, SHORT_FACTORS, LONG_FACTORS].map(tensor) {
        [Some(always), ..] => Ok(Divisors::Always(always)),
        [_, Some(short), Some(long)] => Ok(Divisors::ByLength { short, long }),
        _ if file.missing_part.is_some() => bail!(
            "the model is split into {count} files, and one that was not given, such as the one \
             whose name ends in -{part:05}-of-{count:05}.gguf, may hold factors of its rotation: \
             pass them all to ConfigReader::read_gguf_parts",
            count = file.part_count,
            part = file.missing_part.unwrap_or_default()
        ),
        [_, Some(_), None] => bail!("{SHORT_FACTORS} needs {LONG_FACTORS}, which is missing"),
        [_, None, Some(_)] => bail!("{LONG_FACTORS} needs {SHORT_FACTORS}, which is missing"),
        _ if factors == Factors::RequiredInGlobalLayers => {
            bail!("this architecture needs the tensor {FREQUENCY_FACTORS}, which is missing")
        }
        _ => Ok(Divisors::None),
    }
}

/// Where global layers rotate half as much as sliding ones, the tensor is sized for those.
fn of_rotated_pairs<'a>(offers: &Offers, mut tensor: Field<'a>) -> Field<'a> {
    let width = offers.list.iter().find(|offer| offer.key == ROTARY_DIM);
    if offers.row.width == Width::HalvedInGlobalLayers
        && let Some(width) = width.and_then(|offer| offer.field.value.as_u64())
        && let Some(entries) = tensor.value.to_mut().as_array_mut()
    {
        entries.truncate(width as usize / 2);
    }
    tensor
}

fn add_divisors<'a>(offers: &mut Offers<'a, '_>, divisors: Divisors<'a>, is_the_type: bool) {
    match divisors {
        Divisors::None => {}
        Divisors::Always(field) => offers.add_stated(keys::DIVISORS, Some(field)),
        Divisors::ByLength { short, long } => {
            let message = format_args!(
                "{} is used once the sequence outgrows the trained length, as in transformers, \
                 though llama.cpp goes by its context size; RotaryEmbedding::pinned does that too",
                long.path
            );
            (offers.keys.usage).note(NoteKind::Departure, &long.path, message);
            let (short_key, long_key) = match is_the_type {
                true => ("short_factor", "long_factor"),
                false => (keys::DIVISORS, keys::LONG_DIVISORS),
            };
            offers.add_stated(short_key, Some(short));
            offers.add_stated(long_key, Some(long));
        }
    }
}
