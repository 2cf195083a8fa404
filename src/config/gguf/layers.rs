//! Which layers of a GGUF model have a sliding window, and which are rotated.

use super::file::Metadata;
use crate::config::field::Field;
use crate::config::limits::MAX_LAYERS;
use crate::config::value::printable;
use crate::convention::{FULL, SLIDING};
use crate::error::{Result, bail};
use crate::models::gguf::{Architecture, Sliding, Unrotated, When};

const ROPE_PATTERN: &str = "attention.rope_pattern";
const SLIDING_PATTERN: &str = "attention.sliding_window_pattern";

/// One flag of each kind for each layer. Draft layers at the end are left out.
pub(super) struct LayerFlags {
    pub slides: Vec<bool>,
    pub is_rotated: Vec<bool>,
    /// Whether it has softmax self-attention.
    pub has_attention: Vec<bool>,
}

impl LayerFlags {
    /// `layer_types`, if set in code, replace the file's number of layers and their types.
    pub fn read(
        keys: &Metadata,
        row: &Architecture,
        layer_types: Option<&[String]>,
    ) -> Result<Self> {
        let (slides, has_window) = match (layer_types, row.sliding) {
            (Some(types), _) => {
                let slides = slides_by_type(types)?;
                let has_window = slides.contains(&true);
                (slides, has_window)
            }
            (None, sliding) => {
                let count = layer_count(keys, row)?;
                match sliding {
                    Some(sliding) if has_window(keys, sliding.when, count)? => {
                        (slides(keys, &sliding, count)?, true)
                    }
                    _ => (vec![false; count], false),
                }
            }
        };
        let mut is_rotated = vec![true; slides.len()];
        let mut has_attention = is_rotated.clone();
        for &rule in row.unrotated {
            let by_rule = rotated(keys, rule, &slides, has_window)?;
            for (layer, rotates) in by_rule.into_iter().enumerate() {
                is_rotated[layer] &= rotates;
                has_attention[layer] &= rotates || rule.skips_self_attention();
            }
        }
        Ok(Self {
            slides,
            is_rotated,
            has_attention,
        })
    }
}

fn slides_by_type(types: &[String]) -> Result<Vec<bool>> {
    if !(1..=MAX_LAYERS).contains(&types.len()) {
        let got = types.len();
        bail!("layer_types must have from 1 to {MAX_LAYERS} entries, got {got}")
    }
    let slides = |name: &String| match name.as_str() {
        SLIDING => Ok(true),
        FULL => Ok(false),
        name => {
            let got = printable(name);
            bail!("layer_types of a GGUF model must be {FULL} or {SLIDING}, got \"{got}\"")
        }
    };
    types.iter().map(slides).collect()
}

fn layer_count(keys: &Metadata, row: &Architecture) -> Result<usize> {
    let blocks = keys.require("block_count")?.whole(1, MAX_LAYERS)?;
    if row.is_all_drafts {
        return Ok(blocks);
    }
    Ok(blocks - whole_or_zero(keys, "nextn_predict_layers", blocks - 1)?)
}

fn has_window(keys: &Metadata, when: When, count: usize) -> Result<bool> {
    let window = keys.take("attention.sliding_window");
    let is_open = window.map(|window| window.non_negative()).transpose()?;
    let is_open = is_open.map(|window| window > 0.0);
    Ok(match when {
        When::Always | When::NotCompressed => true,
        When::WithWindow => is_open.unwrap_or(false),
        When::UnlessWindowIsZero => is_open.unwrap_or(true),
        When::WithLayers(layers) => count == layers,
    })
}

fn slides(keys: &Metadata, sliding: &Sliding, count: usize) -> Result<Vec<bool>> {
    if let When::NotCompressed = sliding.when {
        let is_compressed = flags(&keys.require("attention.compress_ratios")?, count)?;
        return Ok(inverted(is_compressed));
    }
    let period = match (keys.take(SLIDING_PATTERN), sliding.period) {
        (Some(pattern), _) if pattern.value.is_array() => return flags(&pattern, count),
        (Some(pattern), Some(_)) => pattern.whole(0, MAX_LAYERS)?,
        (Some(pattern), None) => return Err(pattern.must_be("a flag for each layer")),
        (None, Some(period)) => period,
        (None, None) => return Err(keys.missing(SLIDING_PATTERN)),
    };
    let first = usize::from(!sliding.global_first);
    let slides = |layer| period == 0 || (layer + first) % period != 0;
    Ok((0..count).map(slides).collect())
}

