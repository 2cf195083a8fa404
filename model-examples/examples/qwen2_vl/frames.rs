//! Which files of a folder are a video's frames, and their order.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use image::{ImageFormat, ImageReader};

/// The images of a folder in the order of their numbers, so `9.png` before `10.png`, and `0.25.png`
/// before `0.5.png`.
pub fn frames(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut frames = Vec::new();
    for entry in folder.read_dir()? {
        frames.extend(Frame::of(entry?.path())?);
    }
    ensure!(
        !frames.is_empty(),
        "it must hold frames, got an empty folder or one without images"
    );
    let is_numbered = |frame: &&Frame| frame.numbers().next().is_some();
    if let (Some(numbered), Some(other)) = (
        frames.iter().find(is_numbered),
        frames.iter().find(|frame| !is_numbered(frame)),
    ) {
        let (numbered, other) = (&numbered.path, &other.path);
        bail!("each image must have a number as {numbered:?} does, got {other:?}")
    }

    // What follows a dot is a fraction, as in `0.25`, or counts frames, as in `take2.10`.
    let numbers = || frames.iter().flat_map(Frame::numbers);
    let counts = numbers().any(|part| part.after_dot.len() > 1 && part.after_dot.ends_with('0'));
    let with_dot = numbers().filter(|part| !part.after_dot.is_empty());
    let wholes: Vec<_> = with_dot.map(|part| &part.whole).collect();
    // Times start at 0 or pass a whole number, where the number of a take stays.
    let is_time = wholes
        .iter()
        .any(|&whole| whole == "0" || whole != wholes[0]);
    frames.sort_by_cached_key(|frame| frame.key(counts));
    for [a, b] in frames.array_windows() {
        let (first, second) = (&a.path, &b.path);
        ensure!(
            a.key(counts) != b.key(counts),
            "each frame must have a number of its own, got {first:?} and {second:?}"
        );
        ensure!(
            counts || is_time || a.key(true) < b.key(true),
            "the order of {first:?} and {second:?} depends on whether their numbers are decimal: \
             give all names the same number of digits after the dot"
        );
    }
    Ok(frames.into_iter().map(|frame| frame.path).collect())
}

struct Frame {
    path: PathBuf,
    name: Vec<Part>,
}

/// Some text of a name, and the number that follows it, if any.
struct Part {
    text: String,
    /// Without leading zeros.
    whole: String,
    after_dot: String,
}

impl Frame {
    /// `None` for what else a folder collects, such as `Thumbs.db`, `.DS_Store` and `1.png.bak`.
    fn of(path: PathBuf) -> Result<Option<Self>> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if name.starts_with('.') || path.is_dir() {
            return Ok(None);
        }
        let is_digit = |c: char| c.is_ascii_digit();
        let mut rest = match name.rsplit_once('.') {
            Some((stem, end)) if ImageFormat::from_extension(end).is_some() => stem,
            Some((_, end)) if !end.chars().all(is_digit) => return Ok(None),
            _ => match ImageReader::open(&path)?.with_guessed_format()?.format() {
                Some(_) => &name,
                None => return Ok(None),
            },
        };
        let mut parts = Vec::new();
        while !rest.is_empty() {
            let text = take(&mut rest, |c| !is_digit(c));
            let mut whole = take(&mut rest, is_digit);
            while whole.len() > 1 && whole.starts_with('0') {
                whole.remove(0);
            }
            let after_dot = match rest.strip_prefix('.') {
                Some(digits) if digits.starts_with(is_digit) => {
                    rest = digits;
                    take(&mut rest, is_digit)
                }
                _ => String::new(),
            };
            parts.push(Part {
                text,
                whole,
                after_dot,
            });
        }
        Ok(Some(Self { path, name: parts }))
    }

    fn numbers(&self) -> impl Iterator<Item = &Part> {
        self.name.iter().filter(|part| !part.whole.is_empty())
    }

    /// Text that sorts as the numbers do, where what follows a dot `counts` or else is a fraction.
    fn key(&self, counts: bool) -> Vec<[String; 3]> {
        const WIDTH: usize = 255;
        let key = |part: &Part| {
            let after_dot = match counts {
                true => format!("{:0>WIDTH$}", part.after_dot),
                false => format!("{:0<WIDTH$}", part.after_dot),
            };
            let whole = format!("{:0>WIDTH$}", part.whole);
            [part.text.clone(), whole, after_dot]
        };
        self.name.iter().map(key).collect()
    }
}

/// Removes the first characters of `text` that are all `wanted`, and returns them.
fn take(text: &mut &str, wanted: impl Fn(char) -> bool) -> String {
    let (taken, rest) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
    *text = rest;
    taken.to_owned()
}
