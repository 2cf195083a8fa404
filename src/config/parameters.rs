//! Hugging Face's `rope_parameters`.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, json};

use super::document::Document;
use super::keys::THETA;
use super::parameter_object::{layer_entries, stated_type};
use super::rope_types::{self, RopeType};
use super::section::Section;
use super::value::{Object, normalize_numbers, number};
use crate::error::{Error, Result};
use crate::setting::Origin;
use crate::{AxialLayout, MropeLayout};

/// A `rope_parameters` object: a rope type and its keys, or one such object per layer type.
///
/// It reads and writes Hugging Face's JSON through serde, and keeps keys that it does not know,
/// which a config then refuses.
/// It is not a model's whole rotation: as a `rope_scaling` field of your own config it would miss
/// the base and the sizes around it, so use [`RopeConfig::parse`](crate::RopeConfig::parse) there.
///
/// Parsing checks each value. Whether the values are complete and fit the head is checked when
/// they become part of a [`RopeConfig`](crate::RopeConfig), since the file may supply the rest.
///
/// ```
/// use candle_rope::{RopeConfig, RopeParameters};
///
/// let built = RopeParameters::yarn(4.0).with_original_max_position_embeddings(32768);
/// let parsed: RopeParameters =
///     r#"{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}"#
///         .parse()?;
/// assert_eq!(built, parsed);
///
/// let config = RopeConfig::new(128, built.with_theta(1e6))?;
/// # Ok::<(), candle_rope::Error>(())
/// ```
#[derive(Clone, Debug, Default, Serialize)]
#[serde(transparent)]
pub struct RopeParameters {
    object: Object,
    /// Whether they came from JSON, where the base may have been left behind outside the object.
    #[serde(skip)]
    is_deserialized: bool,
}

impl PartialEq for RopeParameters {
    fn eq(&self, other: &Self) -> bool {
        self.object == other.object
    }
}

impl RopeParameters {
    /// No scaling. Unlike [`default`](Self::default), which states nothing, this switches off
    /// the scaling of a config that it is laid over.
    pub fn unscaled() -> Self {
        Self::of_type("default")
    }

    /// Position interpolation: every frequency is divided by `factor`.
    pub fn linear(factor: f64) -> Self {
        Self::of_type("linear").with_factor(factor)
    }

    /// Dynamic NTK scaling: the base grows once a sequence outgrows `max_position_embeddings`.
    ///
    /// Without a file to take that length from, state it with
    /// [`with_original_max_position_embeddings`](Self::with_original_max_position_embeddings).
    pub fn dynamic(factor: f64) -> Self {
        Self::of_type("dynamic").with_factor(factor)
    }

    /// Fixed NTK-aware scaling: a base of `theta * alpha^(d / (d - 2))` at every length.
    pub fn ntk(alpha: f64) -> Self {
        Self::of_type("dynamic").with("alpha", number(alpha))
    }

    /// YaRN, for a context `factor` times as long as the trained one.
    pub fn yarn(factor: f64) -> Self {
        Self::of_type("yarn").with_factor(factor)
    }

    /// LongRoPE, with a divisor for each pair within the trained length and another beyond it.
    pub fn longrope(short_factor: &[f64], long_factor: &[f64]) -> Self {
        let list = |divisors: &[f64]| Value::from_iter(divisors.iter().copied().map(number));
        Self::of_type("longrope")
            .with("short_factor", list(short_factor))
            .with("long_factor", list(long_factor))
    }

    /// Llama 3.1's scaling.
    pub fn llama3(factor: f64, low_freq_factor: f64, high_freq_factor: f64) -> Self {
        Self::of_type("llama3")
            .with_factor(factor)
            .with("low_freq_factor", number(low_freq_factor))
            .with("high_freq_factor", number(high_freq_factor))
    }

    /// Gemma 4's scheme: pairs span the whole head, and only the fastest `fraction` of them rotate.
    pub fn proportional(fraction: f64) -> Self {
        Self::of_type("proportional").with_partial_rotary_factor(fraction)
    }

    /// Axial RoPE, for a grid of patches.
    pub fn axial(layout: AxialLayout) -> Self {
        Self::of_type("axial").with("axial_layout", json!(layout))
    }

    /// Axial RoPE with one block of channels for each position axis, as in diffusion
    /// transformers. The blocks have to add up to the head: FLUX has `[16, 56, 56]`, and
    /// [interleaved](crate::Pairing::Interleaved) pairs.
    pub fn axial_blocks(channels: &[usize]) -> Self {
        Self::of_type("axial").with("axes_dims", channels)
    }

    /// Sets an NTK `alpha` for each block of [`axial_blocks`](Self::axial_blocks). A block of `w`
    /// channels then has the base `theta * alpha^(w / (w - 2))`.
    pub fn with_axes_alpha(self, alphas: &[f64]) -> Self {
        self.with(
            "axes_alpha",
            Value::from_iter(alphas.iter().copied().map(number)),
        )
    }

