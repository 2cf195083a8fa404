//! Builds the rotation of one class of layers from the values that were chosen for it.

use serde_json::{Value, json};

use super::axes;
use super::choices::Choices;
use super::scaling::{self, Base, Scaled};
use crate::config::field::Field;
use crate::config::keys::*;
use crate::config::limits::MAX_HEAD_DIM;
use crate::config::rope_types::RopeType;
use crate::config::value::quote;
use crate::convention::{Axes, Direction, RotarySlice, Width};
use crate::error::{Error, Result, bail};
use crate::frequencies::Spec;
use crate::setting::{Origin, Setting};
use crate::{Frequencies, Pairing};

#[derive(Debug)]
pub struct ResolvedRotation {
    pub spec: Spec,
    pub rope_type: &'static str,
    pub theta: f64,
    pub softmax_scale_factor: f64,
    /// Whether q has channels besides those that the rotation is given.
    pub is_latent: bool,
    pub settings: Vec<Setting>,
}

impl ResolvedRotation {
    /// Whether the caller or the file gave a key its value. A file's rope type of `default` does
    /// not count, since transformers writes one into every file.
    pub fn states(&self, key: Key) -> bool {
        let setting = self.settings.iter().find(|setting| setting.key == key);
        setting.is_some_and(|setting| match setting.origin {
            Origin::Override => true,
            Origin::Default => false,
            Origin::File | Origin::Derived => setting.value != "default",
        })
    }

    /// Whether the rotation has this value for a key, stated or not.
    pub fn has(&self, key: Key, value: &Value) -> bool {
        let channels = 2.0 * self.spec.unscaled.inv_freq().len() as f64;
        let setting = self.settings.iter().find(|setting| setting.key == key);
        match (key, value.as_f64(), setting) {
            (ROTARY_DIM, Some(stated), _) => stated == channels,
            (PARTIAL, Some(stated), None) => {
                (stated * self.spec.head_dim as f64).floor() == channels
            }
            (_, Some(stated), Some(setting)) => setting.value.as_f64() == Some(stated),
            _ => setting.is_some_and(|setting| setting.value == *value),
        }
    }
}

pub fn build(mut choices: Choices) -> Result<ResolvedRotation> {
    let rope_type = rope_type(&mut choices)?;
    let theta = choices.require(THETA)?;
    let (head_dim, head) = head_dim(&mut choices)?;
    let max_len = choices.take(MAX_LEN).map(|len| len.count()).transpose()?;
    let (unscaled, scaled) = if rope_type.name() == "axial" {
        (
            axes::axial(&mut choices, &theta, head_dim, &head)?,
            Scaled::none(),
        )
    } else {
        let rotary_dim = rotary_dim(&mut choices, rope_type.name(), head_dim)?;
        if rotary_dim.next_multiple_of(2) > head_dim {
            return Err(head.must_be("an even head_dim, for all its channels to be paired"));
        }
        let plain = axes::plain(&theta, rotary_dim)?;
        let base = Base {
            rope_type: rope_type.name(),
            theta: theta.clone(),
            rotary_dim,
            max_len,
        };
        let scaled = scaling::read(rope_type, &mut choices, &base)?;
        (axes::mrope(&mut choices, plain)?, scaled)
    };

    let pairing = pairing(&mut choices, &unscaled)?;
    let direction = choices.take_variant(DIRECTION, Direction::default())?;
    let slice = choices.take_variant(ROTARY_SLICE, RotarySlice::default())?;
    let spec = Spec {
        head_dim,
        rotary_start: match slice {
            RotarySlice::Leading => 0,
            RotarySlice::Trailing => head_dim - 2 * unscaled.inv_freq().len(),
        },
        pairing,
        sign: match direction {
            Direction::Counterclockwise => 1.0,
            Direction::Clockwise => -1.0,
        },
        max_position_embeddings: max_len,
        unscaled,
        scalings: scaled.scalings,
        attention_factor: scaled.attention_factor,
    };
    let is_latent = choices.rules.width == Width::Whole;
    let settings = choices.into_settings();
    spec.check_range()
        .map_err(|error| out_of_range(&settings, error))?;
    Ok(ResolvedRotation {
        spec,
        rope_type: rope_type.name(),
        theta: theta.positive()?,
        softmax_scale_factor: scaled.softmax_scale_factor,
        is_latent,
        settings,
    })
}

