//! From image files to flattened patches, as Qwen2-VL's Pillow image processor does it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use candle_rope::positions::Grid;
use image::imageops::{self, FilterType};
use image::{DynamicImage, ImageDecoder, ImageReader, RgbImage};

use crate::common::checkpoint::Checkpoint;
use crate::common::settings::Settings;
use crate::vision::VisionConfig;

/// Five times the published `max_pixels`.
const MAX_PIXELS: usize = 1 << 26;
const MAX_ASPECT_RATIO: f64 = 200.;
const CLIP_MEAN: [f32; 3] = [0.48145466, 0.4578275, 0.40821073];
const CLIP_STD: [f32; 3] = [0.26862954, 0.2613026, 0.2757771];

pub struct Images {
    /// `[patches, channels * frames * patch_size * patch_size]`, for all images.
    pub pixel_values: Tensor,
    pub grids: Vec<Grid>,
}

pub struct Preprocessor<'a> {
    vision: &'a VisionConfig,
    min_pixels: usize,
    max_pixels: usize,
    mean: [f32; 3],
    std: [f32; 3],
}

impl<'a> Preprocessor<'a> {
    pub fn load(
        checkpoint: &Checkpoint,
        vision: &'a VisionConfig,
        max_pixels: Option<usize>,
    ) -> Result<Self> {
        const FILE: &str = "preprocessor_config.json";
        let processor = checkpoint.optional_settings("processor_config.json")?;
        let settings = match processor.section("image_processor")? {
            Some(nested) => nested,
            None => Settings::parse(FILE, &checkpoint.text(FILE)?)?,
        };
        for step in ["do_resize", "do_rescale", "do_normalize"] {
            settings.expect(step, true)?;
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
        let min_pixels = min_pixels.unwrap_or(56 * 56);
        let max_pixels = max_pixels.unwrap_or(28 * 28 * 1280);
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
            vision,
            min_pixels,
            max_pixels,
            mean,
            std,
        })
    }

    pub fn read(&self, paths: &[PathBuf]) -> Result<Images> {
        let one = |path: &PathBuf| {
            decode(path)
                .and_then(|image| self.patchify(self.resize(image)?))
                .with_context(|| format!("cannot use --image {path:?}"))
        };
        let (patches, grids): (Vec<_>, _) = paths.iter().map(one).collect::<Result<_>>()?;
        Ok(Images {
            pixel_values: Tensor::cat(&patches, 0)?,
            grids,
        })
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

    /// Cuts an image into patches, in the order of `Patches::with_merge_size`.
    fn patchify(&self, image: RgbImage) -> Result<(Tensor, Grid)> {
        let (patch, merge) = (self.vision.patch_size, self.vision.merge_size);
        let grid = Grid::from_pixels(image.height() as usize, image.width() as usize, patch)?;
        let (rows, columns) = (grid.rows(), grid.columns());
        let shape = [rows / merge, merge, patch, columns / merge, merge, patch, 3];
        let pixels = Tensor::from_vec(image.into_vec(), &shape, &Device::Cpu)?;
        let patches = (pixels.to_dtype(DType::F32)? / 255.)?
            .broadcast_sub(&Tensor::new(&self.mean, &Device::Cpu)?)?
            .broadcast_div(&Tensor::new(&self.std, &Device::Cpu)?)?
            // To: block row, block column, row and column in the block, channel, y, x.
            .permute([0, 3, 1, 4, 6, 2, 5])?
            .reshape((rows * columns, 3, 1, patch * patch))?
            // A still image fills every frame of a patch.
            .repeat((1, 1, self.vision.temporal_patch_size, 1))?;
        Ok((patches.flatten_from(1)?, grid))
    }
}

/// Reads a PNG or JPEG file as upright RGB, with white behind its transparent parts.
fn decode(path: &Path) -> Result<RgbImage> {
    let mut decoder = ImageReader::open(path)?
        .with_guessed_format()?
        .into_decoder()?;
    let (width, height) = decoder.dimensions();
    ensure!(
        u64::from(width) * u64::from(height) <= 2 * MAX_PIXELS as u64,
        "it must have at most {} pixels, got {width} x {height}",
        2 * MAX_PIXELS
    );
    let orientation = decoder.orientation()?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);

    let image = image.into_rgba8();
    let over_white = |&image::Rgba([red, green, blue, alpha]): &image::Rgba<u8>| {
        let opacity = f32::from(alpha) / 255.;
        [red, green, blue].map(|value| 255 - (f32::from(255 - value) * opacity).round() as u8)
    };
    let rgb = image.pixels().flat_map(over_white).collect();
    RgbImage::from_vec(image.width(), image.height(), rgb).context("its pixels do not fill it")
}
