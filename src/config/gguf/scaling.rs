//! The `rope.scaling` keys and the factor tensors of one class of layers.

use super::candidates::{BASE, Candidates};
use super::header::{FREQUENCY_FACTORS, LONG_FACTORS, SHORT_FACTORS};
use super::yarn;
use crate::config::field::Field;
use crate::config::keys::{self, ROPE_TYPE, ROTARY_DIM, TRAINED_LEN};
use crate::config::report::NoteKind;
use crate::config::section::Section;
use crate::config::value::printable;
use crate::error::{Result, bail};
use crate::models::gguf::{Factors, Scaling, SlidingScaling, Width};
use crate::setting::Origin;

const TYPE: &str = "rope.scaling.type";
const FACTORS: [&str; 2] = ["rope.scaling.factor", "rope.scale_linear"];
const TRAINED_LENGTH: &str = "rope.scaling.original_context_length";

/// The tensors that divide the frequencies.
enum Divisors<'a> {
    None,
    Always(Field<'a>),
    ByLength { short: Field<'a>, long: Field<'a> },
}

pub(super) fn add(candidates: &mut Candidates, overrides: &Section) -> Result<()> {
    let stated = candidates.keys;
    let rope_type = stated.get(TYPE);
    let name = rope_type
        .as_ref()
        .map_or(Ok(implied_type(candidates)), Field::text)?;
    if let Some(field) = &rope_type
        && !matches!(name, "none" | "linear" | "yarn" | "longrope")
    {
        return Err(field.must_be("one of none, linear, yarn or longrope"));
    }
    let scaling = match candidates.row.scaling {
        Scaling::Never | Scaling::NorBase => SlidingScaling::Plain,
        _ => (candidates.sliding).map_or(SlidingScaling::Scaled, |sliding| sliding.scaling),
    };
    let is_scaled = scaling == SlidingScaling::Scaled;
    let factor = match factor(candidates, name)? {
        None if is_scaled => {
            factor_that_ollama_omits(candidates).or_else(|| factor_in_the_base(candidates))
        }
        factor => factor,
    };
    let stretch = factor.as_ref().map_or(Ok(1.0), Field::positive)?;
    let divisors = divisors(candidates)?;
    refuse_sliding_factor(candidates)?;
    let is_yarn = is_scaled && name == "yarn";
    // Llama's converter writes the type and drops the factors, which an override then has to give.
    let lacks_factors = is_scaled && name == "longrope" && matches!(divisors, Divisors::None);
    let ours = match (&factor, &divisors) {
        _ if is_yarn => "yarn",
        _ if lacks_factors => "longrope",
        (Some(_), _) if is_scaled => "linear",
        (_, Divisors::ByLength { .. }) => "longrope",
        _ => "default",
    };
    match &rope_type {
        Some(field) if is_scaled || name == "none" => {
            candidates.add_translated(ROPE_TYPE, field, ours)
        }
        _ if ours == "default" => {}
        _ => candidates.add_derived(ROPE_TYPE, "the keys and tensors of the file".into(), ours),
    }

    add_trained_len(candidates);
    if is_yarn {
        yarn::add(candidates, stretch)?;
    }
    candidates.add_stated("factor", factor.filter(|_| is_scaled));
    add_divisors(candidates, divisors, ours == "longrope");
    let has_multiplier =
        scaling != SlidingScaling::Plain && candidates.row.scaling != Scaling::Compressed;
    let multiplier = candidates
        .keys
        .other_than_one("rope.scaling.attn_factor")
        .filter(|_| has_multiplier);
    let multiplier = match multiplier {
        Some(field) if name == "yarn" && yarn::repeats_magnitude(candidates, &field, stretch)? => {
            None
        }
        multiplier => multiplier,
    };
    if ours == "longrope" {
        if candidates.row.loses_mscales
            && !overrides.has("attention_factor")
            && !overrides.has(ROPE_TYPE)
        {
            refuse_computed_mscale(multiplier.as_ref())?;
        }
        match multiplier {
            Some(field) => candidates.add_preset("attention_factor", field),
            None if lacks_factors => {}
            None => candidates.add_preset_default("attention_factor", 1),
        }
    } else {
        candidates.add_stated(keys::ATTENTION_MULTIPLIER, multiplier);
    }
    Ok(())
}

/// The converter drops Phi-MoE's `short_mscale` and `long_mscale`, and computes Phi-3's factor.
fn refuse_computed_mscale(multiplier: Option<&Field>) -> Result<()> {
    const PHI_3_5_MOE: f64 = 1.243163;
    let stated = multiplier.map_or(Ok(1.0), Field::positive)?;
    if (stated - PHI_3_5_MOE).abs() > 1e-4 {
        bail!(
            ChoiceNeeded: "this file has an attention factor of {stated:.4}, but the converter drops the model's \
             own long_mscale, which is {PHI_3_5_MOE} in Phi-3.5-MoE: give the right one to \
             ConfigReader::parameters, with RopeParameters::with_attention_factor"
        )
    }
    Ok(())
}

/// With no type a factor is linear, but Ollama's gpt-oss shows YaRN by its trained length.
fn implied_type(candidates: &Candidates) -> &'static str {
    let has_trained_len = candidates.keys.get(TRAINED_LENGTH).is_some();
    match candidates.row.scaling {
        Scaling::GptOss if has_trained_len => "yarn",
        _ => "linear",
    }
}

