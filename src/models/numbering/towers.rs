//! Rules for the ids of a vision tower, as transformers 5.27.1 has them.

use super::keys::*;
use super::recipe::Recipe::Patches;
use super::recipe::{Batching, PatchRecipe};
use super::{Rule, rule};

const FROM_ZERO: PatchRecipe = PatchRecipe::RASTER;
const FROM_ONE: PatchRecipe = PatchRecipe { first_id: 1, ..FROM_ZERO };
const IMAGES: PatchRecipe = PatchRecipe { takes_video: false, ..FROM_ZERO };
const OF_ONE_SIZE: PatchRecipe = PatchRecipe { batching: Batching::Stacked, ..IMAGES };

pub const RASTER: Rule = rule("row by row", Patches(FROM_ZERO), &[]);
pub const RASTER_FROM_ONE: Rule = rule("row by row, from 1", Patches(FROM_ONE), &[]);
pub const MERGED: Rule = rule("block by block", Patches(FROM_ZERO), &[(MERGE, 2)]);
pub const MERGED_WITH_TIME: Rule = rule("block by block, with a time axis",
    Patches(PatchRecipe { has_time: true, ..FROM_ZERO }), &[(MERGE, 2)]);
pub const WINDOWED: Rule = rule("block by block, in windows", Patches(FROM_ZERO), &[(MERGE, 2), (WINDOW, 112), (PATCH, 14)]);
pub const OVIS2_5: Rule = Rule { keys: &[(MERGE, 2), (WINDOW, 112), (PATCH, 16)], ..WINDOWED };
pub const MUSE: Rule = rule("row by row in windows, from 1", Patches(FROM_ONE), &[(WINDOW_PATCHES, 32)]);
pub const INKLING2: Rule = rule("a class token, then block by block from 1; grids count blocks",
    Patches(PatchRecipe { grids_count_blocks: true, first_id: 1, prefix: 1, ..IMAGES }), &[(MERGE, 2)]);
pub const PIXTRAL: Rule = rule("row by row", Patches(IMAGES), &[(PATCH, 16)]);
pub const STEP3: Rule = rule("row by row, in images of one size", Patches(OF_ONE_SIZE), &[(PATCH, 14)]);
pub const LLAMA4: Rule = rule("row by row from 1, then a class token",
    Patches(PatchRecipe { first_id: 1, suffix: 1, ..OF_ONE_SIZE }), &[(PATCH, 14), (IMAGE_SIZE, 448)]);
pub const DINOV3: Rule = rule("class and register tokens, then patch centres from -1 to 1",
    Patches(PatchRecipe { is_normalized: true, prefix: 1, ..OF_ONE_SIZE }), &[(PATCH, 16), (REGISTERS, 0)]);
pub const EOMT_DINOV3: Rule = Rule { keys: &[(PATCH, 16), (REGISTERS, 4)], ..DINOV3 };
pub const SAPIENS2: Rule = Rule { keys: &[(PATCH, 16), (REGISTERS, 8)], ..DINOV3 };
pub const GEMMA4: Rule = rule("row by row, with a padded batch row for each image",
    Patches(PatchRecipe { batching: Batching::Padded, ..IMAGES }), &[(PATCH, 16)]);
