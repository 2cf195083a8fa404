//! One embedding for each layer of a model.

use std::ops::Index;
use std::sync::Arc;

use candle_core::{Device, Result, bail};

use super::{CACHE_BYTES, CountedPositions, Delta, RotaryEmbedding};
use crate::config::limits::MAX_LAYERS;
use crate::{FrequencyKey, HeadLayout, RopeConfig, Rotation};

/// The embedding of each layer. It serves every model, including those whose layers rotate
/// differently or not at all.
///
/// Layers with the same rotation share one cache, and all caches together take at most 32 MiB.
///
/// ```
/// use candle_core::{DType, Device, Tensor};
/// use candle_rope::{LayerEmbeddings, RopeConfig};
///
/// // SmolLM3 leaves every fourth layer unrotated.
/// let config = RopeConfig::from_json(r#"{"model_type": "smollm3"}"#)?;
/// let ropes = LayerEmbeddings::new(&config, &Device::Cpu)?;
/// assert!(ropes.get(2)?.is_some() && ropes.get(3)?.is_none());
///
/// // Once in each forward pass, and then the same call in every layer.
/// let rotations = ropes.at(100..107)?;
/// let x = Tensor::ones((1, 4, 7, 128), DType::F32, &Device::Cpu)?;
/// let (q, k) = rotations[3].apply(&x, &x)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LayerEmbeddings {
    /// There is at least one.
    embeddings: Vec<RotaryEmbedding>,
    layers: Arc<Placement>,
}

/// The [`Rotation`] of each layer for one forward pass. Index it by the layer, or iterate.
///
/// In a layer that is not rotated, every call does all the rest of its work: it norms, copies and
/// fills caches. So a model needs no branch for such a layer.
#[derive(Clone, Debug)]
pub struct LayerRotations {
    /// That of the first embedding. Between two matmuls, each pointer to follow is a cache miss.
    first: Rotation,
    /// All layers below this have `first`.
    first_layers: usize,
    /// One for each further embedding, and then that of the unrotated layers, if there are any.
    others: Vec<Rotation>,
    layers: Arc<Placement>,
}

#[derive(Debug)]
struct Placement {
    /// For each layer and then each draft layer, its index among the embeddings.
    places: Vec<Option<usize>>,
    /// Without the draft layers.
    count: usize,
    has_unrotated: bool,
    /// How many layers, from layer 0 on, have the first embedding.
    first_layers: usize,
}

impl Placement {
    fn place(&self, layer: usize) -> Result<Option<usize>> {
        match self.places.get(layer) {
            Some(&place) => Ok(place),
            None => bail!(
                "rope: the layer must be below {}, got {layer}",
                self.places.len()
            ),
        }
    }

    fn iter(&self) -> impl ExactSizeIterator<Item = Option<usize>> {
        self.places[..self.count].iter().copied()
    }
}

impl LayerEmbeddings {
    /// Builds each distinct embedding of the config once.
    ///
    /// A config that has one rotation and does not count its layers, as from [`RopeConfig::new`],
    /// serves as many as a model may have. Fails if the config does not say which layer has which
    /// rotation, or has a scale on q that has not been [taken](RopeConfig::take_query_scale).
    pub fn new(config: &RopeConfig, device: &Device) -> Result<Self> {
        config.check_scale_is_taken()?;
        let Some(count) = config.layer_count() else {
            if config.spec().is_err() || config.check_every_layer_rotates().is_err() {
                bail!(
                    "the config does not say which layers the model has: state layer_types in the \
                     file or with RopeConfig::with_layer_types"
                )
            }
            let only = RotaryEmbedding::new(config, device)?;
            return Ok(Self::of(vec![only], vec![Some(0); MAX_LAYERS], MAX_LAYERS));
        };
        let parts = config.split();
        let budget = 2 * CACHE_BYTES / parts.len().max(2);
        let (mut specs, mut embeddings) = (Vec::new(), Vec::new());
        let mut places = vec![None; count];
        for part in &parts {
            let spec = part.spec()?;
            let index = (specs.iter().position(|known| *known == spec)).unwrap_or(specs.len());
            if index == specs.len() {
                specs.push(spec);
                embeddings.push(RotaryEmbedding::within(budget, part, device)?);
            }
            for layer in part.rotated_layers() {
                places[layer] = Some(index);
            }
        }
        if embeddings.is_empty() {
            bail!("none of the layers of this config is rotated")
        }
        places.resize(count + config.draft_layer_count(), Some(0));
        Ok(Self::of(embeddings, places, count))
    }

