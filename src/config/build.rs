//! Builds the rotation of one class of layers from the values that were chosen for it.

use candle_core::{Error, Result, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;

use super::choices::Choices;
use super::convention::{Direction, RotarySlice};
use super::field::Field;
use super::keys::*;
use super::limits::MAX_HEAD_DIM;
use super::report::{Origin, Setting};
use super::scaling::{self, Base, RopeType, Scaled};
use super::stated::{Axes, Width};
use super::value::quote;
use crate::frequencies::{Spec, geometric};
use crate::{AxialLayout, Frequencies, MropeLayout, Pairing};

#[derive(Debug)]
pub struct Built {
    pub spec: Spec,
    pub softmax_scale_factor: f64,
    pub settings: Vec<Setting>,
}

pub fn build(mut choices: Choices) -> Result<Built> {
    let rope_type = rope_type(&mut choices)?;
    let theta = choices.require(THETA)?;
    let (head_dim, head) = head_dim(&mut choices)?;
    let max_len = choices.take(MAX_LEN).map(|len| len.count()).transpose()?;
    let (unscaled, scaled) = if rope_type.name() == "axial" {
        (
            axial(&mut choices, &theta, head_dim, &head)?,
            Scaled::none(),
        )
    } else {
        let rotary_dim = rotary_dim(&mut choices, rope_type.name(), head_dim)?;
        if rotary_dim.next_multiple_of(2) > head_dim {
            return Err(head.must_be("an even head_dim, for all its channels to be paired"));
        }
        let plain = Frequencies::new(geometric(theta.positive()?, rotary_dim));
        let plain = plain.map_err(|_| too_small(&theta))?;
        let base = Base {
            rope_type: rope_type.name(),
            theta,
            rotary_dim,
            max_len,
        };
        let scaled = rope_type.read(&mut choices, &base)?;
        (mrope(&mut choices, plain)?, scaled)
    };

    let pairing = pairing(&mut choices, &unscaled)?;
    let direction = convention(&mut choices, DIRECTION, Direction::default())?;
    let slice = convention(&mut choices, ROTARY_SLICE, RotarySlice::default())?;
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
    let settings = choices.into_settings();
    spec.check_range()
        .map_err(|error| out_of_range(&settings, error))?;
    Ok(Built {
        spec,
        softmax_scale_factor: scaled.softmax_scale_factor,
        settings,
    })
}

fn rope_type(choices: &mut Choices) -> Result<&'static RopeType> {
    let rules = choices.rules;
    let mut field = choices.take_or(ROPE_TYPE, "default");
    let name = RopeType::named_by(&field)?.name();
    let is_axial = matches!(rules.axes, Axes::Axial(_));
    let is_asked_for =
        choices.is_offered(ROPE_TYPE, "axial") || choices.peek("axial_layout").is_some();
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
        let rule = format_args!("one of {} in this model's file", json!(allowed));
        return Err(field.must_be(rule));
    }
    RopeType::named_by(&field)
}

/// The last dimension of q and k, with the field that an error about it should blame.
fn head_dim<'a>(choices: &mut Choices<'a>) -> Result<(usize, Field<'a>)> {
    let mut field = choices.require(HEAD_DIM)?;
    if field.origin == Origin::Derived {
        field.path = format!("head_dim ({})", field.path);
    }
    Ok((field.whole(2, MAX_HEAD_DIM)?, field))
}

