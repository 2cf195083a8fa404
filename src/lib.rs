//! Rotary position embeddings for Candle.

mod config;
mod frequencies;
mod pairing;
pub mod positions;

pub use config::*;
pub use frequencies::*;
pub use pairing::Pairing;