    fn of(embeddings: Vec<RotaryEmbedding>, places: Vec<Option<usize>>, count: usize) -> Self {
        let layers = Arc::new(Placement {
            has_unrotated: places.contains(&None),
            first_layers: places.iter().take_while(|x| **x == Some(0)).count(),
            places,
            count,
        });
        Self { embeddings, layers }
    }

    /// The embedding of a layer, or `None` if that layer is not rotated.
    ///
    /// Draft layers, such as DeepSeek V3's for multi-token prediction, follow the others, as they
    /// do in its weights. Fails if the model has no such layer.
    pub fn get(&self, layer: usize) -> Result<Option<&RotaryEmbedding>> {
        Ok((self.layers.place(layer)?).map(|place| &self.embeddings[place]))
    }

    /// The embedding of each layer in turn, without any draft layers.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Option<&RotaryEmbedding>> {
        (self.layers.iter()).map(|place| place.map(|place| &self.embeddings[place]))
    }

    /// [`RotaryEmbedding::at`] for every layer. Each distinct rotation is made once.
    pub fn at<'a>(&self, positions: impl CountedPositions<'a>) -> Result<LayerRotations> {
        let positions = positions.into();
        self.rotations(|rope| rope.at(positions.clone()))
    }

    /// [`RotaryEmbedding::shift`] for every layer. An unrotated layer's keys keep their values.
    pub fn shift<'a>(&self, delta: impl Into<Delta<'a>>) -> Result<LayerRotations> {
        let delta = delta.into();
        self.rotations(|rope| rope.shift(delta.clone()))
    }

    /// [`RotaryEmbedding::frequency_key`] for all layers together.
    pub fn frequency_key(&self, seq_len: usize) -> FrequencyKey {
        // No embedding's number ever falls as the length grows, so the sum changes if any does.
        let keys = self
            .embeddings
            .iter()
            .map(|rope| rope.frequency_key(seq_len));
        FrequencyKey(keys.fold(0, |sum, key| sum.wrapping_add(key.0)))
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
        let embeddings = self.embeddings.iter().map(|rope| rope.pinned(seq_len));
        Ok(Self {
            embeddings: embeddings.collect::<Result<_>>()?,
            layers: self.layers.clone(),
        })
    }

    fn rotations(
        &self,
        make: impl Fn(&RotaryEmbedding) -> Result<Rotation>,
    ) -> Result<LayerRotations> {
        let layers = self.layers.clone();
        let unrotated = (layers.has_unrotated).then(|| Ok(self.embeddings[0].unrotated()));
        let others = self.embeddings[1..].iter().map(&make).chain(unrotated);
        Ok(LayerRotations {
            first: make(&self.embeddings[0])?,
            first_layers: layers.first_layers,
            others: others.collect::<Result<_>>()?,
            layers,
        })
    }
}

impl LayerRotations {
    /// The rotation of a layer or of a draft layer. Fails if the model has no such layer.
    #[inline]
    pub fn get(&self, layer: usize) -> Result<&Rotation> {
        match layer < self.first_layers {
            true => Ok(&self.first),
            false => Ok(self.at_place(self.layers.place(layer)?)),
        }
    }

    /// The rotation of each layer in turn, without any draft layers.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Rotation> {
        self.layers.iter().map(|place| self.at_place(place))
    }

    fn at_place(&self, place: Option<usize>) -> &Rotation {
        match place.unwrap_or(self.others.len()) {
            0 => &self.first,
            place => &self.others[place - 1],
        }
    }
}

/// Like a slice, this panics for a layer that the model lacks. [`get`](Self::get) does not.
impl Index<usize> for LayerRotations {
    type Output = Rotation;

    #[inline]
    fn index(&self, layer: usize) -> &Rotation {
        self.get(layer).unwrap_or_else(|error| panic!("{error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_rotations_share_one_budget() -> Result<()> {
        let bases = Vec::from_iter((1..=40).map(|layer| 1000 * layer));
        let config = RopeConfig::from_json(format!(
            r#"{{"model_type": "granite_swa", "num_hidden_layers": 40,
                "layer_rope_theta": {bases:?}, "max_position_embeddings": 10000000}}"#
        ))?;
        let ropes = LayerEmbeddings::new(&config, &Device::Cpu)?.embeddings;
        let bytes: usize = ropes.iter().map(|x| 4 * x.shared.cache.elem_count()).sum();
        assert_eq!(ropes.len(), 40);
        assert!((31 << 20..=32 << 20).contains(&bytes), "{bytes}");
        Ok(())
    }
}