/// The `dim` of the frequency formula. If it is odd, one more channel than that turns.
fn rotary_dim(choices: &mut Choices, rope_type: &str, head_dim: usize) -> Result<usize> {
    // Its pairs span the head, and the fraction says how many of them turn.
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
        (Width::Fraction, _) => {
            if let Some(channels) = choices.take(ROTARY_DIM) {
                return channels.whole(1, head_dim);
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

fn axial(
    choices: &mut Choices,
    theta: &Field,
    head_dim: usize,
    head: &Field,
) -> Result<Frequencies> {
    if let Some(factor) = choices.peek("factor")
        && factor.positive()? != 1.0
    {
        return Err(factor.must_be("left out, since axial RoPE cannot be scaled"));
    }
    choices.confirm(PARTIAL, 1, "axial RoPE takes its width from the head");
    let default = match choices.rules.axes {
        Axes::Axial(layout) => layout,
        _ => AxialLayout::default(),
    };
    let layout = convention(choices, "axial_layout", default)?;
    let channels_per_rank = 2 * layout.axis_count();
    if head_dim < channels_per_rank {
        return Err(head.must_be(format_args!("at least {channels_per_rank} for axial RoPE")));
    }
    if layout != AxialLayout::TimeRowsColumns && !head_dim.is_multiple_of(channels_per_rank) {
        return Err(head.must_be(format_args!(
            "a multiple of {channels_per_rank} for axial RoPE"
        )));
    }
    let frequencies = layout.frequencies(theta.positive()?, head_dim / channels_per_rank);
    frequencies.map_err(|_| too_small(theta))
}

fn mrope(choices: &mut Choices, plain: Frequencies) -> Result<Frequencies> {
    let rules = choices.rules;
    let is_overridden = choices.origin("mrope_interleaved") == Some(Origin::Override);
    // A model with MRoPE has one layout, whatever the flag in its file says.
    let default = match rules.axes {
        Axes::Mrope(layout) => Some(layout).filter(|_| !is_overridden),
        _ if choices
            .peek("mrope_section")
            .or(choices.peek("mrope_layout"))
            .is_none() =>
        {
            return Ok(plain);
        }
        _ => None,
    };
    let default = match default {
        Some(layout) => layout,
        None if choices.take_or("mrope_interleaved", false).boolean()? => MropeLayout::Cyclic,
        None => MropeLayout::Contiguous,
    };
    let layout = convention(choices, "mrope_layout", default)?;
    let reason = format!("the layout is {}", json!(layout));
    choices.confirm("mrope_interleaved", layout == MropeLayout::Cyclic, &reason);
    if layout == MropeLayout::Alternating {
        return Ok(layout.assign(plain, [0; 3]));
    }

    let field = choices.require("mrope_section")?;
    let Ok(section) = <[usize; 3]>::try_from(scaling::mrope_section(&field)?) else {
        return Err(field.must_be("three numbers of pairs, one for each axis"));
    };
    let pairs = plain.inv_freq().len();
    let must_add_up = layout != MropeLayout::Cyclic || rules.sections_must_add_up;
    if must_add_up && section.iter().sum::<usize>() != pairs {
        return Err(field.must_be(format_args!(
            "sections that add up to the {pairs} rotated pairs"
        )));
    }
    if layout == MropeLayout::SpatialFirst && section[0] != section[1] {
        return Err(field.must_be("equal in its first two sections, for height and width"));
    }
    Ok(layout.assign(plain, section))
}

fn pairing(choices: &mut Choices, frequencies: &Frequencies) -> Result<Pairing> {
    let pairing = convention(choices, PAIRING, Pairing::HalfSplit)?;
    let (pairs, axes) = (frequencies.inv_freq().len(), frequencies.axis_count());
    if pairing == Pairing::HalfSplitPerAxis && !pairs.is_multiple_of(axes) {
        bail!("the pairing HalfSplitPerAxis needs equal blocks for {axes} axes, got {pairs} pairs")
    }
    Ok(pairing)
}

/// A key that holds one of the variants of an enum.
fn convention<T>(choices: &mut Choices, key: Key, default: T) -> Result<T>
where
    T: Serialize + DeserializeOwned,
{
    choices.take_or(key, json!(default)).variant()
}

fn too_small(theta: &Field) -> Error {
    theta.must_be("large enough to keep every frequency below 1e12")
}

fn out_of_range(settings: &[Setting], error: Error) -> Error {
    let is_scale = |key: &str| key.contains("factor") || key.contains("mscale") || key == "alpha";
    let suspects = settings
        .iter()
        .filter(|s| s.origin != Origin::Default && is_scale(s.key));
    let suspects: Vec<_> = suspects
        .map(|s| format!("{} = {}", s.source, quote(&s.value)))
        .collect();
    Error::msg(format!(
        "the scaling is out of range with {}: {error}",
        suspects.join(", ")
    ))
}
