//! The keys that some engine reads, and that may therefore not be left unread if they disagree.

use serde_json::Value;

use super::vocabulary::Topic;
use crate::config::keys::{Key, PAIRING, PARTIAL, ROPE_TYPE, ROTARY_DIM, THETA};
use crate::config::rope_types::RopeType;
use crate::config::stated::Refusal;
use crate::convention::Width;
use crate::error::ErrorKind;
use crate::models::{Family, Rotated};

/// The error for a key at the top of a tower, should it turn out to disagree with the rotation.
pub fn contradiction(family: &Family, key: &str, topic: Topic, value: &Value) -> Option<Refusal> {
    let differs = |what: &str, call: &str, keys: &'static [Key]| {
        let message = format!(
            "states another {what} than this model type has, under a key that it does not read. If \
             that is right, state it with {call}"
        );
        Refusal::new(ErrorKind::ChoiceNeeded, message).unless_stated(keys)
    };
    let pairing = || differs("pairing", "ConfigReader::pairing", &[PAIRING]);
    let scaling = || differs("scaling", "ConfigReader::parameters", &[ROPE_TYPE]);
    let base = || {
        let call = "ConfigReader::parameters and RopeParameters::with_theta";
        differs("base", call, &[THETA])
    };
    let no_rotation = || {
        let message = "says that q and k are not rotated, though they are in this model type";
        Refusal::new(ErrorKind::NoRotation, message)
    };
    let is_interval = matches!(key, "nope_layer_interval" | "no_rope_layer_interval");
    let skips_layers = topic == Topic::RotatedLayers || (is_interval && *value != 0);
    match (topic, value.as_str()) {
        (Topic::UsesRope | Topic::ReplacesRope, _) if value.is_boolean() || value.is_u64() => {
            Some(no_rotation())
        }
        (Topic::Interleaved | Topic::HalfSplit, _) if value.is_boolean() => Some(pairing()),
        (Topic::EmbeddingType, Some("rope_gptj" | "rope_gpt_neox")) => Some(pairing()),
        // TensorRT-LLM keeps the numbers of these under keys of its own.
        (Topic::EmbeddingType, Some("long_rope" | "yarn")) => Some(scaling()),
        // BERT's default, which encoders that do rotate have inherited.
        (Topic::EmbeddingType, Some("absolute")) => None,
        (Topic::EmbeddingType, Some(name))
            if !name.contains("rope") && !name.contains("rotary") =>
        {
            Some(no_rotation())
        }
        _ if skips_layers && family.rotated == Rotated::All && family.layer_types.is_empty() => {
            let message = "leaves some layers unrotated, though this model type rotates all";
            Some(Refusal::new(ErrorKind::Unsupported, message))
        }
        // Under their usual names, these two are unread only where the model's own values win.
        (Topic::Theta, _) if key != THETA && !family.is_only_tower => Some(base()),
        // In latent attention another key gives the width, and these describe other layers.
        (Topic::Fraction | Topic::RotaryDim, _) if family.rules.width == Width::Whole => None,
        (Topic::Fraction | Topic::RotaryDim, _) if key != PARTIAL && !family.is_only_tower => {
            let call = "ConfigReader::parameters and RopeParameters::with_partial_rotary_factor";
            Some(differs("rotated width", call, &[PARTIAL, ROTARY_DIM]))
        }
        // Forks of diffusion transformers keep the name of the class, and add a scaling.
        _ if family.is_only_tower && !topic.is_size() && !topic.is_about_layers() => {
            let message = "is not a key of this class, and may change its rotation";
            Some(Refusal::new(ErrorKind::Unsupported, message))
        }
        (Topic::Rope | Topic::RopeType, _) if names_a_scaling(topic, value) => Some(scaling()),
        (Topic::Rope, _) if key == "use_scaled_rope" && *value == true => Some(scaling()),
        (Topic::Factor, _) if value.is_number() => Some(scaling()),
        (Topic::Rope, _) if base_inside(value).is_some() => Some(base()),
        _ => None,
    }
}

/// The base in an object that is like `rope_parameters` and names no scaling.
pub fn base_inside(value: &Value) -> Option<f64> {
    let mut keys = [THETA, "theta", "base"].into_iter();
    let base = keys.find_map(|key| value.get(key)?.as_f64());
    base.filter(|_| !names_a_scaling(Topic::Rope, value))
}

/// Whether the value is the name of a scaling, or an object like TensorRT-LLM's `rotary_scaling`.
fn names_a_scaling(topic: Topic, value: &Value) -> bool {
    let name = match topic {
        Topic::RopeType => Some(value),
        _ => value.get(ROPE_TYPE).or(value.get("type")),
    };
    match name {
        Some(name) => name
            .as_str()
            .and_then(RopeType::named)
            .is_some_and(RopeType::scales),
        None => value
            .get("factor")
            .and_then(Value::as_f64)
            .is_some_and(|factor| factor != 1.0),
    }
}
