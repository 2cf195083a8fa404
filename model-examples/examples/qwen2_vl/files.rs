//! Reading image files.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

const MAX_PIXELS: u64 = 1 << 27;

/// Reads a PNG or JPEG file as upright RGB, with white behind its transparent parts.
pub fn decode(path: &Path) -> Result<RgbImage> {
    let reader = ImageReader::open(path)?.with_guessed_format()?;
    let is_jpeg = reader.format() == Some(ImageFormat::Jpeg);
    let mut decoder = reader.into_decoder()?;
    let (width, height) = decoder.dimensions();
    ensure!(
        u64::from(width) * u64::from(height) <= MAX_PIXELS,
        "it must have at most {MAX_PIXELS} pixels, got {width} x {height}"
    );
    ensure!(
        !is_jpeg || jpeg_is_whole(&std::fs::read(path)?),
        "it is truncated: a JPEG file must have an end marker after its picture"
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

/// The decoder paints what a truncated file lacks in grey, and gives no error.
fn jpeg_is_whole(mut bytes: &[u8]) -> bool {
    const START_OF_SCAN: u8 = 0xDA;
    const END_OF_IMAGE: [u8; 2] = [0xFF, 0xD9];
    loop {
        bytes = match *bytes {
            [0xFF, START_OF_SCAN, ..] => return bytes.windows(2).any(|pair| pair == END_OF_IMAGE),
            // A segment is skipped whole, since it may hold a thumbnail with markers of its own.
            [0xFF, 0xC0..=0xCF | 0xDB..=0xFE, high, low, ..] => {
                let length = usize::from(u16::from_be_bytes([high, low]));
                bytes.get(2 + length..).unwrap_or_default()
            }
            [_, ..] => &bytes[1..],
            [] => return false,
        };
    }
}
