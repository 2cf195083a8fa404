//! Paths and programs that the test binaries of both packages need.
#![allow(dead_code, reason = "each test binary uses its own subset")]

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Mutex, PoisonError};

/// A command that runs one of the examples, as built from the present sources.
///
/// If `ROPE_EXAMPLES` names a folder, the program in it runs as it is.
pub fn example(name: &str) -> Command {
    let folder = folder_named_by("ROPE_EXAMPLES").unwrap_or_else(|| build(name));
    Command::new(folder.join(format!("{name}{}", env::consts::EXE_SUFFIX)))
}

/// Builds an example with this test's profile and features, and returns its folder.
///
/// `cargo test --test NAME` builds no example, so the one on disk may be stale or for another device.
fn build(name: &str) -> PathBuf {
    static OUTCOMES: Mutex<BTreeMap<String, Result<(), String>>> = Mutex::new(BTreeMap::new());
    let test_binary = env::current_exe().unwrap();
    let folder = test_binary.ancestors().nth(2).unwrap();
    let run_cargo = || {
        let profile = folder.file_name().unwrap().to_str().unwrap();
        let mut cargo = Command::new(env!("CARGO"));
        cargo
            .current_dir(root())
            .args(["build", "--quiet", "--example", name, "--profile"])
            .arg(if profile == "debug" { "test" } else { profile })
            .args(cfg!(feature = "cuda").then_some("--features=cuda"))
            .args(cfg!(feature = "metal").then_some("--features=metal"))
            .arg("--target-dir")
            .arg(folder.parent().unwrap());
        // Cargo sets these for a test, and a build script that watches one would run again.
        for (variable, _) in env::vars_os() {
            let text = variable.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                cargo.env_remove(variable);
            }
        }
        let run = cargo.output().map_err(|error| error.to_string())?;
        let stderr = || String::from_utf8_lossy(&run.stderr).into_owned();
        run.status.success().then_some(()).ok_or_else(stderr)
    };
    let mut outcomes = OUTCOMES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Err(error) = outcomes.entry(name.into()).or_insert_with(run_cargo) {
        panic!("cannot build the example {name}: {error}");
    }
    folder.join("examples")
}

/// The root of the workspace.
fn root() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    match env!("CARGO_PKG_NAME") {
        "candle-rope" => package,
        _ => package.parent().unwrap(),
    }
}

/// The project's own fixtures.
pub fn fixtures() -> PathBuf {
    root().join("tests/fixtures")
}

/// The folder of further cases that `ROPE_CONFORMANCE` names, if it is set.
pub fn conformance() -> Option<PathBuf> {
    folder_named_by("ROPE_CONFORMANCE")
}

/// Each package's tests run in its own folder, so a relative path counts from the root.
fn folder_named_by(variable: &str) -> Option<PathBuf> {
    env::var_os(variable).map(|path| root().join(path))
}
