//! One embedding for each layer of a model.

use candle_core::{Device, Result, bail};

use crate::embedding::CACHE_BYTES;
use crate::{HeadLayout, Positions, RopeConfig, RotaryEmbedding, Rotation};

/// The embedding of each layer, for models whose layers rotate differently or not at all.
///
/// Layers with the same rotation share one cache, and all caches together take at most 32 MiB.
///
/// ```
/// use candle_core::Device;
/// use candle_rope::{LayerEmbeddings, RopeConfig};
///
/// // SmolLM3 leaves every fourth layer unrotated.
/// let config = RopeConfig::from_json(r#"{"model_type": "smollm3"}"#)?;
/// let layers = LayerEmbeddings::new(&config, &Device::Cpu)?;
/// assert!(layers.get(2)?.is_some());
/// assert!(layers.get(3)?.is_none());
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LayerEmbeddings {
    embeddings: Vec<RotaryEmbedding>,
    /// For each layer, an index into `embeddings`.
    layers: Vec<Option<usize>>,
}

impl LayerEmbeddings {
    /// Builds each distinct embedding of the config once.
    ///
    /// Fails if the config does not say which layer has which rotation.
    pub fn new(config: &RopeConfig, device: &Device) -> Result<Self> {
        let Some(count) = config.layer_count() else {
            bail!(
                "the config does not say which layers the model has: state layer_types in the \
                 file or with RopeConfig::with_layer_types"
            )
        };
        let parts = config.split();
        let budget = 2 * CACHE_BYTES / parts.len().max(2);
        let (mut specs, mut embeddings) = (Vec::new(), Vec::new());
        let mut layers = vec![None; count];
        for part in &parts {
            let spec = part.spec()?;
            let index = specs
                .iter()
                .position(|known| *known == spec)
                .unwrap_or(specs.len());
            if index == specs.len() {
                specs.push(spec);
                embeddings.push(RotaryEmbedding::within(budget, part, device)?);
            }
            for layer in part.rotated_layers() {
                layers[layer] = Some(index);
            }
        }
        Ok(Self { embeddings, layers })
    }

    /// The embedding of a layer, or `None` if that layer is not rotated.
    ///
    /// Fails if the model has no such layer.
    pub fn get(&self, layer: usize) -> Result<Option<&RotaryEmbedding>> {
        let Some(index) = self.layers.get(layer) else {
            bail!("the layer must be below {}, got {layer}", self.layers.len())
        };
        Ok(index.map(|index| &self.embeddings[index]))
    }

    /// The embedding of each layer in turn.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Option<&RotaryEmbedding>> {
        self.by_layer(&self.embeddings)
    }

    /// The rotation of each layer for one forward pass. Each distinct one is made once.
    pub fn at<'a>(&self, positions: impl Into<Positions<'a>>) -> Result<Vec<Option<Rotation>>> {
        let positions = positions.into();
        let distinct = self.map(|rope| rope.at(positions.clone()))?;
        Ok(self.by_layer(&distinct).map(Option::<&_>::cloned).collect())
    }

    /// [`RotaryEmbedding::with_layout`] for every layer.
    #[must_use]
    pub fn with_layout(self, layout: HeadLayout) -> Self {
        let embeddings = self.embeddings.into_iter();
        Self {
            embeddings: embeddings.map(|rope| rope.with_layout(layout)).collect(),
            layers: self.layers,
        }
    }

    /// [`RotaryEmbedding::pinned`] for every layer. Those that shared a cache still do.
    pub fn pinned(&self, seq_len: usize) -> Result<Self> {
        Ok(Self {
            embeddings: self.map(|rope| rope.pinned(seq_len))?,
            layers: self.layers.clone(),
        })
    }

    fn map<T>(&self, make: impl Fn(&RotaryEmbedding) -> Result<T>) -> Result<Vec<T>> {
        self.embeddings.iter().map(make).collect()
    }

    /// Hands each layer the item that was made from its embedding.
    fn by_layer<'a, T>(&self, distinct: &'a [T]) -> impl ExactSizeIterator<Item = Option<&'a T>> {
        let layers = self.layers.iter();
        layers.map(|index| index.map(|index| &distinct[index]))
    }
}
