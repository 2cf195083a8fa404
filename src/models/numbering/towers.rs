//! Rules for the ids of a vision tower, as transformers 5.27.1 has them.

use super::Scheme::Tower;
use super::keys::*;
use super::{Order, Rule, rule};

pub const RASTER: Rule = rule("row by row", Tower(Order::Raster(0)), &[]);
pub const RASTER_FROM_ONE: Rule = rule("row by row, from 1", Tower(Order::Raster(1)), &[]);
pub const MERGED: Rule = rule("block by block", Tower(Order::Merged), &[(MERGE, 2)]);
pub const MERGED_WITH_TIME: Rule = rule("block by block, with a time axis", Tower(Order::MergedWithTime), &[(MERGE, 2)]);
pub const WINDOWED: Rule = rule("block by block, in windows", Tower(Order::MergedInWindows),
    &[(MERGE, 2), (WINDOW, 112), (PATCH, 14)]);
pub const OVIS2_5: Rule = Rule { keys: &[(MERGE, 2), (WINDOW, 112), (PATCH, 16)], ..WINDOWED };
pub const MUSE: Rule = rule("row by row in windows, from 1", Tower(Order::WindowsFromOne), &[(WINDOW_PATCHES, 32)]);
pub const INKLING2: Rule = rule("a class token, then block by block from 1; grids count blocks",
    Tower(Order::BlocksAfterClass), &[(MERGE, 2)]);
pub const PIXTRAL: Rule = rule("row by row", Tower(Order::Pixels), &[(PATCH, 16)]);
pub const STEP3: Rule = rule("row by row, in images of one size", Tower(Order::PixelsOfOneSize), &[(PATCH, 14)]);
pub const LLAMA4: Rule = rule("row by row from 1, then a class token", Tower(Order::SquareBeforeClass),
    &[(PATCH, 14), (IMAGE_SIZE, 448)]);
pub const DINOV3: Rule = rule("class and register tokens, then patch centres from -1 to 1", Tower(Order::Centres),
    &[(PATCH, 16), (REGISTERS, 0)]);
pub const EOMT_DINOV3: Rule = Rule { keys: &[(PATCH, 16), (REGISTERS, 4)], ..DINOV3 };
pub const SAPIENS2: Rule = Rule { keys: &[(PATCH, 16), (REGISTERS, 8)], ..DINOV3 };
pub const GEMMA4: Rule = rule("row by row, with a padded batch row for each image", Tower(Order::Padded), &[(PATCH, 16)]);
