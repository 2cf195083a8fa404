//! One set of test bodies, run on every back end that this build and machine have.

mod back_ends;
mod backward;
#[cfg(target_family = "wasm")]
mod node;
mod overlap;
mod rotate;
mod rounding;
mod run;
mod samples;
mod table;
mod token;

use proptest::test_runner::{Config, RngSeed};

/// Seeded, so that a failure repeats, and with no regression files.
fn cases(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(0x726f_7065),
        failure_persistence: None,
        max_shrink_iters: 64,
        ..Config::default()
    }
}
