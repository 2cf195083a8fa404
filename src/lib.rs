//! Rotary position embeddings for Candle.

mod config;
mod embedding;
mod frequencies;
mod layers;
mod layout;
mod ops;
mod pairing;
mod place;
pub mod positions;
mod rotation;

pub use config::*;
pub use embedding::RotaryEmbedding;
pub use frequencies::*;
pub use layers::*;
pub use layout::HeadLayout;
pub use pairing::Pairing;
pub use place::{Delta, Positions};
pub use rotation::Rotation;
