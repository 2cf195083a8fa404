//! Reads the scales on q that grow with the position, which llama.cpp calls a temperature.

use super::file::Metadata;
use crate::config::stated::GrowingScale;
use crate::config::value::printable;
use crate::error::Result;
use crate::models::gguf::Architecture;
use crate::query_scale::Growth;

const STRENGTH: &str = "attention.temperature_scale";
const LENGTH: &str = "attention.temperature_length";

pub(super) fn read(
    keys: &Metadata,
    row: &Architecture,
    has_sliding_layers: bool,
) -> Result<Option<GrowingScale>> {
    let stated = |key| keys.nonzero(key).and_then(|_| keys.take(key));
    let strength = stated(STRENGTH).map(|field| field.positive()).transpose()?;
    let growth = match row.unrotated_scale {
        // llama.cpp gives Llama 4 no temperature if it has no chunked layers.
        Some(_) if !has_sliding_layers => return Ok(None),
        Some(mut growth) => {
            if let Growth::Steps {
                beta: usual,
                period,
                ..
            }
            | Growth::Power {
                exponent: usual,
                period,
            } = &mut growth
            {
                *usual = strength.unwrap_or(*usual);
                *period = stated(LENGTH).map_or(Ok(*period), |field| field.count())?;
            }
            growth
        }
        None => {
            let Some(beta) = strength else {
                return Ok(None);
            };
            let lengths = [
                LENGTH,
                "rope.scaling.original_context_length",
                "context_length",
            ];
            let length = lengths.into_iter().find_map(stated);
            Growth::ministral(beta, length.ok_or_else(|| keys.missing(LENGTH))?.count()?)
        }
    };
    Ok(Some(GrowingScale {
        growth,
        is_for_unrotated_only: row.unrotated_scale.is_some(),
        path: stated(STRENGTH).map_or_else(|| printable(keys.prefix), |field| field.path),
    }))
}
