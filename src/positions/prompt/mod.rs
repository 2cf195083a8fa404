//! The ids of text, images, video and sound in a decoder.
//!
//! Each builder labels the tokens with their `kinds`, and turns the grids into `spans`. Then one
//! `walk` over the batch numbers them.

pub mod builder;
mod kinds;
pub mod mask;
pub mod multimodal;
pub mod next;
pub mod placeholders;
mod spans;
mod walk;
