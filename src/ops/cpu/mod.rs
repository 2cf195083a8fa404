//! The CPU back end: one algorithm over a small vector type, compiled for each instruction set.

mod level;
mod memory;
#[cfg(target_arch = "aarch64")]
mod neon;
mod rotate;
mod rows;
mod step;
mod threads;
mod tile;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use level::Level;
#[cfg(all(test, target_os = "linux"))]
pub(super) use memory::addresses;
pub(super) use memory::{allocate, len};
pub(super) use rotate::rotate;
pub(super) use rows::rows;
#[cfg(test)]
pub(super) use threads::PARALLEL_BYTES;
