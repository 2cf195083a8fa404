//! The files of a GGUF model.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use candle_rope::{ConfigReader, RopeConfig};

use super::program::Hint;

pub const HINT: Hint = (
    "ConfigReader::read_gguf_parts",
    "keep all parts in one folder",
);

/// Goes by the content as well as the name, since Ollama's blobs have no extension. A pipe is left
/// unread.
pub fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let mut read_magic = || File::open(path).and_then(|mut file| file.read_exact(&mut magic));
    let has_magic = path.is_file() && read_magic().is_ok() && magic == *b"GGUF";
    has_magic || (!path.is_dir() && path.extension() == Some("gguf".as_ref()))
}

/// The file or, if it is named like `model-00002-of-00003.gguf`, every part that is there.
pub fn parts(path: &Path) -> Vec<PathBuf> {
    let mut parts = names_of_parts(path).unwrap_or(vec![path.to_owned()]);
    parts.retain(|part| part == path || part.exists());
    parts
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {path:?}"))
}

/// Reads a model's rotation with one part open at a time, since a model may have thousands.
pub fn read_rope(path: &Path, reader: &ConfigReader) -> Result<RopeConfig> {
    let parts = parts(path);
    if let [only] = &parts[..] {
        return Ok(reader.read_gguf(open(only)?)?);
    }
    let (mut unread, mut current, mut opened) = (parts.iter(), None, Ok(()));
    let config = reader.read_gguf_parts(std::iter::from_fn(|| {
        current = unread.next();
        open(current?).map_err(|error| opened = Err(error)).ok()
    }));
    opened?;
    match current {
        Some(part) => config.with_context(|| format!("cannot read {part:?}")),
        None => Ok(config?),
    }
}

fn names_of_parts(path: &Path) -> Option<Vec<PathBuf>> {
    let name = path.file_name()?.to_str()?.strip_suffix(".gguf")?;
    let (name, count) = name.rsplit_once("-of-")?;
    let (stem, _) = name.rsplit_once('-')?;
    let part = |number| path.with_file_name(format!("{stem}-{number:05}-of-{count}.gguf"));
    let parts: Vec<_> = (1..=count.parse::<u16>().ok()?).map(part).collect();
    parts.iter().any(|part| part == path).then_some(parts)
}
