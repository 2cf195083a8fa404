//! Rules for the ids of a decoder, as transformers 5.27.1 has them.

use super::keys::*;
use super::recipe::{MediaRecipe, PromptRecipe, Recipe, SpecialTokens, Video, Vision};
use super::{Rule, rule};

/// Every token has one id, on as many axes as the rotation has.
const fn counting(first_id: u32, vision: Vision) -> Recipe {
    Recipe::Prompt(PromptRecipe { axes: 1, first_id, vision })
}

/// Decoders with time, height and width differ only in video, and in their keys.
const fn decoder(video: Video) -> Recipe {
    let tokens = SpecialTokens { image: None, video: None, video_start: None, video_end: None, audio: None, audio_start: None };
    let media = MediaRecipe { video, tokens, merge_size: 1, temporal_merge_size: 1, ids_per_second: (IDS_PER_SECOND, 1.) };
    Recipe::Prompt(PromptRecipe { axes: 3, first_id: 0, vision: Vision::Blocks(media) })
}

pub const TEXT: Rule = rule("text counts from 0", counting(0, Vision::None), &[]);
pub const ALL_AS_TEXT: Rule = rule("every token counts as text does, from 0", counting(0, Vision::AsText), &[]);
pub const PALIGEMMA: Rule = rule("every token counts as text does, from 1", counting(1, Vision::AsText), &[]);

pub const QWEN2_VL: Rule = rule("a video is one run, with a time id for each frame", decoder(Video::Counted),
    &[(IMAGE_TOKEN, 151_655), (VIDEO_TOKEN, 151_656), (MERGE, 2)]);
pub const PADDLEOCR_VL: Rule = Rule { keys: &[(IMAGE_TOKEN, 100_295), (VIDEO_TOKEN, 100_296), (MERGE, 2)], ..QWEN2_VL };
pub const ERNIE_VL: Rule = rule("a video is one run, with a time id for each merged frame", decoder(Video::Counted),
    &[(IMAGE_TOKEN, 100_295), (VIDEO_TOKEN, 103_367), (MERGE, 2), (TEMPORAL_MERGE, 2)]);
pub const QWEN2_5_VL: Rule = rule("a video is one run, whose time ids follow its timestamps", decoder(Video::Timestamped),
    &[(IMAGE_TOKEN, 151_655), (VIDEO_TOKEN, 151_656), (MERGE, 2), (TOKENS_PER_SECOND, 4)]);
pub const HY_V4_VL: Rule = rule("each row has one more token, and frames move on all axes", decoder(Video::Diagonal),
    &[(IMAGE_TOKEN, 120_120), (VIDEO_TOKEN, 120_124), (MERGE, 2)]);

pub const QWEN3_VL: Rule = rule("each frame of a video is an image", decoder(Video::Frames), QWEN2_VL.keys);
pub const QWEN3_5: Rule = Rule { keys: &[(IMAGE_TOKEN, 248_056), (VIDEO_TOKEN, 248_057), (MERGE, 2)], ..QWEN3_VL };
pub const COHERE_COMPASS: Rule = Rule { keys: &[(IMAGE_TOKEN, 255_031), (VIDEO_TOKEN, 255_032), (MERGE, 2)], ..QWEN3_VL };
pub const COSMOS3_EDGE: Rule = Rule { keys: &[(IMAGE_TOKEN, 19), (VIDEO_TOKEN, 18), (MERGE, 2)], ..QWEN3_VL };

const fn glm(keys: &'static [(&'static str, u32)]) -> Rule {
    rule("each frame between a video's markers is an image", decoder(Video::Frames), keys)
}
pub const GLM4V: Rule =
    glm(&[(IMAGE_TOKEN, 151_343), (VIDEO_TOKEN, 151_344), (VIDEO_START, 151_341), (VIDEO_END, 151_342), (MERGE, 2)]);
pub const GLM4V_MOE: Rule =
    glm(&[(IMAGE_TOKEN, 151_363), (VIDEO_TOKEN, 151_364), (VIDEO_START, 151_341), (VIDEO_END, 151_342), (MERGE, 2)]);
pub const GLM46V: Rule =
    glm(&[(IMAGE_TOKEN, 151_343), (VIDEO_TOKEN, 151_344), (VIDEO_START, 151_361), (VIDEO_END, 151_362), (MERGE, 2)]);
pub const GLM_OCR: Rule =
    glm(&[(IMAGE_TOKEN, 59280), (VIDEO_TOKEN, 59281), (VIDEO_START, 59258), (VIDEO_END, 59259), (MERGE, 2)]);

pub const QWEN2_5_OMNI: Rule = rule("video and its audio follow their timestamps",
    decoder(Video::WithAudio { is_fractional: false, markers_share_id: true }),
    &[(IMAGE_TOKEN, 151_655), (VIDEO_TOKEN, 151_656), (AUDIO_TOKEN, 151_646), (AUDIO_START, 151_647), (MERGE, 2),
        (IDS_PER_SECOND, 25)]);
pub const QWEN3_OMNI: Rule = rule("video and its audio follow their timestamps, with fractions",
    decoder(Video::WithAudio { is_fractional: true, markers_share_id: false }), QWEN2_5_OMNI.keys);