    /// Sets `rope_theta`, the base of the frequencies.
    pub fn with_theta(self, theta: f64) -> Self {
        self.with("rope_theta", number(theta))
    }

    /// Sets the share of each head's channels that is rotated.
    pub fn with_partial_rotary_factor(self, fraction: f64) -> Self {
        self.with("partial_rotary_factor", number(fraction))
    }

    /// Sets how many times as long as the trained context the scaled one is.
    pub fn with_factor(self, factor: f64) -> Self {
        self.with("factor", number(factor))
    }

    /// Sets the context length that the model was trained with.
    pub fn with_original_max_position_embeddings(self, length: usize) -> Self {
        self.with("original_max_position_embeddings", length)
    }

    /// Replaces the attention factor that YaRN or LongRoPE would compute.
    pub fn with_attention_factor(self, attention_factor: f64) -> Self {
        self.with("attention_factor", number(attention_factor))
    }

    /// Sets the ends of YaRN's ramp, in turns per trained context. They default to 32 and 1.
    pub fn with_betas(self, beta_fast: f64, beta_slow: f64) -> Self {
        self.with("beta_fast", number(beta_fast))
            .with("beta_slow", number(beta_slow))
    }

    /// Sets the two coefficients of DeepSeek's YaRN.
    pub fn with_mscales(self, mscale: f64, mscale_all_dim: f64) -> Self {
        self.with("mscale", number(mscale))
            .with("mscale_all_dim", number(mscale_all_dim))
    }

    /// Lets YaRN's ramp start and end between pairs, as in gpt-oss.
    pub fn without_truncation(self) -> Self {
        self.with("truncate", false)
    }

    /// Shares out the pairs among time, height and width, so many for each.
    pub fn with_mrope_section(self, section: [usize; 3]) -> Self {
        self.with("mrope_section", section)
    }

    /// Sets the order in which the pairs are shared out.
    pub fn with_mrope_layout(self, layout: MropeLayout) -> Self {
        self.with("mrope_layout", json!(layout))
    }

    /// Sets the parameters of the layers of one type, such as `"full_attention"`. `None` leaves
    /// those layers unrotated.
    pub fn with_layer_type(mut self, layer_type: &str, parameters: Option<Self>) -> Self {
        self.is_deserialized |= parameters.as_ref().is_some_and(|own| own.is_deserialized);
        self.with(layer_type, parameters.map(|parameters| parameters.object))
    }

    /// The value of a key, or `None` if it is not stated.
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.object.get(key)
    }

    /// Lays `other` over these parameters, key by key. A new type drops the old one's keys.
    pub(super) fn merge(&mut self, other: Self) {
        merge(&mut self.object, other.object);
    }

    /// Whether they came from JSON, and give no base to some layer type.
    pub(super) fn may_have_lost_base(&self) -> bool {
        let flat = self.section();
        let has_own = !self.is_flat() && layer_entries(&flat).all(|(_, entry)| entry.has(THETA));
        self.is_deserialized && !flat.has(THETA) && !has_own
    }

    /// The layer types that have parameters of their own.
    pub(super) fn layer_types(&self) -> Vec<&str> {
        let section = self.section();
        layer_entries(&section).map(|(name, _)| name).collect()
    }

    pub(super) fn is_flat(&self) -> bool {
        self.layer_types().is_empty()
    }

    pub(super) fn section(&self) -> Section<'_> {
        Section::root(&self.object, Origin::Override)
    }

    fn of_type(rope_type: &str) -> Self {
        Self::default().with("rope_type", rope_type)
    }

    fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.object.insert(key.to_owned(), value.into());
        self
    }

    fn checked(mut object: Object) -> Result<Self> {
        object.values_mut().for_each(normalize_numbers);
        let parameters = Self {
            object,
            is_deserialized: true,
        };
        let flat = parameters.section();
        let nested = layer_entries(&flat).map(|(_, entry)| entry);
        for section in nested.chain([flat.clone()]) {
            for (key, field) in section.fields() {
                rope_types::check(key, &field)?;
            }
            if let Some(name) = section.get("rope_type").or_else(|| section.get("type")) {
                RopeType::named_by(&name)?;
            }
        }
        Ok(parameters)
    }
}

fn merge(base: &mut Object, over: Object) {
    let type_of = |object: &Object| stated_type(&Section::root(object, Origin::Override));
    if let (Some(old), Some(new)) = (type_of(base), type_of(&over))
        && old.name() != new.name()
    {
        base.retain(|key, _| key != "type" && !old.takes_along(key));
    }
    if over.contains_key("type") {
        base.remove("rope_type");
    }
    for (key, value) in over {
        match (base.get_mut(&key), value) {
            (Some(Value::Object(base)), Value::Object(over)) => merge(base, over),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

impl FromStr for RopeParameters {
    type Err = Error;

    fn from_str(json: &str) -> Result<Self> {
        Self::checked(Document::parse(json.as_bytes())?.root)
    }
}

impl<'de> Deserialize<'de> for RopeParameters {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Self::checked(Object::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}
