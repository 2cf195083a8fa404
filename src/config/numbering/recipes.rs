//! Fills in a rule with the values of its keys.

use crate::error::Result;

use super::keys::Keys;
use crate::models::numbering::keys::*;
use crate::models::numbering::{Order, Rule, Scheme, Videos};
use crate::positions::recipe::{
    Batching, Coordinates, LatentRecipe, PatchRecipe, Plane, PromptRecipe, Recipe, References,
    Sound, Video, Vision,
};
use crate::positions::{Grid, Placeholders};

/// `axes` is the number that the rotation has, on each of which text has the same id.
pub fn fill_in(rule: &Rule, keys: &Keys, axes: usize) -> Result<Recipe> {
    let prompt = |axes, first_id, vision| {
        Recipe::Prompt(PromptRecipe {
            axes,
            first_id,
            vision,
        })
    };
    Ok(match rule.scheme {
        Scheme::Text => prompt(axes, 0, Vision::None),
        Scheme::AllAsText(first_id) => prompt(axes, first_id, Vision::AsText),
        Scheme::Decoder(videos) => prompt(3, 0, blocks(videos, keys)?),
        Scheme::Tower(order) => Recipe::Patches(tower(order, keys)?),
        Scheme::Diffusion(mut recipe) => {
            if keys.optional(LAYERED).map_or(Ok(false), |f| f.boolean())? {
                recipe.references = References::Layers;
            }
            Recipe::Latents(recipe)
        }
        Scheme::Fitted(recipe, frame) => fitted(recipe, frame, keys)?,
        Scheme::FittedInSample(recipe) => match keys.optional(TEMPORAL_PATCH) {
            Some(field) => field.count().map(|_| Recipe::Latents(recipe))?,
            None => {
                let frame = [keys.size(SAMPLE_HEIGHT)?, keys.size(SAMPLE_WIDTH)?];
                fitted(recipe, frame, keys)?
            }
        },
    })
}

fn blocks(videos: Videos, keys: &Keys) -> Result<Vision> {
    let mut placeholders = Placeholders::new(keys.token(IMAGE_TOKEN)?, keys.token(VIDEO_TOKEN)?);
    let video = match videos {
        Videos::Counted => Video::Counted { merged_frames: 1 },
        Videos::MergedInTime => Video::Counted {
            merged_frames: keys.size(TEMPORAL_MERGE)?,
        },
        Videos::Clocked => Video::Clocked {
            tokens_per_second: keys.rate(TOKENS_PER_SECOND)?,
        },
        Videos::Frames => Video::Frames,
        Videos::MarkedFrames => {
            let (start, end) = (keys.token(VIDEO_START)?, keys.token(VIDEO_END)?);
            placeholders = placeholders.with_video_markers(start, end);
            Video::Frames
        }
        Videos::Diagonal => Video::Diagonal,
        Videos::WithSound | Videos::WithSoundInFractions => Video::WithSound(Sound {
            audio_token: keys.token(AUDIO_TOKEN)?,
            audio_start_token: keys.token(AUDIO_START)?,
            ids_per_second: keys.rate(IDS_PER_SECOND)?,
            is_fractional: matches!(videos, Videos::WithSoundInFractions),
            markers_share_id: matches!(videos, Videos::WithSound),
        }),
    };
    Ok(Vision::Blocks {
        placeholders,
        merge_size: keys.size(MERGE)?,
        video,
    })
}

fn tower(order: Order, keys: &Keys) -> Result<PatchRecipe> {
    let merged = || -> Result<_> {
        Ok(PatchRecipe {
            merge_size: keys.size(MERGE)?,
            ..PatchRecipe::RASTER
        })
    };
    let by_pixels = |batching| -> Result<_> {
        Ok(PatchRecipe {
            patch_pixels: Some(keys.sides(PATCH)?),
            takes_video: false,
            batching,
            ..PatchRecipe::RASTER
        })
    };
    Ok(match order {
        Order::Raster(first_id) => PatchRecipe {
            first_id,
            ..PatchRecipe::RASTER
        },
        Order::Merged => merged()?,
        Order::MergedWithTime => PatchRecipe {
            coordinates: Coordinates::TimeRowColumn,
            ..merged()?
        },
        Order::MergedInWindows => {
            let patch = keys.size(PATCH)?;
            let block = patch.saturating_mul(keys.size(MERGE)?);
            PatchRecipe {
                window: Some((holding(keys, WINDOW, block, "a merged block")?, patch)),
                ..merged()?
            }
        }
        Order::WindowsFromOne => PatchRecipe {
            first_id: 1,
            window: Some((keys.size(WINDOW_PATCHES)?, 1)),
            ..PatchRecipe::RASTER
        },
        Order::BlocksAfterClass => PatchRecipe {
            grids_count_blocks: true,
            first_id: 1,
            prefix: 1,
            takes_video: false,
            ..merged()?
        },
        Order::Pixels => by_pixels(Batching::Packed)?,
        Order::PixelsOfOneSize => by_pixels(Batching::Stacked)?,
        Order::SquareBeforeClass => {
            let patch = keys.size(PATCH)?;
            let side = holding(keys, IMAGE_SIZE, patch, "a patch")? / patch;
            PatchRecipe {
                first_id: 1,
                suffix: 1,
                only_grid: Some(Grid::image(side, side)),
                ..by_pixels(Batching::Stacked)?
            }
        }
        Order::Centres => PatchRecipe {
            coordinates: Coordinates::Centres,
            prefix: 1 + keys.count(REGISTERS)?,
            ..by_pixels(Batching::Stacked)?
        },
        Order::Padded => by_pixels(Batching::Padded)?,
    })
}

/// A size that has room for one `part` of this many pixels.
fn holding(keys: &Keys, key: &str, pixels: usize, part: &str) -> Result<usize> {
    let size = keys.size(key)?;
    if size < pixels {
        let rule = format_args!("at least the {pixels} pixels of {part}");
        return Err(keys.field(key)?.must_be(rule));
    }
    Ok(size)
}

fn fitted(recipe: LatentRecipe, frame: [usize; 2], keys: &Keys) -> Result<Recipe> {
    let patch = keys.field(PATCH)?.whole(1, frame[0].min(frame[1]))?;
    Ok(Recipe::Latents(LatentRecipe {
        plane: Plane::Fitted(frame.map(|side| side / patch)),
        ..recipe
    }))
}
