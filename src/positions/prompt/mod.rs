//! The ids of text, images, video and audio in a decoder.
//!
//! The `builder` labels the tokens with their `kinds`, and turns the grids into `spans`. Then one
//! pass over the `batch` numbers them.

mod batch;
pub mod builder;
mod kinds;
pub mod next;
mod spans;
