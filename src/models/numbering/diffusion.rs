//! Rules for the ids of a diffusion transformer, as diffusers 0.44.0 has them.

use super::keys::*;
use super::recipe::Recipe::Latents;
use super::recipe::TextPlace::{Apart, First, Last};
use super::recipe::{Frames, LatentRecipe, Plane, References, Start, TextIds};
use super::{Rule, rule};

const IMAGE: LatentRecipe = LatentRecipe {
    has_time: true,
    frames: Frames::One,
    text_place: First,
    text_ids: TextIds::Zero,
    start: Start::At([0; 3]),
    plane: Plane::FromCorner,
    references: References::None,
    multiple: 1,
};
const FLAT_IMAGE: LatentRecipe = LatentRecipe { has_time: false, ..IMAGE };
const VIDEO: LatentRecipe = LatentRecipe { frames: Frames::Video, ..IMAGE };
const VIDEO_ALONE: LatentRecipe = LatentRecipe { text_place: Apart, ..VIDEO };
const CENTRED: LatentRecipe = LatentRecipe { text_ids: TextIds::PastGrids, plane: Plane::FromCentre, ..IMAGE };

pub const CHROMA: Rule = rule("text at 0, then the image", Latents(IMAGE), &[]);
pub const FLUX: Rule = rule("text at 0, the image, and a reference at time 1",
    Latents(LatentRecipe { references: References::One, ..IMAGE }), &[]);
pub const FLUX2: Rule = rule("text on a fourth axis, the image, and references 10 apart in time",
    Latents(LatentRecipe { text_ids: TextIds::OwnAxis, references: References::Every(10), ..IMAGE }), &[]);
pub const FLUX3: Rule = rule("text on a fourth axis, the image in half steps, and references below 0 on that axis",
    Latents(LatentRecipe { text_ids: TextIds::OwnAxis, plane: Plane::Halved, references: References::BeforeText, ..IMAGE }), &[]);
pub const FIBO: Rule = rule("text at 0, the image, and references 1 apart in time",
    Latents(LatentRecipe { references: References::Every(1), ..IMAGE }), &[]);
pub const FIBO2: Rule = rule("gist tokens in time from 1, then the image and references past the most that there can be",
    Latents(LatentRecipe { text_ids: TextIds::InTime(1), references: References::Every(1), ..IMAGE }), &[(MAX_GIST, 512)]);
pub const OVIS_IMAGE: Rule = rule("text in rows and columns, then the image from 0",
    Latents(LatentRecipe { text_ids: TextIds::InPlane, ..IMAGE }), &[]);
pub const LONGCAT_IMAGE: Rule = rule("text in rows and columns, the image past it at time 1, and a reference at time 2",
    Latents(LatentRecipe { text_ids: TextIds::InPlane, start: Start::PastTextInPlane(512), references: References::One, ..IMAGE }),
    &[]);
pub const HIDREAM: Rule = rule("the image, then text at 0", Latents(LatentRecipe { text_place: Last, ..IMAGE }), &[]);
pub const JOY_IMAGE: Rule = rule("images as frames, then text at 0",
    Latents(LatentRecipe { frames: Frames::Stacked, text_place: Last, ..IMAGE }), &[]);
pub const JOY_IMAGE_MROPE: Rule = rule("images as frames, then text past them on all axes",
    Latents(LatentRecipe { frames: Frames::Stacked, text_place: Last, text_ids: TextIds::PastGrids, ..IMAGE }), &[]);
pub const JOY_IMAGE_PLUS: Rule = rule("the image, references 1 apart in time, then text at 0",
    Latents(LatentRecipe { text_place: Last, references: References::Every(1), ..IMAGE }), &[]);
pub const QWEN_IMAGE_CONTROL: Rule = rule("text past the largest image, then centred images in time",
    Latents(LatentRecipe { frames: Frames::Stacked, references: References::Every(1), ..CENTRED }), &[]);
