//! From images and frames to flattened patches, as Qwen2-VL's processors do it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_rope::positions::Grid;
use image::RgbImage;
use image::imageops::{self, FilterType};

use crate::common::checkpoint::Checkpoint;
use crate::common::settings::Settings;
use crate::files::decode;
use crate::frames::frames;
use crate::media::{Medium, Pixels};
use crate::vision::VisionConfig;

/// Five times the published `max_pixels`.
const MAX_PIXELS: usize = 1 << 26;
/// All frames together. Their patches take 1.5 GiB.
const MAX_VIDEO_PIXELS: usize = 1 << 27;
const MAX_ASPECT_RATIO: f64 = 200.;
const CLIP_MEAN: [f32; 3] = [0.48145466, 0.4578275, 0.40821073];
const CLIP_STD: [f32; 3] = [0.26862954, 0.2613026, 0.2757771];

pub struct Preprocessor<'a> {
    medium: Medium,
    vision: &'a VisionConfig,
    min_pixels: usize,
    max_pixels: usize,
    mean: [f32; 3],
    std: [f32; 3],
}

impl<'a> Preprocessor<'a> {
    pub fn load(
        checkpoint: &Checkpoint,
        medium: Medium,
        vision: &'a VisionConfig,
        max_pixels: Option<usize>,
    ) -> Result<Self> {
        let settings = find_settings(checkpoint, medium)?;
        for step in ["do_resize", "do_rescale", "do_normalize"] {
            settings.expect(step, true)?;
        }
        for step in ["do_sample_frames", "cap_pixels_per_frame"] {
            settings.expect(step, false)?;
        }
        let bicubic = 3;
        settings.expect("resample", bicubic)?;
        settings.expect("rescale_factor", 1. / 255.)?;
        settings.expect("patch_size", vision.patch_size)?;
        settings.expect("temporal_patch_size", vision.temporal_patch_size)?;
        settings.expect("merge_size", vision.merge_size)?;

        // transformers 5 keeps both areas under `size`, with the names of edges.
        let size = settings.section("size")?.unwrap_or_default();
        let min_pixels = settings.get("min_pixels")?.or(size.get("shortest_edge")?);
        let max_pixels = max_pixels
            .or(settings.get("max_pixels")?)
            .or(size.get("longest_edge")?);
        let (fewest_tokens, most_tokens) = match medium {
            Medium::Image => (4, 1280),
            Medium::Video => (128, 768),
        };
        let max_pixels = max_pixels.unwrap_or(28 * 28 * most_tokens);
        let min_pixels = min_pixels.unwrap_or(28 * 28 * fewest_tokens);
        ensure!(
            (1..=max_pixels).contains(&min_pixels),
            "min_pixels and max_pixels must be positive and in order, got {min_pixels} and \
             {max_pixels}"
        );

        let mean = settings.get("image_mean")?.unwrap_or(CLIP_MEAN);
        let std = settings.get("image_std")?.unwrap_or(CLIP_STD);
        ensure!(
            std.iter().all(|&channel| channel > 0.),
            "{} must be positive, got {std:?}",
            settings.name("image_std")
        );
        Ok(Self {
            medium,
            vision,
            min_pixels,
            max_pixels,
            mean,
            std,
        })
    }

    /// Each path is an image file, or a video's folder of frames.
    pub fn read(&self, paths: &[PathBuf]) -> Result<Pixels> {
        let medium = self.medium;
        let one = |path: &PathBuf| {
            let frames = match medium {
                Medium::Image => decode(path).and_then(|image| Ok(vec![self.resize(image)?])),
                Medium::Video => self.read_video(path),
            };
            (frames.and_then(|frames| self.patchify(&frames)))
                .with_context(|| format!("cannot use --{} {path:?}", medium.name()))
        };
        let (patches, grids): (Vec<_>, _) = paths.iter().map(one).collect::<Result<_>>()?;
        Ok(Pixels {
            medium,
            values: Tensor::cat(&patches, 0)?,
            grids,
        })
    }

    fn read_video(&self, folder: &Path) -> Result<Vec<RgbImage>> {
        let (paths, mut first_size) = (frames(folder)?, None);
        let mut read = |path: &PathBuf| {
            let frame = decode(path)?;
            let size = frame.dimensions();
            let first = *first_size.get_or_insert(size);
            ensure!(
                size == first,
                "it must have the first frame's size, {first:?}, got {size:?}"
            );
            let frame = self.resize(frame)?;
            let (count, area) = (paths.len(), frame.pixels().len());
            ensure!(
                count.saturating_mul(area) <= MAX_VIDEO_PIXELS,
                "after resizing a video must have at most {MAX_VIDEO_PIXELS} pixels, got {count} \
                 frames of {area}"
            );
            Ok(frame)
        };
        let named = |path| read(path).with_context(|| format!("frame {path:?}"));
        paths.iter().map(named).collect()
    }