fn rope_type(choices: &mut Choices) -> Result<&'static RopeType> {
    let rules = choices.rules;
    let mut field = choices.take_or(ROPE_TYPE, "default");
    let name = RopeType::named_by(&field)?.name();
    let is_axial = matches!(rules.axes, Axes::Axial(_));
    let is_asked_for = choices.has_candidate(ROPE_TYPE, "axial")
        || choices
            .origin("axial_layout")
            .or(choices.origin(AXES_DIMS))
            .is_some();
    if is_axial || is_asked_for {
        if !matches!(name, "default" | "axial") {
            return Err(field.must_be("axial, since axial RoPE cannot be scaled"));
        }
        if !is_axial && field.origin == Origin::File && !rules.may_be_axial {
            return Err(field.must_be("a type for text, not axial, in this model"));
        }
        if name == "default" {
            field = choices.record(ROPE_TYPE, Field::new(Origin::Default, ROPE_TYPE, "axial"));
        }
    } else if let Some(allowed) = rules.only_types
        && field.origin == Origin::File
        && !allowed.contains(&name)
    {
        let rule = format!("one of {} in this model's file", json!(allowed));
        return Err(field.must_be(rule));
    } else if (field.origin, name) == (Origin::Default, "default") {
        refuse_scaling_without_type(choices)?;
    }
    RopeType::named_by(&field)
}

/// Engines differ on what a factor with no type means, but none that has one runs unscaled.
fn refuse_scaling_without_type(choices: &Choices) -> Result<()> {
    let keys = ["factor", "alpha", "short_factor", "long_factor"];
    let mut stated = keys
        .into_iter()
        .filter_map(|key| choices.stated_parameter(key));
    match stated.find(|field| !field.holds(&json!(1))) {
        None => Ok(()),
        Some(field) => Err(field.error(format_args!(
            "is {}, but no rope_type says how it scales: add the one that the model's code has, to \
             the file or with ConfigReader::parameters",
            quote(&field.value)
        ))),
    }
}

/// The last dimension of q and k, with the field that an error about it should blame.
fn head_dim<'a>(choices: &mut Choices<'a>) -> Result<(usize, Field<'a>)> {
    let mut field = choices.require(HEAD_DIM)?;
    if field.origin == Origin::Derived {
        field.path = format!("head_dim ({})", field.path);
    }
    Ok((field.whole(2, MAX_HEAD_DIM)?, field))
}

/// The `dim` of the frequency formula. If it is odd, one more channel than that rotates.
fn rotary_dim(choices: &mut Choices, rope_type: &str, head_dim: usize) -> Result<usize> {
    // Its pairs span the head, and the fraction says how many of them rotate.
    if rope_type == "proportional" {
        return Ok(head_dim);
    }
    match (choices.rules.width, choices.origin(PARTIAL)) {
        (_, Some(Origin::Override)) | (Width::Fraction, Some(Origin::File)) => {}
        (Width::Whole, _) => {
            let reason = "qk_rope_head_dim gives the number of rotated channels";
            choices.confirm(PARTIAL, 1, reason);
            return Ok(head_dim);
        }
        (Width::Fraction | Width::Channels, _) => {
            if let Some(channels) = choices.take(ROTARY_DIM) {
                let count = channels.whole(1, head_dim)?;
                let reason = format!("{} takes precedence", channels.path);
                choices.confirm(PARTIAL, count as f64 / head_dim as f64, &reason);
                return Ok(count);
            }
        }
    }
    let (fraction, field) = scaling::rotary_fraction(choices)?;
    let channels = (head_dim as f64 * fraction) as usize;
    if channels == 0 {
        let rule = format_args!("enough to rotate one of the {head_dim} channels");
        return Err(field.must_be(rule));
    }
    let reason = format!("{} takes precedence", field.path);
    choices.confirm(ROTARY_DIM, channels, &reason);
    if rope_type == "default" && channels < head_dim && choices.rules.unscaled_is_whole_upstream {
        choices.usage.depart(&field);
    }
    Ok(channels)
}

fn pairing(choices: &mut Choices, frequencies: &Frequencies) -> Result<Pairing> {
    let pairing = choices.take_variant(PAIRING, Pairing::HalfSplit)?;
    let (pairs, axes) = (frequencies.inv_freq().len(), frequencies.axis_count());
    if pairing == Pairing::HalfSplitPerAxis && !pairs.is_multiple_of(axes) {
        bail!("the pairing HalfSplitPerAxis needs equal blocks for {axes} axes, got {pairs} pairs")
    }
    Ok(pairing)
}

fn out_of_range(settings: &[Setting], error: Error) -> Error {
    let is_scale = |key: &str| key.contains("factor") || key.contains("mscale") || key == "alpha";
    let suspects = settings
        .iter()
        .filter(|s| s.origin != Origin::Default && is_scale(s.key));
    let suspects: Vec<_> = suspects
        .map(|s| format!("{} = {}", s.source, quote(&s.value)))
        .collect();
    let suspects = suspects.join(", ");
    error.after(format_args!("the scaling is out of range with {suspects}:"))
}
