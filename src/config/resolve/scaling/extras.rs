//! Factors that a file may state beside any rope type: a divisor for each pair, and a multiplier of
//! the attention factor. They are not parameters, so only a front end can add them.

use super::{Base, Scaled, pair_divisors, trained_len};
use crate::config::keys::{ATTENTION_MULTIPLIER, DIVISORS, LONG_DIVISORS, ROPE_TYPE};
use crate::config::report::NoteKind;
use crate::config::resolve::choices::Choices;
use crate::error::Result;
use crate::frequencies::{LengthSwitch, Scaling};
use crate::setting::Origin;

pub fn add(mut scaled: Scaled, choices: &mut Choices, base: &Base) -> Result<Scaled> {
    if let Some(divisors) = divisors(choices, base)? {
        scaled.scalings.push(Scaling::LongRope(divisors));
    }
    if let Some(field) = choices.take(ATTENTION_MULTIPLIER) {
        scaled.attention_factor.short *= field.positive()?;
        scaled.attention_factor.long *= field.positive()?;
    }
    if choices.rules.attention_factor_scales_softmax {
        scaled.softmax_scale_factor *= scaled.attention_factor.short.powi(2);
    }
    Ok(scaled)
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
