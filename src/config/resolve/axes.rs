//! Builds the unscaled frequencies, and gives each pair its position axis.

use crate::error::{Error, Result};
use serde_json::json;

use super::choices::Choices;
use crate::config::field::Field;
use crate::config::keys::{AXES_DIMS, Key, PAIRING, PARTIAL, ROTARY_DIM};
use crate::config::rope_types::{axes_alpha, axes_dims, mrope_section};
use crate::convention::{Axes, Width};
use crate::frequencies::{axial, geometric};
use crate::{AxialLayout, Frequencies, MropeLayout, Origin, Pairing};

const AXES_ALPHA: Key = "axes_alpha";

pub fn plain(theta: &Field, rotary_dim: usize) -> Result<Frequencies> {
    Frequencies::new(geometric(theta.positive()?, rotary_dim)).map_err(|_| too_small(theta))
}

pub fn axial(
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
    if choices.peek("axial_layout").is_none()
        && let Some(widths) = choices.take(AXES_DIMS)
    {
        return blocks(choices, theta, &widths, head_dim);
    }
    if let Some(alphas) = choices.peek(AXES_ALPHA) {
        return Err(alphas.must_be("left out, unless axes_dims gives the blocks that it scales"));
    }
    choices.decline(AXES_DIMS, "axial_layout takes precedence");
    let default = match choices.rules.axes {
        Axes::Axial(layout) => layout,
        _ => AxialLayout::default(),
    };
    let layout = choices.take_variant("axial_layout", default)?;
    let channels_per_rank = 2 * layout.axis_count();
    if choices.rules.width == Width::Channels
        && let Some(channels) = choices.take(ROTARY_DIM)
    {
        let ranks = channels.whole(channels_per_rank, head_dim)? / channels_per_rank;
        return (layout.frequencies(theta.positive()?, ranks)).map_err(|_| too_small(theta));
    }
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

/// A block of channels for each axis, each with its own base.
fn blocks(
    choices: &mut Choices,
    theta: &Field,
    widths: &Field,
    head_dim: usize,
) -> Result<Frequencies> {
    let channels = axes_dims(widths)?;
    if channels.iter().sum::<usize>() != head_dim {
        let rule = format_args!("blocks that add up to the {head_dim} channels of a head");
        return Err(widths.must_be(rule));
    }
    let per_axis = json!(Pairing::HalfSplitPerAxis);
    if choices
        .peek(PAIRING)
        .is_some_and(|pairing| pairing.holds(&per_axis))
        && channels.iter().any(|&width| width != channels[0])
    {
        return Err(widths.must_be("blocks of equal width, for the pairing HalfSplitPerAxis"));
    }
    let Some(field) = choices.take(AXES_ALPHA) else {
        let alphas = vec![1.0; channels.len()];
        return axial::blocks(theta.positive()?, &channels, &alphas).map_err(|_| too_small(theta));
    };
    let (alphas, axes) = (axes_alpha(&field)?, channels.len());
    if alphas.len() != axes {
        return Err(field.must_be(format_args!("one number for each of the {axes} axes")));
    }
    axial::blocks(theta.positive()?, &channels, &alphas).map_err(|_| too_small(&field))
}

pub fn mrope(choices: &mut Choices, plain: Frequencies) -> Result<Frequencies> {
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
    let layout = choices.take_variant("mrope_layout", default)?;
    let reason = format!("the layout is {}", json!(layout));
    choices.confirm("mrope_interleaved", layout == MropeLayout::Cyclic, &reason);
    if layout == MropeLayout::Alternating {
        return Ok(layout.assign(plain, [0; 3]));
    }

    let field = choices.require("mrope_section")?;
    let Ok(section) = <[usize; 3]>::try_from(mrope_section(&field)?) else {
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

fn too_small(theta: &Field) -> Error {
    theta.must_be("large enough to keep every frequency below 1e12")
}
