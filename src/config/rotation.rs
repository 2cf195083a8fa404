//! Builds the rotation of one class of layers.

use candle_core::{Error, Result, bail};
use serde::Serialize;
use serde_json::json;

use super::families::{Axes, Width};
use super::field::Field;
use super::keys::{self, RopeType};
use super::scaling::{self, Base, Scaled};
use super::sources::Sources;
use super::{Direction, Origin, RotarySlice, Setting, head};
use crate::frequencies::{Spec, geometric};
use crate::{AxialLayout, Frequencies, MropeLayout, Pairing};

#[derive(Debug)]
pub(super) struct Resolution {
    pub spec: Spec,
    pub softmax_scale_factor: f64,
    pub settings: Vec<Setting>,
}

pub(super) fn resolve(mut sources: Sources) -> Result<Resolution> {
    let rope_type = rope_type(&mut sources)?;
    let theta = sources.require("rope_theta")?;
    let (head_dim, head) = head::head_dim(&mut sources)?;
    let max_len = max_position_embeddings(&mut sources)?;
    let (unscaled, scaled) = if rope_type == RopeType::Axial {
        (
            axial(&mut sources, &theta, head_dim, &head)?,
            Scaled::none(),
        )
    } else {
        let rotary_dim = rotary_dim(&mut sources, rope_type, head_dim)?;
        if rotary_dim.next_multiple_of(2) > head_dim {
            return Err(head.must_be("an even head_dim, for all its channels to be paired"));
        }
        let plain = Frequencies::new(geometric(theta.positive()?, rotary_dim));
        let plain = plain.map_err(|_| too_small(&theta))?;
        let base = Base {
            theta,
            rotary_dim,
            max_len,
        };
        let scaled = scaling::read(&mut sources, rope_type, &base)?;
        (mrope(&mut sources, plain)?, scaled)
    };

    let (request, family) = (sources.model.request, sources.family);
    let pairing = pairing(&mut sources, &unscaled)?;
    let direction = convention(
        &mut sources,
        "direction",
        request.direction,
        family.direction,
    );
    let slice = convention(&mut sources, "rotary_slice", request.slice, family.slice);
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
        scaling: scaled.scaling,
        attention_factor: scaled.attention_factor,
    };
    let settings = sources.into_settings();
    spec.check_range()
        .map_err(|error| out_of_range(&settings, error))?;
    Ok(Resolution {
        spec,
        softmax_scale_factor: scaled.softmax_scale_factor,
        settings,
    })
}

fn rope_type(sources: &mut Sources) -> Result<RopeType> {
    let family = sources.family;
    let field = sources.take_or("rope_type", "default");
    let rope_type = RopeType::read(&field)?;
    let is_vision = matches!(family.axes, Axes::Axial(_));
    if is_vision
        || sources.is_offered("rope_type", "axial")
        || sources.peek("axial_layout").is_some()
    {
        if !matches!(rope_type, RopeType::Default | RopeType::Axial) {
            return Err(field.must_be("axial, since axial RoPE cannot be scaled"));
        }
        if !is_vision && field.origin == Origin::File && !family.is_generic {
            return Err(field.must_be("a type for text, not axial, in this model"));
        }
        if rope_type == RopeType::Default {
            sources.record(
                "rope_type",
                Field::new(Origin::Default, "rope_type", "axial"),
            );
        }
        return Ok(RopeType::Axial);
    }
    if let Some(allowed) = family.only_types
        && field.origin == Origin::File
        && !allowed.contains(&rope_type)
    {
        let rule = format_args!("one of {} in this model's file", json!(allowed));
        return Err(field.must_be(rule));
    }
    Ok(rope_type)
}

fn max_position_embeddings(sources: &mut Sources) -> Result<Option<usize>> {
    const KEY: &str = "max_position_embeddings";
    let is_overridden = sources
        .peek(KEY)
        .is_some_and(|field| field.origin == Origin::Override);
    if let Some((key, length)) = sources.family.long_context.filter(|_| !is_overridden)
        && let Some(switch) = sources.model.read(key)
        && switch.boolean()?
    {
        sources.record(KEY, Field::new(Origin::Derived, switch.path, length));
        return Ok(Some(length));
    }
    if let Some(default) = sources.family.max_len {
        sources.push_default(KEY, default);
    }
    sources.take(KEY).map(|field| field.count()).transpose()
}

