//! Reads the keys of each rope type.

mod extras;

use crate::config::field::Field;
use crate::config::keys::*;
use crate::config::resolve::choices::Choices;
use crate::config::rope_types::{Formula, RopeType, divisors};
use crate::config::value::number;
use crate::error::{Result, bail};
use crate::frequencies::{LengthSwitch, Scaling, longrope_magnitude, yarn_magnitude, yarn_ramp};
use crate::setting::Origin;

pub fn read(rope_type: &RopeType, choices: &mut Choices, base: &Base) -> Result<Scaled> {
    let reader = match rope_type.formula {
        Formula::Unscaled => return extras::add(Scaled::none(), choices, base),
        Formula::Linear => linear,
        Formula::Dynamic => dynamic,
        Formula::Yarn => yarn,
        Formula::LongRope => longrope,
        Formula::Llama3 => llama3,
        Formula::Proportional => proportional,
        Formula::SteppedNtk => stepped_ntk,
        Formula::GteNtk => gte_ntk,
    };
    let scaled = reader(choices, base)?.with_model_factors(choices, base)?;
    extras::add(scaled, choices, base)
}

/// The unscaled rotation.
pub struct Base<'a> {
    pub rope_type: &'static str,
    pub theta: Field<'a>,
    pub rotary_dim: usize,
    pub max_len: Option<usize>,
}

pub struct Scaled {
    pub scalings: Vec<Scaling>,
    pub attention_factor: LengthSwitch<f64>,
    pub softmax_scale_factor: f64,
}

impl Scaled {
    pub fn none() -> Self {
        Self {
            scalings: Vec::new(),
            attention_factor: LengthSwitch::constant(1.0),
            softmax_scale_factor: 1.0,
        }
    }

    fn new(scaling: Scaling, attention_factor: f64) -> Self {
        Self {
            scalings: vec![scaling],
            attention_factor: LengthSwitch::constant(attention_factor),
            softmax_scale_factor: 1.0,
        }
    }

    /// Adds the factors that some models apply under any scaling.
    fn with_model_factors(mut self, choices: &mut Choices, base: &Base) -> Result<Self> {
        if has_mscales(choices, base) {
            self.attention_factor = LengthSwitch {
                threshold: trained_len(choices, base)?,
                short: choices.require("short_mscale")?.positive()?,
                long: choices.require("long_mscale")?.positive()?,
            };
        }
        self.softmax_scale_factor = softmax_scale_factor(choices)?;
        Ok(self)
    }
}

fn linear(choices: &mut Choices, _: &Base) -> Result<Scaled> {
    let factor = choices.require("factor")?.positive()?;
    Ok(Scaled::new(Scaling::Linear { factor }, 1.0))
}

fn dynamic(choices: &mut Choices, base: &Base) -> Result<Scaled> {
    let rotary_dim = base.rotary_dim;
    if let Some(alpha) = choices.take("alpha") {
        choices.confirm("factor", 1, "alpha fixes the base at every length");
        let alpha = alpha.positive()?;
        return Ok(Scaled::new(Scaling::Ntk { rotary_dim, alpha }, 1.0));
    }
    let factor = choices.require("factor")?.positive()?;
    // A file's trained length is not what transformers scales from, but one set in code is.
    let starts_at_trained_len = choices.origin(TRAINED_LEN).is_some_and(|origin| {
        origin == Origin::Override || choices.rules.dynamic_starts_at_trained_len
    });
    let max_len = match base.max_len.filter(|_| !starts_at_trained_len) {
        Some(max_len) => max_len,
        None => choices.require(TRAINED_LEN)?.count()?,
    };
    // transformers' own manual shows this key here, though its code ignores it.
    if let Some(unused) = choices.peek(TRAINED_LEN) {
        choices.usage.mark_used(&unused);
    }
    let scaling = Scaling::DynamicNtk {
        rotary_dim,
        factor,
        max_len,
    };
    Ok(Scaled::new(scaling, 1.0))
}

fn stepped_ntk(choices: &mut Choices, base: &Base) -> Result<Scaled> {
    let scaling = Scaling::SteppedNtk {
        rotary_dim: base.rotary_dim,
        trained_len: choices.require(TRAINED_LEN)?.count()?,
    };
    Ok(Scaled::new(scaling, 1.0))
}

fn gte_ntk(choices: &mut Choices, base: &Base) -> Result<Scaled> {
    let field = choices.require("factor")?;
    let (rotary_dim, factor) = (base.rotary_dim, field.positive()?);
    if factor < 1.0 {
        return Err(field.must_be("at least 1 for gte_ntk"));
    }
    Ok(Scaled::new(Scaling::GteNtk { rotary_dim, factor }, 1.0))
}

