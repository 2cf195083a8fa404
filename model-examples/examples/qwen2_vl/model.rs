//! Qwen2-VL: the vision tower's output takes the place of placeholder tokens in the decoder's input.

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_rope::RopeConfig;
use candle_rope::positions::Numbering;
use serde::Deserialize;

use crate::common::decoder::Decoder;
use crate::common::decoder_config::DecoderConfig;
use crate::common::sequence::Prompt;
use crate::common::settings::Settings;
use crate::media::{Medium, Pixels, grids};
use crate::vision::{VisionConfig, VisionTower};

pub struct Config {
    pub vision: VisionConfig,
    decoder: DecoderConfig,
    numbering: Numbering,
}

impl Config {
    pub fn read(config: &Settings, rope: &RopeConfig) -> Result<Self> {
        let decoder = DecoderConfig::read(config, config.one_of("model_type", &["qwen2_vl"])?)?;
        Ok(Self {
            vision: VisionConfig::read(config, decoder.hidden_size)?,
            decoder,
            numbering: rope.numbering()?,
        })
    }

    /// The token that stands for images or for videos, as the numbering found it in the config.
    fn placeholder(&self, medium: Medium) -> Result<u32> {
        let key = format!("{}_token_id", medium.name());
        let setting = self.numbering.settings().iter().find(|s| s.key() == key);
        Ok(u32::deserialize(setting.context(key)?.value())?)
    }

    /// Repeats the one placeholder that the chat template writes for each image or video, once for
    /// each of its merged blocks.
    pub fn expand_placeholders(&self, mut tokens: Vec<u32>, media: &[Pixels]) -> Result<Vec<u32>> {
        for medium in Medium::BOTH {
            let (name, placeholder) = (medium.name(), self.placeholder(medium)?);
            let grids = grids(media, medium);
            let mut texts = tokens.split(|&token| token == placeholder);
            let written = texts.clone().count() - 1;
            ensure!(
                written == grids.len(),
                "the chat template must write {name}_token_id {placeholder} once for each of {} \
                 {name}s, got it {written} times",
                grids.len()
            );
            let mut expanded = texts.next().unwrap_or_default().to_vec();
            for (grid, text) in grids.iter().zip(texts) {
                let patches = grid.frames() * grid.rows() * grid.columns();
                let blocks = patches / self.vision.merge_size.pow(2);
                expanded.extend(std::iter::repeat_n(placeholder, blocks));
                expanded.extend(text);
            }
            tokens = expanded;
        }
        Ok(tokens)
    }
}

pub struct Qwen2Vl<'a> {
    config: &'a Config,
    vision: VisionTower,
    decoder: Decoder,
}

impl<'a> Qwen2Vl<'a> {
    pub fn load(config: &'a Config, vision: VisionTower, weights: &VarBuilder) -> Result<Self> {
        Ok(Self {
            config,
            vision,
            decoder: Decoder::load(config.decoder, weights)?,
        })
    }

    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// Builds the MRoPE ids, runs the vision tower and puts its output among the text.
    pub fn prompt(&self, tokens: &[u32], media: &[Pixels]) -> Result<Prompt> {
        let input_ids = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
        let positions = (self.config.numbering.prompt(&input_ids))
            .with_images(grids(media, Medium::Image))
            .with_videos(grids(media, Medium::Video))
            .positions()?;

        let embeddings = self.decoder.embed(tokens)?;
        for pixels in media {
            let placeholder = self.config.placeholder(pixels.medium)?;
            let features = self.vision.forward(pixels)?.unsqueeze(0)?;
            let (mut token, mut feature) = (0, 0);
            for run in tokens.chunk_by(|a, b| a == b) {
                if run[0] == placeholder {
                    embeddings.slice_set(&features.narrow(1, feature, run.len())?, 1, token)?;
                    feature += run.len();
                }
                token += run.len();
            }
        }
        Ok(Prompt {
            embeddings,
            position_ids: positions.ids().clone(),
        })
    }
}
