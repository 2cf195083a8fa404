//! Factors that a file may state beside any rope type: a divisor for each pair, and a multiplier of
//! the attention factor. They are not parameters, so they come from a front end or from `ConfigReader`.

use super::{Base, Scaled, pair_divisors, trained_len};
use crate::config::keys::*;
use crate::config::limits::MAX_HEAD_DIM;
use crate::config::report::NoteKind;
use crate::config::resolve::choices::Choices;
use crate::error::{Result, bail};
use crate::frequencies::{LengthSwitch, Scaling};
use crate::setting::Origin;

pub fn add(mut scaled: Scaled, choices: &mut Choices, base: &Base) -> Result<Scaled> {
    if let Some(divisors) = divisors(choices, base)? {
        scaled.scalings.push(Scaling::LongRope(divisors));
    }
    if let Some(divisors) = learned_divisors(choices, base)? {
        scaled
            .scalings
            .push(Scaling::LongRope(LengthSwitch::constant(divisors)));
    }
    if let Some(field) = choices.take(ATTENTION_MULTIPLIER) {
        scaled.attention_factor.short *= field.positive()?;
        scaled.attention_factor.long *= field.positive()?;
    }
    if choices.rules.attention_factor_scales_softmax {
        scaled.softmax_scale_factor *= scaled.attention_factor.short.powi(2);
    }
    if let Some(field) = choices.take(SOFTMAX_FACTOR) {
        scaled.softmax_scale_factor = field.positive()?;
    }
    Ok(scaled)
}

fn learned_divisors(choices: &mut Choices, base: &Base) -> Result<Option<Vec<f64>>> {
    let pairs = base.rotary_dim.div_ceil(2);
    let Some(field) = choices.take(LEARNED_ALPHA) else {
        if choices.rules.has_learned_alpha {
            bail!(
                ChoiceNeeded: "this model multiplies its frequencies by exp(alpha), where alpha is a weight of \
                 its rotary embedding: give those {pairs} values to ConfigReader::learned_alpha"
            )
        }
        return Ok(None);
    };
    let divisors = field.list(MAX_HEAD_DIM, |item| {
        let alpha = item.value.as_f64().filter(|alpha| alpha.abs() <= 100.0);
        alpha
            .map(|alpha| (-alpha).exp())
            .ok_or_else(|| item.must_be("a number from -100 to 100"))
    })?;
    if divisors.len() != pairs {
        let got = divisors.len();
        bail!("{LEARNED_ALPHA} must have an entry for each of the {pairs} rotated pairs, got {got}")
    }
    Ok(Some(divisors))
}

fn divisors(choices: &mut Choices, base: &Base) -> Result<Option<LengthSwitch<Vec<f64>>>> {
    let Some(field) = choices.peek(DIVISORS) else {
        return Ok(None);
    };
    if choices.origin(ROPE_TYPE) == Some(Origin::Override) {
        // These types stretch whatever the model was trained with. The others describe that anew.
        if !matches!(base.rope_type, "linear" | "dynamic" | "yarn") {
            for key in [DIVISORS, LONG_DIVISORS] {
                choices.decline(key, "the overriding rope_type replaces it");
            }
            return Ok(None);
        }
        let (path, name) = (&field.path, base.rope_type);
        let message = format_args!("{path} still applies, and the overriding {name} adds to it");
        choices.usage.note(NoteKind::Reminder, path, message);
    }
    let short = pair_divisors(choices, DIVISORS, base)?;
    if choices.peek(LONG_DIVISORS).is_none() {
        return Ok(Some(LengthSwitch::constant(short)));
    }
    Ok(Some(LengthSwitch {
        threshold: trained_len(choices, base)?,
        short,
        long: pair_divisors(choices, LONG_DIVISORS, base)?,
    }))
}
