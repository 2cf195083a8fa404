//! Reads the keys of each rope type.

use candle_core::Result;

use super::field::Field;
use super::json::number;
use super::keys::{self, RopeType};
use super::sources::Sources;
use super::{Origin, head};
use crate::frequencies::dynamic::{Alpha, Dynamic};
use crate::frequencies::llama3::Llama3;
use crate::frequencies::longrope::{self, LongRope};
use crate::frequencies::proportional::Proportional;
use crate::frequencies::yarn::{self, Yarn};
use crate::frequencies::{LengthSwitch, Scaling};

const TRAINED_LEN: &str = "original_max_position_embeddings";
const MAX_LEN: &str = "max_position_embeddings";

/// The unscaled rotation.
pub(super) struct Base<'a> {
    pub theta: Field<'a>,
    pub rotary_dim: usize,
    pub max_len: Option<usize>,
}

pub(super) struct Scaled {
    pub scaling: Scaling,
    pub attention_factor: LengthSwitch<f64>,
    pub softmax_scale_factor: f64,
}

impl Scaled {
    pub fn none() -> Self {
        Self::new(Scaling::None, 1.0)
    }

    fn new(scaling: Scaling, attention_factor: f64) -> Self {
        Self {
            scaling,
            attention_factor: LengthSwitch::constant(attention_factor),
            softmax_scale_factor: 1.0,
        }
    }
}

pub(super) fn read(sources: &mut Sources, rope_type: RopeType, base: &Base) -> Result<Scaled> {
    let mut scaled = match rope_type {
        RopeType::Default | RopeType::Axial => return Ok(Scaled::none()),
        RopeType::Linear => {
            let factor = sources.require("factor")?.positive()?;
            Scaled::new(Scaling::Linear { factor }, 1.0)
        }
        RopeType::Dynamic => dynamic(sources, base)?,
        RopeType::Yarn => yarn(sources, base)?,
        RopeType::LongRope => longrope(sources, base)?,
        RopeType::Llama3 => llama3(sources, base)?,
        RopeType::Proportional => proportional(sources, base)?,
    };
    if has_mscales(sources, rope_type) {
        scaled.attention_factor = LengthSwitch {
            threshold: trained_len(sources, base)?,
            short: sources.require("short_mscale")?.positive()?,
            long: sources.require("long_mscale")?.positive()?,
        };
    }
    scaled.softmax_scale_factor = softmax_scale_factor(sources)?;
    Ok(scaled)
}

fn dynamic(sources: &mut Sources, base: &Base) -> Result<Scaled> {
    let alpha = if let Some(alpha) = sources.take("alpha") {
        sources.confirm("factor", 1, "alpha fixes the base at every length");
        Alpha::Fixed(alpha.positive()?)
    } else {
        let factor = sources.require("factor")?.positive()?;
        // A file's trained length is not what transformers scales from, but one set in code is.
        let trained = sources.peek(TRAINED_LEN);
        let is_overridden = trained.is_some_and(|field| field.origin == Origin::Override);
        let max_len = match base.max_len.filter(|_| !is_overridden) {
            Some(max_len) => max_len,
            None => sources.require(TRAINED_LEN)?.count()?,
        };
        sources.confirm(
            TRAINED_LEN,
            max_len,
            "dynamic scaling starts at max_position_embeddings",
        );
        Alpha::Growing { factor, max_len }
    };
    let rotary_dim = base.rotary_dim;
    Ok(Scaled::new(
        Scaling::Dynamic(Dynamic { rotary_dim, alpha }),
        1.0,
    ))
}

fn yarn(sources: &mut Sources, base: &Base) -> Result<Scaled> {
    // A null asks for the ratio of the lengths, but a missing factor is a mistake.
    if sources.peek("factor").is_none() && sources.stated_null("factor").is_none() {
        return Err(sources.missing("factor"));
    }
    let theta = base.theta.positive()?;
    if theta <= 1.0 {
        return Err(base.theta.must_be("above 1 for yarn"));
    }
    let trained_len = trained_len(sources, base)?;
    let factor = factor_or_ratio(sources, base, trained_len)?;
    let fast = sources.take_or("beta_fast", 32);
    let (beta_slow, beta_fast) = ordered(&sources.take_or("beta_slow", 1), &fast)?;
    let null = sources.stated_null("truncate").cloned();
    let yarn = Yarn {
        factor,
        theta,
        rotary_dim: base.rotary_dim,
        trained_len,
        beta_fast,
        beta_slow,
        truncate: sources.take_switch("truncate", null)?,
    };
    let attention_factor = yarn_attention_factor(sources, factor)?;
    Ok(Scaled::new(Scaling::Yarn(yarn), attention_factor))
}

