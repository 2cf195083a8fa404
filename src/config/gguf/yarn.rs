//! YaRN's keys, which mean different things by architecture and by the tool that wrote them.

use super::candidates::Candidates;
use crate::config::field::Field;
use crate::config::keys::Key;
use crate::config::report::NoteKind;
use crate::config::stated::{Candidate, Rank};
use crate::config::value::{number, printable};
use crate::error::Result;
use crate::frequencies::yarn_magnitude;
use crate::models::gguf::Scaling;
use crate::setting::Origin;

const EXT_FACTOR: &str = "rope.scaling.yarn_ext_factor";
const LOG_MULTIPLIER: &str = "rope.scaling.yarn_log_multiplier";
const MSCALE: &str = "rope.scaling.mscale";
const TRUNCATE: &str = "rope.scaling.yarn_truncate";

/// Whether `attn_factor` only repeats YaRN's own magnitude, as it does where a converter has put the
/// `attention_factor` of a config.json there.
pub(super) fn repeats_magnitude(
    candidates: &Candidates,
    multiplier: &Field,
    factor: f64,
) -> Result<bool> {
    // Such files have the value to four decimals or more.
    let is_near = (multiplier.positive()? / yarn_magnitude(factor, 1.0) - 1.0).abs() < 1e-4;
    let repeats = is_near && candidates.keys.nonzero(LOG_MULTIPLIER).is_none();
    if repeats {
        let path = &multiplier.path;
        let message = format_args!(
            "{path} repeats YaRN's magnitude, which is applied once, though llama.cpp squares it"
        );
        candidates.keys.usage.mark_used(multiplier);
        candidates
            .keys
            .usage
            .note(NoteKind::Departure, path, message);
    }
    Ok(repeats)
}

pub(super) fn add(candidates: &mut Candidates, factor: f64) -> Result<()> {
    use Scaling::*;
    let (stated, scaling) = (candidates.keys, candidates.row.scaling);
    candidates.add_preset_default("factor", 1);
    let reads_betas = matches!(scaling, Betas | Laguna | Mistral | Grok);
    for (key, name, is_read) in [
        ("beta_fast", "rope.scaling.yarn_beta_fast", reads_betas),
        ("beta_slow", "rope.scaling.yarn_beta_slow", reads_betas),
        ("truncate", TRUNCATE, false),
    ] {
        add_departing(candidates, key, stated.get(name), !is_read);
    }
    if scaling == Grok {
        candidates.add_preset_default("beta_fast", 8);
    }
    if scaling == GptOss && stated.get(TRUNCATE).is_none() {
        candidates.add_preset_default("truncate", false);
        let key = format!("{}.{TRUNCATE}", printable(stated.prefix));
        let message = format_args!(
            "{key} is missing, and YaRN's ramp is not truncated, as in this model, though llama.cpp truncates it"
        );
        stated.usage.note(NoteKind::Departure, &key, message);
    }
    // llama.cpp saves -1 for a factor that is not set.
    match stated
        .other_than(-1, EXT_FACTOR)
        .and(stated.other_than_one(EXT_FACTOR))
    {
        Some(field) if scaling == Grok => return Err(field.must_be("1, for YaRN's usual ramp")),
        Some(field) => stated.usage.pass_over(&field, "only Grok has that factor"),
        None => {}
    }

    let magnitude = add_mscales(candidates, factor)?;
    let Some(field) = stated.get("rope.scaling.yarn_attn_factor") else {
        return Ok(());
    };
    let is_near = |a: f64, b: f64| (a / b - 1.0).abs() < 1e-6;
    let value = field.positive()?;
    // The converter writes two keys of a config.json here: `attention_factor`, which replaces
    // YaRN's magnitude, and `attn_factor`, which multiplies it.
    // Grok has the second, and so has a model whose value exactly cancels the magnitude. A 1 is the
    // second in Laguna, and beside the other multiplier of the YaRN paper.
    let multiplies = match value {
        1.0 => scaling == Laguna || stated.get(EXT_FACTOR).is_some(),
        _ => factor > 1.0 && (value * magnitude - 1.0).abs() < 1e-4,
    };
    if scaling == Grok || (multiplies && value == 1.0) {
        let reason = "llama.cpp overwrites it with YaRN's magnitude";
        stated.usage.confirm(&field, &1.into(), reason);
    } else if multiplies {
        add_departing(candidates, "attn_factor", Some(field), true);
    } else {
        add_departing(
            candidates,
            "attention_factor",
            Some(field),
            !is_near(value, magnitude),
        );
    }
    Ok(())
}

/// Adds what changes YaRN's magnitude, and returns that.
fn add_mscales(candidates: &mut Candidates, factor: f64) -> Result<f64> {
    use Scaling::*;
    let (stated, scaling) = (candidates.keys, candidates.row.scaling);
    let is_deepseek = matches!(scaling, DeepSeek | DeepSeek2 | Mistral4 | Glm);
    candidates.rules.softmax_is_disputed = scaling == Mistral4;
    candidates.rules.scales_softmax = is_deepseek;
    candidates.rules.attention_factor_scales_softmax = is_deepseek;
    if scaling == Compressed {
        candidates.add_preset_default("attention_factor", 1);
        return Ok(1.0);
    }
    let field = stated.nonzero(LOG_MULTIPLIER);
    let Some(field) = field.filter(|_| is_deepseek || matches!(scaling, Mistral | MistralLarge))
    else {
        // Alone it has no effect, so only another value than the default deserves a note.
        stated.other_than_one(MSCALE);
        return Ok(yarn_magnitude(factor, 1.0));
    };
    let mut all_dim = field.positive()?;
    if is_deepseek {
        all_dim *= 10.0;
        stated.usage.mark_used(&field);
        let formula = format!("10 * {}", field.path);
        candidates.add_preset(
            "mscale_all_dim",
            Field::new(Origin::Derived, formula, number(all_dim)),
        );
    } else {
        candidates.add_stated("mscale_all_dim", Some(field.clone()));
    }
    if scaling == Glm {
        stated.usage.depart(&field);
    }
    // Only Ollama writes `mscale`.
    let mscale = match stated.nonzero(MSCALE) {
        Some(field) => field,
        None if scaling == DeepSeek2 => Field::new(Origin::Default, "mscale", number(all_dim)),
        None => Field::new(Origin::Default, "mscale", 1),
    };
    candidates.add_preset("mscale", mscale.clone());
    let mscale = mscale.positive()?;
    Ok(yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dim))
}

fn add_departing<'a>(
    candidates: &mut Candidates<'a, '_>,
    key: Key,
    field: Option<Field<'a>>,
    is_ignored: bool,
) {
    let candidate = field.map(|field| Candidate::new(key, field, Rank::Parameters));
    (candidates.list).extend(candidate.map(|candidate| candidate.ignored_upstream_if(is_ignored)));
}
