//! The CPU back end: one algorithm over a small vector type, compiled for each instruction set.

pub(super) mod backward;
mod convert;
#[cfg(any(
    target_arch = "x86_64",
    target_arch = "aarch64",
    target_feature = "simd128"
))]
mod doubles;
mod fp8;
mod level;
mod memory;
#[cfg(target_arch = "aarch64")]
mod neon;
mod norm;
mod rest;
mod rotate;
mod rounding;
mod scatter;
mod slots;
mod step;
mod threads;
mod tile;
mod token;
mod trigonometry;
mod turn;
mod vector;
#[cfg(target_feature = "simd128")]
mod wasm;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(super) use level::Level;
pub(super) use memory::len;
pub(super) use rotate::rotate;
#[cfg(test)]
pub(super) use threads::PARALLEL_BYTES;
pub(super) use token::rotate_token;
pub(super) use trigonometry::table;