fn yarn(choices: &mut Choices, base: &Base) -> Result<Scaled> {
    // A null asks for the ratio of the lengths, but a missing factor is a mistake.
    if choices.peek("factor").is_none() && choices.stated_null("factor").is_none() {
        return Err(choices.missing("factor"));
    }
    let theta = base.theta.positive()?;
    if theta <= 1.0 {
        return Err(base.theta.must_be("above 1 for yarn"));
    }
    let trained_len = trained_len(choices, base)?;
    let factor = factor_or_ratio(choices, base, trained_len)?;
    let fast = choices.take_or("beta_fast", 32);
    let (beta_slow, beta_fast) = ordered(&choices.take_or("beta_slow", 1), &fast)?;
    let (betas, truncate) = ([beta_fast, beta_slow], truncate(choices)?);
    let ramp = yarn_ramp(theta, base.rotary_dim, trained_len, betas, truncate);
    let attention_factor = yarn_attention_factor(choices, factor)?;
    Ok(Scaled::new(
        Scaling::Yarn { factor, ramp },
        attention_factor,
    ))
}

fn truncate(choices: &mut Choices) -> Result<bool> {
    let field = choices.take_or("truncate", true);
    if let Some(null) = choices.stated_null("truncate")
        && (null.origin, field.origin) == (Origin::File, Origin::Default)
    {
        choices.usage.depart_from_null(null);
    }
    field.boolean()
}

fn yarn_attention_factor(choices: &mut Choices, factor: f64) -> Result<f64> {
    const MULTIPLIER: Key = "attn_factor";
    let Some(stated) = choices.take("attention_factor") else {
        let multiplier = choices
            .take(MULTIPLIER)
            .map_or(Ok(1.0), |field| field.positive())?;
        return Ok(multiplier * computed_magnitude(choices, factor)?);
    };
    let value = stated.positive()?;
    if let Some(other) = choices
        .peek(MULTIPLIER)
        .filter(|other| !other.holds(&1.into()))
    {
        let product = other.positive()? * yarn_magnitude(factor, 1.0);
        if stated.origin == Origin::File && (product / value - 1.0).abs() > 1e-4 {
            bail!(
                ChoiceNeeded: "{} gives an attention factor of {value}, as in transformers, and {} gives \
                 {product:.6}, as in vLLM: give the right one to ConfigReader::parameters, with \
                 RopeParameters::with_attention_factor",
                stated.path,
                other.path
            )
        }
        choices.usage.mark_used(&other);
    }
    for key in MSCALES {
        choices.decline(key, "attention_factor takes precedence");
    }
    Ok(value)
}

const MSCALES: [Key; 2] = ["mscale", "mscale_all_dim"];

fn computed_magnitude(choices: &mut Choices, factor: f64) -> Result<f64> {
    if !corrects_magnitude(choices)? {
        return Ok(1.0);
    }
    match MSCALES.map(|key| choices.peek(key)) {
        [Some(mscale), Some(all_dim)] if !mscale.holds(&0.into()) && !all_dim.holds(&0.into()) => {
            let mut magnitude = |key| -> Result<f64> {
                Ok(yarn_magnitude(factor, choices.require(key)?.positive()?))
            };
            return Ok(magnitude("mscale")? / magnitude("mscale_all_dim")?);
        }
        // This is how Mistral's files switch both off.
        [Some(mscale), Some(all_dim)] if all_dim.holds(&0.into()) => {
            choices.usage.mark_used(&mscale)
        }
        _ => {}
    }
    for key in MSCALES {
        choices.confirm(key, 0, "mscale and mscale_all_dim work only together");
    }
    Ok(yarn_magnitude(factor, 1.0))
}

/// vLLM's switch for all that YaRN does besides changing the frequencies.
fn corrects_magnitude(choices: &mut Choices) -> Result<bool> {
    choices
        .take("apply_yarn_scaling")
        .map_or(Ok(true), |field| field.boolean())
}

fn longrope(choices: &mut Choices, base: &Base) -> Result<Scaled> {
    let short = pair_divisors(choices, "short_factor", base)?;
    let long = pair_divisors(choices, "long_factor", base)?;
    let threshold = trained_len(choices, base)?;
    let attention_factor = if has_mscales(choices, base) {
        1.0
    } else if let Some(stated) = choices.take("attention_factor") {
        choices.decline("factor", "attention_factor takes precedence");
        stated.positive()?
    } else {
        longrope_magnitude(factor_or_ratio(choices, base, threshold)?, threshold)
    };
    let divisors = LengthSwitch {
        threshold,
        short,
        long,
    };
    Ok(Scaled::new(Scaling::LongRope(divisors), attention_factor))
}

