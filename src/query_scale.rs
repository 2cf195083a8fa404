//! The number by which a model multiplies its attention scores, besides its usual softmax scale.

use std::sync::Arc;

use crate::HeadLayout;

/// The scale on q: a number for each layer and token, by which attention scores are multiplied.
///
/// It is 1 in most models. It holds DeepSeek's softmax factor, Ministral's `llama_4_scaling_beta`,
/// Llama 4's attention temperature and Qwen 1's `use_logn_attn`. The rotation cannot apply it,
/// since latent attention rotates only a slice of q, and Llama 4 scales its unrotated layers.
/// It leaves out a softmax scale that has nothing to do with positions, such as Gemma's
/// `query_pre_attn_scalar` or Granite's `attention_multiplier`.
///
/// ```
/// use candle_rope::RopeConfig;
///
/// let (config, scale) = RopeConfig::from_json(r#"{"model_type": "ministral3"}"#)?.take_query_scale()?;
/// assert_eq!(scale.constant(), None);
/// assert_eq!(scale.at(0, 16383), 1.0);
/// assert_eq!(scale.at(0, 16384), 1.0 + 0.1 * 2f64.ln());
/// # Ok::<(), candle_rope::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct QueryScale {
    /// Empty if every layer has `rest`.
    layers: Arc<[LayerScale]>,
    /// That of any further layer, such as a draft layer.
    rest: LayerScale,
    pub(crate) layout: HeadLayout,
    /// In latent attention, the size of the rotated slice, which is only a part of the q to scale.
    pub(crate) rotary_slice: Option<usize>,
}

/// The scale in one layer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LayerScale {
    pub factor: f64,
    pub growth: Option<Growth>,
}

/// How a scale grows with the position `p`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Growth {
    /// `1 + beta * ln(1 + floor((p + offset) / period))`
    Steps {
        beta: f64,
        period: usize,
        offset: usize,
    },
    /// `(1 + (p + 1) / period)^exponent`
    Power { exponent: f64, period: usize },
    /// `ln(p + 1) / ln(trained_len)`, and at least 1.
    Logarithm { trained_len: usize },
}

impl QueryScale {
    pub(crate) fn new(
        mut layers: Vec<LayerScale>,
        rest: LayerScale,
        rotary_slice: Option<usize>,
    ) -> Self {
        if layers.iter().all(|layer| *layer == rest) {
            layers.clear();
        }
        Self {
            layers: layers.into(),
            rest,
            layout: HeadLayout::default(),
            rotary_slice,
        }
    }

    /// The scale, if it is the same in every layer and at every position. Multiply the softmax
    /// scale by it, and q needs no further pass.
    pub fn constant(&self) -> Option<f64> {
        self.rest.constant().filter(|_| self.layers.is_empty())
    }

    /// The scale of the token at `position`, in the layer of this index.
    pub fn at(&self, layer: usize, position: usize) -> f64 {
        self.of_layer(layer).at(position as f64)
    }

    pub(crate) fn of_layer(&self, layer: usize) -> LayerScale {
        *self.layers.get(layer).unwrap_or(&self.rest)
    }
}

impl Growth {
    /// Llama 4's attention temperature.
    pub const fn llama4(beta: f64, period: usize) -> Self {
        Self::Steps {
            beta,
            period,
            offset: 1,
        }
    }

    /// Ministral's, whose first step is at the trained length.
    pub const fn ministral(beta: f64, period: usize) -> Self {
        Self::Steps {
            beta,
            period,
            offset: 0,
        }
    }
}

impl LayerScale {
    pub fn constant(self) -> Option<f64> {
        self.growth.is_none().then_some(self.factor)
    }

    /// A position below 0, which padding may have, counts as 0.
    pub fn at(self, position: f64) -> f64 {
        let position = position.max(0.0);
        let grown = self.growth.map_or(1.0, |growth| match growth {
            Growth::Steps {
                beta,
                period,
                offset,
            } => 1.0 + beta * ((position + offset as f64) / period as f64).floor().ln_1p(),
            Growth::Power { exponent, period } => {
                (1.0 + (position + 1.0) / period as f64).powf(exponent)
            }
            Growth::Logarithm { trained_len } => (position + 1.0).log(trained_len as f64).max(1.0),
        });
        self.factor * grown
    }
}
