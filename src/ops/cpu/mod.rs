//! The CPU back end: one algorithm over a small vector type, compiled for each instruction set.
//!
//! A rotation is limited by memory, so each element is read once and written once. The work is cut
//! into tiles that stay in the first-level cache, and a token's angles stay in registers while they
//! rotate the same pairs of every head:
//!
//! ```text
//! for each band of a few tokens, on any thread                         rotate.rs, threads.rs
//!   for each operand
//!     for each run of tokens whose slots follow each other             slots.rs
//!       for each tile of a few heads                                   tile.rs
//!         find the norm's factor of each head                          norm.rs
//!         for each few vectors of pairs, and each token                rotate_tile.rs
//!           load cos and sin
//!           for each head: (a, b) = (a cos - b sin, b cos + a sin)     step.rs
//!         copy or norm the channels that are not rotated               rest.rs
//! ```
//!
//! A tile needs adjacent channels of one dtype. Anything else passes through scratch memory on its
//! way in or out: other layouts in `scatter.rs`, and other dtypes in `convert.rs` and `fp8.rs`.
//!
//! The kernels are written once, over `Vector`, and `level.rs` picks an instruction set at run time.
//! One token of one sequence skips the plan and the outer loops, in `token/`.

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
mod rotate_tile;
mod rounding;
mod scatter;
mod slots;
mod step;
mod threads;
mod tile;
mod token;
mod trigonometry;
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
