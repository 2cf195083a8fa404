//! The architectures of GGUF files, whose names and channel orders are llama.cpp's.

mod architectures;
mod row;

#[cfg(test)]
pub use architectures::count;
pub use architectures::{NO_ROPE, find, why_refused, without_settings};
pub use row::*;
