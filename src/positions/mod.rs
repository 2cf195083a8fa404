//! Position ids for padded batches, patch grids, and text mixed with images and video.
//!
//! | Input | Builder | Ids |
//! |---|---|---|
//! | A padded batch of text | [`from_attention_mask`] | `[batch, tokens]` |
//! | Patches in a vision tower | [`Patches`] | `[2, 1, patches]`: row, column |
//! | Text with images and video | [`MultimodalPrompt`] | `[3, batch, tokens]`: time, height, width |
//!
//! The builders take tensors from any device and return tensors on the CPU, which an embedding on
//! any device accepts. Their time and memory are linear in the number of tokens, of which one call
//! takes at most 2<sup>26</sup>.

pub(crate) mod forms;
mod grid;
mod host;
mod mask;
mod multimodal;
mod patches;
mod placeholders;
mod windows;

pub use grid::Grid;
pub use mask::from_attention_mask;
pub use multimodal::{ModelFamily, MultimodalPositions, MultimodalPrompt};
pub use patches::Patches;
pub use placeholders::Placeholders;
pub use windows::Windows;