/// A required list with a divisor for each rotated pair.
fn pair_divisors(choices: &mut Choices, key: Key, base: &Base) -> Result<Vec<f64>> {
    let (field, pairs) = (choices.require(key)?, base.rotary_dim.div_ceil(2));
    match divisors(&field)? {
        divisors if divisors.len() == pairs => Ok(divisors),
        divisors => Err(field.error(format_args!(
            "must have an entry for each of the {pairs} rotated pairs, got {}",
            divisors.len()
        ))),
    }
}

fn llama3(choices: &mut Choices, base: &Base) -> Result<Scaled> {
    let factor = choices.require("factor")?.positive()?;
    let low = choices.require("low_freq_factor")?;
    let (low, high) = ordered(&low, &choices.require("high_freq_factor")?)?;
    let llama3 = Scaling::Llama3 {
        factor,
        trained_len: trained_len(choices, base)?,
        turns: [low, high],
    };
    Ok(Scaled::new(llama3, 1.0))
}

fn proportional(choices: &mut Choices, base: &Base) -> Result<Scaled> {
    let (fraction, _) = rotary_fraction(choices)?;
    let proportional = Scaling::Proportional {
        factor: choices.take_or("factor", 1).positive()?,
        rotated_pairs: (fraction * base.rotary_dim as f64 / 2.0) as usize,
    };
    Ok(Scaled::new(proportional, 1.0))
}

pub fn rotary_fraction<'a>(choices: &mut Choices<'a>) -> Result<(f64, Field<'a>)> {
    let field = choices.take_or(PARTIAL, 1);
    match field.positive()? {
        fraction if fraction <= 1.0 => Ok((fraction, field)),
        _ => Err(field.must_be("a partial_rotary_factor of at most 1")),
    }
}

/// Whether the attention factor is stated once for short sequences and once for long ones.
fn has_mscales(choices: &Choices, base: &Base) -> bool {
    let origin = |key| choices.origin(key);
    let is_stated = origin("short_mscale").or(origin("long_mscale")).is_some();
    let is_native = choices.rules.needs_mscales && origin(ROPE_TYPE) == Some(Origin::File);
    origin("attention_factor") != Some(Origin::Override)
        && (is_native || (is_stated && base.rope_type == "longrope"))
}

fn softmax_scale_factor(choices: &mut Choices) -> Result<f64> {
    if choices.rules.scales_softmax
        && corrects_magnitude(choices)?
        && let Some(field) = choices.take("mscale_all_dim")
        && let Some(factor) = choices.peek("factor")
    {
        let correction = yarn_magnitude(factor.positive()?, field.non_negative()?).powi(2);
        if correction > 1e6 {
            return Err(field.must_be("small enough to keep the softmax scale factor below 1e6"));
        }
        let is_chosen = field.origin == Origin::Override || choices.peek(SOFTMAX_FACTOR).is_some();
        if choices.rules.softmax_is_disputed && correction != 1.0 && !is_chosen {
            bail!(
                ChoiceNeeded: "engines disagree on this model's softmax scale: transformers multiplies it by \
                 {correction:.4}, for {}, and SGLang by 1. Give one of the two to \
                 ConfigReader::softmax_scale_factor",
                field.path
            )
        }
        return Ok(correction);
    }
    Ok(1.0)
}

fn trained_len(choices: &mut Choices, base: &Base) -> Result<usize> {
    // A file with a scaling of its own advertises the length that this stretched it to.
    let is_stretched = choices.replaces_scaling
        || (choices.origin(ROPE_TYPE) == Some(Origin::Override)
            && choices.peek(DIVISORS).is_some());
    let Some(max_len) = base.max_len.filter(|_| !is_stretched) else {
        return choices.require(TRAINED_LEN)?.count();
    };
    let fallback = Field::new(Origin::Derived, MAX_LEN, max_len);
    choices.take_or_else(TRAINED_LEN, fallback).count()
}

fn factor_or_ratio(choices: &mut Choices, base: &Base, trained_len: usize) -> Result<f64> {
    let Some(max_len) = base.max_len else {
        return choices.require("factor")?.positive();
    };
    let ratio = number(max_len as f64 / trained_len as f64);
    let ratio = Field::new(Origin::Derived, format!("{MAX_LEN} / {TRAINED_LEN}"), ratio);
    choices.take_or_else("factor", ratio).positive()
}

/// The two ends of a ramp, which would run backwards if they were swapped.
fn ordered(low: &Field, high: &Field) -> Result<(f64, f64)> {
    match (low.positive()?, high.positive()?) {
        (start, end) if start <= end => Ok((start, end)),
        (start, _) => Err(high.must_be(format_args!("at least {} ({start})", low.path))),
    }
}