    /// Brings the area within bounds and both sides to whole merged blocks, near the same shape.
    fn resize(&self, image: RgbImage) -> Result<RgbImage> {
        let sides = [image.height(), image.width()].map(f64::from);
        let area = |[height, width]: [f64; 2]| height * width;
        let [height, width] = sides;
        ensure!(
            height.max(width) / height.min(width) <= MAX_ASPECT_RATIO,
            "its aspect ratio must be at most {MAX_ASPECT_RATIO}, got {width} x {height} pixels"
        );

        let block = (self.vision.patch_size * self.vision.merge_size) as f64;
        let (min_pixels, max_pixels) = (self.min_pixels as f64, self.max_pixels as f64);
        let mut target = sides.map(|side| (side / block).round_ties_even() * block);
        if area(target) > max_pixels {
            let shrink = (area(sides) / max_pixels).sqrt();
            target = sides.map(|side| (side / shrink / block).floor().max(1.) * block);
        } else if area(target) < min_pixels {
            let grow = (min_pixels / area(sides)).sqrt();
            target = sides.map(|side| (side * grow / block).ceil() * block);
        }
        ensure!(
            area(target) <= MAX_PIXELS as f64,
            "after resizing it must have at most {MAX_PIXELS} pixels, got {}",
            area(target)
        );

        // Pillow resizes the width, rounds to 8 bits, and then resizes the height.
        let [height, width] = target.map(|side| side as u32);
        let bicubic = FilterType::CatmullRom;
        let image = imageops::resize(&image, width, image.height(), bicubic);
        Ok(imageops::resize(&image, width, height, bicubic))
    }

    /// Cuts frames of one size into patches, block by block, which is the order of the tower's ids.
    fn patchify(&self, frames: &[RgbImage]) -> Result<(Tensor, Grid)> {
        let (patch, merge) = (self.vision.patch_size, self.vision.merge_size);
        let depth = self.vision.temporal_patch_size;
        let (width, height) = frames[0].dimensions();
        let (rows, columns) = (height as usize / patch, width as usize / patch);
        let grid = Grid::video(frames.len().div_ceil(depth), rows, columns);
        // The last frame fills up its patch, so a still image is in every frame of one.
        let frame = |index: usize| &frames[index.min(frames.len() - 1)].as_raw()[..];
        // Candle takes at most eight dimensions, so the grid's frames lie one below another.
        let order = (0..depth).flat_map(|first| (first..grid.frames() * depth).step_by(depth));
        let bytes = order.map(frame).collect::<Vec<_>>().concat();
        let (down, across) = (grid.frames() * rows / merge, columns / merge);
        let shape = &[depth, down, merge, patch, across, merge, patch, 3];
        let pixels = Tensor::from_vec(bytes, shape, &Device::Cpu)?;
        let patches = (pixels.to_dtype(DType::F32)? / 255.)?
            .broadcast_sub(&Tensor::new(&self.mean, &Device::Cpu)?)?
            .broadcast_div(&Tensor::new(&self.std, &Device::Cpu)?)?
            // To: block row, block column, row and column in the block, channel, frame, y, x.
            .permute([1, 4, 2, 5, 7, 0, 3, 6])?;
        Ok((patches.reshape(((), 3 * depth * patch * patch))?, grid))
    }
}

/// The processor's settings, from the newest place that transformers has for them to the oldest.
fn find_settings(checkpoint: &Checkpoint, medium: Medium) -> Result<Settings> {
    const OF_VIDEO: &str = "video_preprocessor_config.json";
    const OF_BOTH: &str = "preprocessor_config.json";
    let processor = checkpoint.optional_settings("processor_config.json")?;
    if let Some(nested) = processor.section(&format!("{}_processor", medium.name()))? {
        return Ok(nested);
    }
    if medium == Medium::Video
        && let Some(text) = checkpoint.find_text(OF_VIDEO)?
    {
        return Settings::parse(OF_VIDEO, &text);
    }
    Settings::parse(OF_BOTH, &checkpoint.text(OF_BOTH)?)
}
