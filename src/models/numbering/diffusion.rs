//! Rules for the ids of a diffusion transformer, as diffusers 0.43.0 has them.

use super::Scheme::{Diffusion, Fitted, FittedInSample};
use super::keys::*;
use super::{Rule, rule};
use crate::positions::recipe::{LatentRecipe, Plane, References, TextIds, TextPlace};

const IMAGE: LatentRecipe = LatentRecipe {
    has_time: true,
    takes_video: false,
    text_place: TextPlace::First,
    text_ids: TextIds::Zero,
    plane: Plane::FromCorner,
    references: References::None,
    multiple: 1,
};
const VIDEO: LatentRecipe = LatentRecipe { takes_video: true, ..IMAGE };

pub const CHROMA: Rule = rule("text at 0, then the image", Diffusion(IMAGE), &[]);
pub const FLUX: Rule = rule("text at 0, the image, and a reference at time 1",
    Diffusion(LatentRecipe { references: References::One, ..IMAGE }), &[]);
pub const FLUX2: Rule = rule("text on a fourth axis, the image, and references 10 apart in time",
    Diffusion(LatentRecipe { text_ids: TextIds::OwnAxis, references: References::Every(10), ..IMAGE }), &[]);
pub const QWEN_IMAGE_CONTROL: Rule = rule("text past the largest image, then centred images in time",
    Diffusion(LatentRecipe { text_ids: TextIds::Diagonal, plane: Plane::FromCentre, references: References::Every(1), ..VIDEO }),
    &[]);
pub const QWEN_IMAGE: Rule = Rule { switch: Some(LAYERED), ..QWEN_IMAGE_CONTROL };
pub const LUMINA2: Rule = rule("text in time, then the image",
    Diffusion(LatentRecipe { text_ids: TextIds::InTime(0), ..IMAGE }), &[]);
pub const Z_IMAGE: Rule = rule("the image, then text that is earlier in time, each padded to 32 tokens",
    Diffusion(LatentRecipe { text_place: TextPlace::Last, text_ids: TextIds::InTime(1), multiple: 32, ..VIDEO }), &[]);
pub const HUNYUAN_VIDEO: Rule = rule("the video, then text at 0",
    Diffusion(LatentRecipe { text_place: TextPlace::Last, ..VIDEO }), &[]);
pub const WAN_VIDEO: Rule = rule("the video alone", Diffusion(LatentRecipe { text_place: TextPlace::Apart, ..VIDEO }), &[]);
pub const HUNYUAN_DIT: Rule = rule("the image alone, fitted in a square",
    Fitted(LatentRecipe { has_time: false, text_place: TextPlace::Apart, ..IMAGE }, [64, 64]), &[(PATCH, 2)]);
pub const EASY_ANIMATE: Rule = rule("text at 0, then the video, fitted in a frame", Fitted(VIDEO, [60, 90]), &[(PATCH, 2)]);
pub const COGVIDEOX: Rule = Rule {
    switch: Some(TEMPORAL_PATCH),
    ..rule("text at 0, then the video, fitted in a frame unless it has patch_size_t", FittedInSample(VIDEO),
        &[(PATCH, 2), (SAMPLE_HEIGHT, 60), (SAMPLE_WIDTH, 90)])
};
