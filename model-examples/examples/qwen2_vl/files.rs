//! Reading image files, and folders of frames.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader, RgbImage};

const MAX_PIXELS: u64 = 1 << 27;

/// The files of a folder in the order of their numbers, so `9.png` before `10.png`. Hidden files
/// are left out.
pub fn frames(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut names = Vec::new();
    for entry in folder.read_dir()? {
        names.push(entry?.file_name());
    }
    names.retain(|name| !name.as_encoded_bytes().starts_with(b"."));
    ensure!(
        !names.is_empty(),
        "it must hold frames, got an empty folder"
    );
    names.sort_by_cached_key(|name| (with_numbers_padded(&name.to_string_lossy()), name.clone()));
    Ok(names.iter().map(|name| folder.join(name)).collect())
}

fn with_numbers_padded(name: &str) -> Vec<u8> {
    let runs = (name.as_bytes()).chunk_by(|a, b| a.is_ascii_digit() && b.is_ascii_digit());
    let padded = |run: &[u8]| {
        let width: usize = if run[0].is_ascii_digit() { 20 } else { 0 };
        [&vec![b'0'; width.saturating_sub(run.len())], run].concat()
    };
    runs.flat_map(padded).collect()
}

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
