//! A config's scale on q, and whether the caller has taken it.

use super::RopeConfig;
use crate::config::request::ResolvedClass;
use crate::error::{Result, bail};
use crate::query_scale::{LayerScale, QueryScale};

/// Whether the caller holds the config's scale on q.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ScaleState {
    NotTaken,
    Taken,
    /// An override has changed the scale since it was taken.
    Outdated,
}

/// The scale on q.
impl RopeConfig {
    /// Returns the config and its [`QueryScale`], which attention then has to apply.
    ///
    /// An embedding can be built only from the returned config, unless the scale is 1. Take it
    /// after any overrides, since they can change it.
    pub fn take_query_scale(self) -> Result<(Self, QueryScale)> {
        let taken = self.query_scale()?;
        let scale = ScaleState::Taken;
        Ok((Self { scale, ..self }, taken))
    }

    pub(super) fn query_scale(&self) -> Result<QueryScale> {
        let growing = self.model.growing_scale.as_ref();
        let in_layer = |factor, is_rotated: bool| LayerScale {
            factor,
            growth: growing
                .filter(|scale| !(is_rotated && scale.is_for_unrotated_only))
                .map(|scale| scale.growth),
        };
        let factor = |class: &ResolvedClass| class.rotation.softmax_scale_factor;
        let usual = self.classes().next().map_or(1.0, factor);
        if self.layer_count().is_none() && self.classes().any(|class| factor(class) != usual) {
            bail!(
                ChoiceNeeded: "the scale on q differs between layer types, and the config does not say \
                 which layer has which: state that with RopeConfig::with_layer_types"
            )
        }
        let mut layers = vec![in_layer(usual, false); self.layer_count().unwrap_or(0)];
        for class in &self.model.classes {
            for &layer in &class.layers {
                layers[layer] = in_layer(factor(class), true);
            }
        }
        let slice = |class: &ResolvedClass| {
            class
                .rotation
                .is_latent
                .then_some(class.rotation.spec.head_dim)
        };
        let mut slices = self.classes().map(slice);
        let shared = slices
            .next()
            .flatten()
            .filter(|&first| slices.all(|other| other == Some(first)));
        Ok(QueryScale::new(layers, in_layer(usual, true), shared))
    }

    /// Fails if attention would lack the scale on q, or have one from before an override.
    pub(crate) fn check_scale_is_taken(&self) -> Result<()> {
        let what = match self.scale {
            ScaleState::Taken => return Ok(()),
            ScaleState::Outdated => bail!(
                ChoiceNeeded: "an override has changed the scale on q since it was taken: call \
                 `take_query_scale` after the overrides"
            ),
            ScaleState::NotTaken => {
                match (self.query_scale()?.constant(), &self.model.growing_scale) {
                    (Some(1.0), _) => return Ok(()),
                    (Some(factor), _) => format!("by {factor:.4}"),
                    (None, Some(growing)) => format!("by its position ({})", growing.path),
                    (None, None) => "by a factor for each layer".to_owned(),
                }
            }
        };
        bail!(
            ChoiceNeeded: "this model also scales q {what}, which the rotation does not do: add \
             `let (config, scale) = config.take_query_scale()?;` before this call, and \
             `let q = scale.apply(&q, layer, offset..offset + tokens)?;` on the whole of q in each \
             attention layer; or multiply the softmax scale by `scale.constant()`, if it has one"
        )
    }
}
