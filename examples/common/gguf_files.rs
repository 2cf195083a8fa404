//! The files of a GGUF model.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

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

/// Opens a file or, if it is named like `model-00002-of-00003.gguf`, every part that is there.
pub fn open_parts(path: &Path) -> Result<Vec<File>> {
    let parts = names_of_parts(path).unwrap_or(vec![path.to_owned()]);
    let present = parts.iter().filter(|part| *part == path || part.exists());
    let open = |part| File::open(part).with_context(|| format!("cannot read {part:?}"));
    present.map(open).collect()
}

fn names_of_parts(path: &Path) -> Option<Vec<PathBuf>> {
    let name = path.file_name()?.to_str()?.strip_suffix(".gguf")?;
    let (name, count) = name.rsplit_once("-of-")?;
    let (stem, _) = name.rsplit_once('-')?;
    let part = |number| path.with_file_name(format!("{stem}-{number:05}-of-{count}.gguf"));
    let parts: Vec<_> = (1..=count.parse::<u16>().ok()?).map(part).collect();
    parts.iter().any(|part| part == path).then_some(parts)
}
