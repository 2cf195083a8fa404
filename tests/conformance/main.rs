//! Holds the crate to what transformers and models' own code compute, from the config alone.
//!
//! The rotation cases are the project's fixtures and, if `ROPE_CONFORMANCE` names a folder, the
//! cases in it. `scripts/fixtures/` regenerates the fixtures.

mod cases;
#[path = "../common/mod.rs"]
mod common;
mod families;
mod own_code;
mod rotate;
mod rotations;

use anyhow::{Result, ensure};

/// Checks every item, so that one run shows all that fail.
fn check_all<T>(items: &[T], name: impl Fn(&T) -> String, check: impl Fn(&T) -> Result<()>) {
    assert!(!items.is_empty());
    let failure = |item| Some(format!("{}: {:#}", name(item), check(item).err()?));
    let failures: Vec<_> = items.iter().filter_map(failure).collect();
    let (failed, all) = (failures.len(), items.len());
    assert!(
        failed == 0,
        "{failed} of {all} failed:\n{}",
        failures.join("\n")
    );
    println!("{all} passed");
}

/// transformers computes frequencies in f32, which this tolerance allows for.
fn ensure_close(what: &str, ours: f64, theirs: f64) -> Result<()> {
    let is_close = (ours - theirs).abs() <= 5e-6 * theirs.abs();
    ensure!(is_close, "{what} is {ours}, expected {theirs}");
    Ok(())
}

fn ensure_equal<T: PartialEq + std::fmt::Debug>(what: &str, ours: T, theirs: T) -> Result<()> {
    ensure!(ours == theirs, "{what} is {ours:?}, expected {theirs:?}");
    Ok(())
}
