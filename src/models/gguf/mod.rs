//! The architectures of GGUF files, whose names and channel orders are llama.cpp's.

mod architectures;
mod row;

pub use architectures::{find, why_refused};
pub use row::*;