fn yarn_attention_factor(sources: &mut Sources, factor: f64) -> Result<f64> {
    let mscales = ["mscale", "mscale_all_dim"];
    if let Some(stated) = sources.take("attention_factor") {
        for key in mscales {
            sources.decline(key, "attention_factor takes precedence");
        }
        return stated.positive();
    }
    let is_set = |key| {
        sources
            .peek(key)
            .is_some_and(|field| field.positive().is_ok())
    };
    if !mscales.into_iter().all(is_set) {
        for key in mscales {
            sources.confirm(key, 0, "mscale and mscale_all_dim work only together");
        }
        return Ok(yarn::magnitude(factor, 1.0));
    }
    let mut magnitude = |key| {
        sources
            .require(key)?
            .positive()
            .map(|m| yarn::magnitude(factor, m))
    };
    Ok(magnitude("mscale")? / magnitude("mscale_all_dim")?)
}

fn longrope(sources: &mut Sources, base: &Base) -> Result<Scaled> {
    let pairs = base.rotary_dim.div_ceil(2);
    let mut divisors = |key| {
        let field = sources.require(key)?;
        match keys::divisors(&field)? {
            divisors if divisors.len() == pairs => Ok(divisors),
            divisors => Err(field.error(format_args!(
                "must have an entry for each of the {pairs} rotated pairs, got {}",
                divisors.len()
            ))),
        }
    };
    let (short, long) = (divisors("short_factor")?, divisors("long_factor")?);
    let threshold = trained_len(sources, base)?;
    let attention_factor = if has_mscales(sources, RopeType::LongRope) {
        1.0
    } else if let Some(stated) = sources.take("attention_factor") {
        sources.decline("factor", "attention_factor takes precedence");
        stated.positive()?
    } else {
        longrope::magnitude(factor_or_ratio(sources, base, threshold)?, threshold)
    };
    let divisors = LengthSwitch {
        threshold,
        short,
        long,
    };
    Ok(Scaled::new(
        Scaling::LongRope(LongRope { divisors }),
        attention_factor,
    ))
}

fn llama3(sources: &mut Sources, base: &Base) -> Result<Scaled> {
    let factor = sources.require("factor")?.positive()?;
    let low = sources.require("low_freq_factor")?;
    let (low_freq_factor, high_freq_factor) = ordered(&low, &sources.require("high_freq_factor")?)?;
    let llama3 = Llama3 {
        factor,
        trained_len: trained_len(sources, base)?,
        low_freq_factor,
        high_freq_factor,
    };
    Ok(Scaled::new(Scaling::Llama3(llama3), 1.0))
}

fn proportional(sources: &mut Sources, base: &Base) -> Result<Scaled> {
    let (fraction, _) = head::rotary_fraction(sources)?;
    let proportional = Proportional {
        factor: sources.take_or("factor", 1).positive()?,
        turning_pairs: (fraction * base.rotary_dim as f64 / 2.0) as usize,
    };
    Ok(Scaled::new(Scaling::Proportional(proportional), 1.0))
}

/// Whether the attention factor is stated once for short sequences and once for long ones.
fn has_mscales(sources: &Sources, rope_type: RopeType) -> bool {
    let origin = |key| sources.peek(key).map(|field| field.origin);
    let is_stated = origin("short_mscale").or(origin("long_mscale")).is_some();
    let is_native = sources.family.reads_mscales && origin("rope_type") == Some(Origin::File);
    origin("attention_factor") != Some(Origin::Override)
        && (is_native || (is_stated && rope_type == RopeType::LongRope))
}

fn softmax_scale_factor(sources: &mut Sources) -> Result<f64> {
    if sources.family.scales_softmax
        && let Some(field) = sources.take("mscale_all_dim")
        && let Some(factor) = sources.peek("factor")
    {
        let correction = yarn::magnitude(factor.positive()?, field.non_negative()?).powi(2);
        if correction > 1e6 {
            return Err(field.must_be("small enough to keep the softmax scale factor below 1e6"));
        }
        return Ok(correction);
    }
    Ok(1.0)
}

fn trained_len(sources: &mut Sources, base: &Base) -> Result<usize> {
    let fallback = match (sources.family.trained_len, base.max_len) {
        (Some(default), _) => Field::new(Origin::Default, TRAINED_LEN, default),
        (None, Some(max_len)) => Field::new(Origin::Derived, MAX_LEN, max_len),
        (None, None) => return sources.require(TRAINED_LEN)?.count(),
    };
    sources.take_or_else(TRAINED_LEN, fallback).count()
}

fn factor_or_ratio(sources: &mut Sources, base: &Base, trained_len: usize) -> Result<f64> {
    let Some(max_len) = base.max_len else {
        return sources.require("factor")?.positive();
    };
    let ratio = number(max_len as f64 / trained_len as f64);
    let ratio = Field::new(Origin::Derived, format!("{MAX_LEN} / {TRAINED_LEN}"), ratio);
    sources.take_or_else("factor", ratio).positive()
}

/// The two ends of a ramp, which would run backwards if they were swapped.
fn ordered(low: &Field, high: &Field) -> Result<(f64, f64)> {
    match (low.positive()?, high.positive()?) {
        (start, end) if start <= end => Ok((start, end)),
        (start, _) => Err(high.must_be(format_args!("at least {} ({start})", low.path))),
    }
}
