//! Qwen2-VL: the vision tower's output takes the place of placeholder tokens in the decoder's input.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use candle_nn::VarBuilder;
use candle_rope::RotaryEmbedding;
use candle_rope::positions::{Grid, ModelFamily, MultimodalPrompt, Placeholders};

use crate::common::decoder::Decoder;
use crate::common::decoder_config::DecoderConfig;
use crate::common::sequence::Prompt;
use crate::common::settings::Settings;
use crate::preprocess::Images;
use crate::vision::{VisionConfig, VisionTower};

pub struct Config {
    pub vision: VisionConfig,
    decoder: DecoderConfig,
    image_token_id: u32,
    video_token_id: u32,
}

impl Config {
    pub fn read(config: &Settings) -> Result<Self> {
        let decoder = DecoderConfig::read(config, config.one_of("model_type", &["qwen2_vl"])?)?;
        Ok(Self {
            vision: VisionConfig::read(config, decoder.hidden_size)?,
            decoder,
            image_token_id: config.get("image_token_id")?.unwrap_or(151655),
            video_token_id: config.get("video_token_id")?.unwrap_or(151656),
        })
    }

    /// Repeats the one placeholder that the chat template writes for each image, once for each of
    /// its merged blocks.
    pub fn expand_placeholders(&self, tokens: &[u32], grids: &[Grid]) -> Result<Vec<u32>> {
        let mut texts = tokens.split(|&token| token == self.image_token_id);
        let placeholders = texts.clone().count() - 1;
        ensure!(
            placeholders == grids.len(),
            "the chat template must write image_token_id {} once for each of {} images, got it \
             {placeholders} times",
            self.image_token_id,
            grids.len()
        );
        let mut expanded = texts.next().unwrap_or_default().to_vec();
        for (grid, text) in grids.iter().zip(texts) {
            let blocks = grid.rows() * grid.columns() / self.vision.merge_size.pow(2);
            expanded.extend(std::iter::repeat_n(self.image_token_id, blocks));
            expanded.extend(text);
        }
        Ok(expanded)
    }
}

pub struct Qwen2Vl<'a> {
    config: &'a Config,
    vision: VisionTower,
    decoder: Decoder,
}

impl<'a> Qwen2Vl<'a> {
    pub fn load(
        config: &'a Config,
        vision_rope: RotaryEmbedding,
        weights: &VarBuilder,
    ) -> Result<Self> {
        Ok(Self {
            config,
            vision: VisionTower::load(&config.vision, vision_rope, weights)?,
            decoder: Decoder::load(config.decoder, weights)?,
        })
    }

    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// Builds the MRoPE ids, runs the vision tower and puts its output among the text.
    pub fn prompt(&self, tokens: &[u32], images: Option<&Images>) -> Result<Prompt> {
        let Config {
            image_token_id,
            video_token_id,
            ..
        } = *self.config;
        let input_ids = Tensor::new(tokens, &Device::Cpu)?.unsqueeze(0)?;
        let token_types =
            Placeholders::new(image_token_id, video_token_id).token_types(&input_ids)?;
        let positions = MultimodalPrompt::new(&token_types)
            .with_images(images.map_or(&[][..], |images| &images.grids))
            .positions(ModelFamily::Qwen2Vl, self.config.vision.merge_size)?;

        let embeddings = self.decoder.embed(tokens)?;
        if let Some(images) = images {
            let features = self.vision.forward(images)?.unsqueeze(0)?;
            let (mut token, mut feature) = (0, 0);
            for run in tokens.chunk_by(|a, b| a == b) {
                if run[0] == image_token_id {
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