/// Ollama's own engine knew that Gemma 3 is scaled from 4B up, so its files do not say so.
fn factor_that_ollama_omits(candidates: &Candidates) -> Option<Field<'static>> {
    let keys = candidates.keys;
    let has = |key| keys.get(key).is_some();
    let whole = |key| keys.get(key).and_then(|field| field.value.as_u64());
    let has_usual_base = keys.get(BASE).is_some_and(|base| base.path.ends_with(BASE));
    let is_ollamas = keys.file.has_vision_tensors()
        || has("mm.tokens_per_image")
        || has("rope.local.freq_base")
        || !has("attention.layer_norm_rms_epsilon")
        || !has_usual_base;
    let is_large = whole("context_length") >= Some(131_072)
        || matches!(whole("block_count"), Some(34 | 48 | 62));
    let states_scaling = has(TYPE) || FACTORS.into_iter().any(has);
    if candidates.row.scaling != Scaling::Gemma3 || !is_ollamas || !is_large || states_scaling {
        return None;
    }
    let key = format!("{}.{}", printable(keys.prefix), FACTORS[0]);
    let message = format_args!(
        "{key} is missing, as in Ollama's files, so the global layers have this model's linear \
         factor of 8, though llama.cpp leaves them unscaled"
    );
    keys.usage.note(NoteKind::Departure, &key, message);
    Some(Field::new(Origin::Default, "factor", 8))
}

fn factor_in_the_base(candidates: &Candidates) -> Option<Field<'static>> {
    let (base, usage) = (candidates.base_that_is_a_factor()?, candidates.keys.usage);
    let message = format_args!(
        "{} is that of ChatGLM2-6B-32K, which has a base of 10000 and divides positions by 16, \
         though llama.cpp takes it as the base",
        base.path
    );
    usage.mark_used(&base);
    usage.note(NoteKind::Departure, &base.path, message);
    Some(Field::new(Origin::Default, "factor", 16))
}

/// Ollama states a scaling for sliding layers, which has been 1 in every known file.
fn refuse_sliding_factor(candidates: &Candidates) -> Result<()> {
    let keys = candidates.keys;
    keys.take("rope.swa.scaling.type");
    match keys.other_than_one("rope.swa.scaling.factor") {
        Some(factor) => {
            Err(factor
                .must_be("1, since sliding layers are not known to have a scaling of their own"))
        }
        None => Ok(()),
    }
}

/// The stretch of the context, if there is one.
fn factor<'a>(candidates: &Candidates<'a, '_>, rope_type: &str) -> Result<Option<Field<'a>>> {
    let stated = candidates.keys;
    let Some(key) = FACTORS.into_iter().find(|key| stated.get(key).is_some()) else {
        return Ok(None);
    };
    if let (Some(winner), Some(older)) = (stated.get(FACTORS[0]), stated.get(FACTORS[1])) {
        let reason = format_args!("{} takes precedence", winner.path);
        stated.usage.confirm(&older, &winner.value, reason);
    }
    let Some(factor) = stated.nonzero(key).and(candidates.keys.other_than_one(key)) else {
        return Ok(None);
    };
    factor.positive()?;
    if rope_type == "none" {
        stated.usage.pass_over(&factor, "the scaling type is none");
        return Ok(None);
    }
    Ok(Some(factor))
}

fn add_trained_len(candidates: &mut Candidates) {
    let stated = candidates.keys;
    let trained_len = stated.nonzero(TRAINED_LENGTH);
    if let (Some(trained_len), Some(max_len)) = (&trained_len, stated.get("context_length"))
        && trained_len.holds(&max_len.value)
    {
        stated.usage.mark_used(trained_len);
    }
    candidates.add_stated(TRAINED_LEN, trained_len);
}

fn divisors<'a>(candidates: &Candidates<'a, '_>) -> Result<Divisors<'a>> {
    let (file, factors) = (candidates.keys.file, candidates.row.factors);
    match factors {
        Factors::Never => return Ok(Divisors::None),
        Factors::GlobalLayers | Factors::RequiredInGlobalLayers if candidates.sliding.is_some() => {
            return Ok(Divisors::None);
        }
        _ => {}
    }
    let tensor = |name| {
        file.tensor(name)
            .map(|field| of_rotated_pairs(candidates, field))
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
fn of_rotated_pairs<'a>(candidates: &Candidates, mut tensor: Field<'a>) -> Field<'a> {
    let width = candidates
        .list
        .iter()
        .find(|candidate| candidate.key == ROTARY_DIM);
    if candidates.row.width == Width::HalvedInGlobalLayers
        && let Some(width) = width.and_then(|candidate| candidate.field.value.as_u64())
        && let Some(entries) = tensor.value.to_mut().as_array_mut()
    {
        entries.truncate(width as usize / 2);
    }
    tensor
}

fn add_divisors<'a>(
    candidates: &mut Candidates<'a, '_>,
    divisors: Divisors<'a>,
    is_the_type: bool,
) {
    match divisors {
        Divisors::None => {}
        Divisors::Always(field) => candidates.add_stated(keys::DIVISORS, Some(field)),
        Divisors::ByLength { short, long } => {
            let message = format_args!(
                "{} is used once the sequence outgrows the trained length, as in transformers, \
                 though llama.cpp goes by its context size; RotaryEmbedding::pinned does that too",
                long.path
            );
            (candidates.keys.usage).note(NoteKind::Departure, &long.path, message);
            let (short_key, long_key) = match is_the_type {
                true => ("short_factor", "long_factor"),
                false => (keys::DIVISORS, keys::LONG_DIVISORS),
            };
            candidates.add_stated(short_key, Some(short));
            candidates.add_stated(long_key, Some(long));
        }
    }
}