/// The layers that one rule lets rotate.
fn rotated(
    keys: &Metadata,
    rule: Unrotated,
    slides: &[bool],
    has_window: bool,
) -> Result<Vec<bool>> {
    let count = slides.len();
    let each = |rotates: &dyn Fn(usize) -> bool| (0..count).map(rotates).collect::<Vec<_>>();
    let flags_or = |key, default| keys.take(key).map_or(Ok(default), |f| flags(&f, count));
    let all_but_last_of = |period: usize| each(&|layer| (layer + 1) % period != 0);
    // llama.cpp has these rules in its code, though the converter writes the model's own pattern.
    let unless_stated = |by_rule: Vec<bool>| {
        let stated = flags_or(ROPE_PATTERN, by_rule.clone())?;
        if let Some(pattern) = keys.get(ROPE_PATTERN).filter(|_| stated != by_rule) {
            keys.usage.depart(&pattern);
        }
        Ok(stated)
    };
    match rule {
        Unrotated::EveryFourth => unless_stated(all_but_last_of(4)),
        Unrotated::EveryFourthIfSliding => {
            unless_stated(all_but_last_of(if has_window { 4 } else { count }))
        }
        Unrotated::FirstOfFourIfSliding => {
            unless_stated(each(&|layer| !has_window || count == 4 || layer % 4 != 0))
        }
        Unrotated::Global => Ok(each(&|layer| !has_window || slides[layer])),
        Unrotated::GlobalAfterDense => {
            let dense = whole_or_zero(keys, "leading_dense_block_count", MAX_LAYERS)?;
            Ok(each(&|layer| layer < dense || slides[layer]))
        }
        Unrotated::ByPattern => flags_or(ROPE_PATTERN, vec![true; count]),
        Unrotated::ByRequiredPattern => flags(&keys.require(ROPE_PATTERN)?, count),
        Unrotated::ByPatternOrGlobal => flags_or(ROPE_PATTERN, slides.to_vec()),
        Unrotated::CrossAttention => {
            let listed = keys.require("attention.cross_attention_layers")?;
            let mut flags = vec![true; count];
            for layer in listed.list(MAX_LAYERS, |item| item.whole(0, count - 1))? {
                flags[layer] = false;
            }
            Ok(flags)
        }
        Unrotated::DecisionHead => {
            let head = whole_or_zero(keys, "decision.block_count", count)?;
            Ok(each(&|layer| layer < count - head))
        }
        Unrotated::WithoutKeys => {
            let by_queries = flags_or("attention.head_count", vec![true; count])?;
            flags_or("attention.head_count_kv", by_queries)
        }
        Unrotated::Recurrent(default) => {
            const INTERVAL: &str = "full_attention_interval";
            let is_recurrent = match (keys.take("attention.recurrent_layers"), keys.take(INTERVAL))
            {
                (Some(stated), _) => flags(&stated, count)?,
                (None, Some(interval)) => all_but_last_of(interval.whole(1, MAX_LAYERS)?),
                (None, None) => all_but_last_of(default.ok_or_else(|| keys.missing(INTERVAL))?),
            };
            Ok(inverted(is_recurrent))
        }
        Unrotated::AllUnlessFinetuned => flags_or("rope.scaling.finetuned", vec![true; count]),
        Unrotated::AllUnlessLayers(layers) => Ok(vec![count == layers; count]),
    }
}

/// Whether the value for each layer is true or above 0. One value stands for all layers.
fn flags(field: &Field, count: usize) -> Result<Vec<bool>> {
    let flag = |item: Field| match (item.value.as_bool(), item.value.as_u64()) {
        (Some(flag), _) => Ok(flag),
        (_, Some(number)) => Ok(number > 0),
        _ => Err(item.must_be("true, false or a count")),
    };
    if !field.value.is_array() {
        return Ok(vec![flag(field.clone())?; count]);
    }
    let mut flags = field.list(MAX_LAYERS, flag)?;
    if flags.len() < count {
        let got = flags.len();
        let rule = format_args!("must have an entry for each of the {count} layers, got {got}");
        return Err(field.error(rule));
    }
    flags.truncate(count);
    Ok(flags)
}

fn inverted(flags: Vec<bool>) -> Vec<bool> {
    flags.into_iter().map(|flag| !flag).collect()
}

fn whole_or_zero(keys: &Metadata, key: &str, max: usize) -> Result<usize> {
    keys.take(key).map_or(Ok(0), |field| field.whole(0, max))
}
