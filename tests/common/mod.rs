//! Paths that several test binaries need.
#![allow(dead_code, reason = "each test binary uses its own subset")]

use std::path::{Path, PathBuf};
use std::process::Command;

/// A command that runs one of the examples, all of which `cargo test` builds beside the tests.
pub fn example(name: &str) -> Command {
    let test_binary = std::env::current_exe().unwrap();
    let profile = test_binary.ancestors().nth(2).unwrap();
    let file = format!("{name}{}", std::env::consts::EXE_SUFFIX);
    let path = profile.join("examples").join(file);
    assert!(path.exists(), "run `cargo build --examples` first");
    Command::new(path)
}

/// The project's own fixtures.
pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

/// The folder of further cases that `ROPE_CONFORMANCE` names, if it is set.
pub fn conformance() -> Option<PathBuf> {
    std::env::var_os("ROPE_CONFORMANCE").map(PathBuf::from)
}