fn rotary_dim(sources: &mut Sources, rope_type: RopeType, head_dim: usize) -> Result<usize> {
    if rope_type == RopeType::Proportional {
        return Ok(head_dim);
    }
    let rotary_dim = head::rotary_dim(sources, head_dim)?;
    // Without scaling, most models of transformers rotate the whole head whatever the file says.
    let family = sources.family;
    let is_honoured = family.partial.is_some() || family.width == Width::Whole;
    if rope_type == RopeType::Default
        && rotary_dim < head_dim
        && !is_honoured
        && let Some(fraction) = sources.peek("partial_rotary_factor")
    {
        sources.model.ledger.depart(&fraction);
    }
    Ok(rotary_dim)
}

fn axial(
    sources: &mut Sources,
    theta: &Field,
    head_dim: usize,
    head: &Field,
) -> Result<Frequencies> {
    if let Some(factor) = sources.peek("factor")
        && factor.positive()? != 1.0
    {
        return Err(factor.must_be("left out, since axial RoPE cannot be scaled"));
    }
    sources.confirm(
        "partial_rotary_factor",
        1,
        "axial RoPE takes its width from the head",
    );
    let default = match sources.family.axes {
        Axes::Axial(layout) => layout,
        _ => AxialLayout::default(),
    };
    let layout: AxialLayout = sources.take_or("axial_layout", json!(default)).variant()?;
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

fn mrope(sources: &mut Sources, plain: Frequencies) -> Result<Frequencies> {
    let family = sources.family;
    let stated_flag = sources.peek("mrope_interleaved");
    // A model with MRoPE has one layout, whatever the flag in its file says.
    let default = match family.axes {
        Axes::Mrope(layout, section) => {
            if layout != MropeLayout::Alternating {
                sources.push_default("mrope_section", section);
            }
            Some(layout).filter(|_| stated_flag.is_none_or(|f| f.origin != Origin::Override))
        }
        _ if sources
            .peek("mrope_section")
            .or(sources.peek("mrope_layout"))
            .is_none() =>
        {
            return Ok(plain);
        }
        _ => None,
    };
    let default = match default {
        Some(layout) => layout,
        None if sources.take_or("mrope_interleaved", false).boolean()? => MropeLayout::Cyclic,
        None => MropeLayout::Contiguous,
    };
    let layout: MropeLayout = sources.take_or("mrope_layout", json!(default)).variant()?;
    let reason = format!("the layout is {}", json!(layout));
    sources.confirm("mrope_interleaved", layout == MropeLayout::Cyclic, &reason);
    if layout == MropeLayout::Alternating {
        return Ok(layout.assign(plain, [0; 3]));
    }

    let field = sources.require("mrope_section")?;
    let Ok(section) = <[usize; 3]>::try_from(keys::mrope_section(&field)?) else {
        return Err(field.must_be("three numbers of pairs, one for each axis"));
    };
    let pairs = plain.inv_freq().len();
    let must_add_up = layout != MropeLayout::Cyclic || family.sections_must_add_up;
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

fn pairing(sources: &mut Sources, frequencies: &Frequencies) -> Result<Pairing> {
    const KEY: &str = "rope_interleave";
    let model = sources.model;
    let mut default = sources.family.pairing;
    if sources.family.reads_rope_interleave {
        sources.add_top_level(KEY, KEY);
        if !sources.take_switch(KEY, model.tower.entry(KEY))? {
            default = Pairing::HalfSplit;
        }
    }
    let pairing = convention(sources, "pairing", model.request.pairing, default);
    if model.request.pairing.is_none() && default != sources.family.pairing {
        sources.record("pairing", Field::new(Origin::Derived, KEY, json!(pairing)));
    }
    let (pairs, axes) = (frequencies.inv_freq().len(), frequencies.axis_count());
    if pairing == Pairing::HalfSplitPerAxis && !pairs.is_multiple_of(axes) {
        bail!("the pairing HalfSplitPerAxis needs equal blocks for {axes} axes, got {pairs} pairs")
    }
    Ok(pairing)
}

/// Settles something that only the family or an override can say.
fn convention<T: Copy + Serialize>(
    sources: &mut Sources,
    key: &'static str,
    overridden: Option<T>,
    default: T,
) -> T {
    let (origin, value) = match overridden {
        Some(value) => (Origin::Override, value),
        None => (Origin::Default, default),
    };
    sources.record(key, Field::new(origin, key, json!(value)));
    value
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
        .map(|s| format!("{} = {}", s.source, super::json::quote(&s.value)))
        .collect();
    Error::msg(format!(
        "the scaling is out of range with {}: {error}",
        suspects.join(", ")
    ))
}