pub const QWEN_IMAGE: Rule = Rule { switch: Some(LAYERED), ..QWEN_IMAGE_CONTROL };
pub const QWEN_IMAGE_2_1: Rule = rule("text on all axes, then the centred image at the next time",
    Latents(LatentRecipe { text_ids: TextIds::Diagonal, start: Start::PastTextInTime, ..CENTRED }), &[]);
pub const NUCLEUS: Rule = rule("the centred image, then text past it", Latents(LatentRecipe { text_place: Last, ..CENTRED }), &[]);
pub const IDEOGRAM: Rule = rule("text on all axes, then the image from 65536",
    Latents(LatentRecipe { text_ids: TextIds::Diagonal, start: Start::At([65536; 3]), ..IMAGE }), &[]);
pub const LUMINA2: Rule = rule("text in time, then the image",
    Latents(LatentRecipe { text_ids: TextIds::InTime(0), start: Start::PastTextInTime, ..IMAGE }), &[]);
pub const Z_IMAGE: Rule = rule("the image, then text that is earlier in time, each padded to 32 tokens",
    Latents(LatentRecipe { frames: Frames::Stacked, text_place: Last, text_ids: TextIds::InTime(1), start: Start::PastTextInTime,
        multiple: 32, ..IMAGE }), &[]);

pub const GLM_IMAGE: Rule = rule("text at 0, then the image, with no time axis", Latents(FLAT_IMAGE), &[]);
pub const COGVIEW4: Rule = rule("text at 0, then the image, stretched over rope_axes_dim", Latents(FLAT_IMAGE), &[(SPAN, 256)]);
pub const HUNYUAN_IMAGE: Rule = rule("the image, then text at 0, with no time axis",
    Latents(LatentRecipe { text_place: Last, ..FLAT_IMAGE }), &[]);
pub const PRX: Rule = rule("the image alone, with no time axis", Latents(LatentRecipe { text_place: Apart, ..FLAT_IMAGE }), &[]);
pub const HUNYUAN_DIT: Rule = rule("the image alone, fitted in a square",
    Latents(LatentRecipe { text_place: Apart, plane: Plane::Fitted([64, 64]), ..FLAT_IMAGE }), &[(PATCH, 2)]);

pub const HUNYUAN_VIDEO: Rule = rule("the video, then text at 0", Latents(LatentRecipe { text_place: Last, ..VIDEO }), &[]);
pub const FRAMEPACK: Rule = rule("a chunk of video from its first frame, then text at 0",
    Latents(LatentRecipe { frames: Frames::Chunk, text_place: Last, ..VIDEO }), &[]);
pub const WAN_VIDEO: Rule = rule("the video alone", Latents(VIDEO_ALONE), &[]);
pub const WAN_CHUNK: Rule = rule("a chunk of video alone, from its first frame",
    Latents(LatentRecipe { frames: Frames::Chunk, ..VIDEO_ALONE }), &[]);
pub const CHRONO_EDIT: Rule = rule("the video alone, in which an edit of two frames skips time", Latents(VIDEO_ALONE), &[(SKIP, 8)]);
pub const COSMOS: Rule = rule("the video alone, with 24 time ids in a second",
    Latents(LatentRecipe { frames: Frames::PerSecond(24), ..VIDEO_ALONE }), &[]);
pub const EASY_ANIMATE: Rule = rule("text at 0, then the video, fitted in a frame",
    Latents(LatentRecipe { plane: Plane::Fitted([60, 90]), ..VIDEO }), &[(PATCH, 2)]);
pub const CONSISID: Rule = Rule { keys: &[(PATCH, 2), (SAMPLE_HEIGHT, 60), (SAMPLE_WIDTH, 90)], ..EASY_ANIMATE };
pub const COGVIDEOX: Rule = Rule {
    summary: "text at 0, then the video, fitted in a frame unless it has patch_size_t",
    switch: Some(TEMPORAL_PATCH),
    ..CONSISID
};
