//! Position ids: for prompts of text, images, video and audio, for the patches of a vision tower,
//! and for diffusion transformers.
//!
//! [`RopeConfig::numbering`](crate::RopeConfig::numbering) reads a model's way of numbering from
//! its file. The [`Numbering`] then needs only what the model's processor made.
//!
//! | Model | Call | Ids |
//! |---|---|---|
//! | A decoder | [`Numbering::prompt`] | `[axes, batch, tokens]` |
//! | A vision tower | [`Numbering::patches`] | `[axes, 1, patches]` |
//! | A diffusion transformer | [`Numbering::latents`] | `[axes, 1, tokens]` |
//!
//! For a vision tower that the crate does not know, [`Patches`] takes the order as arguments.
//!
//! The builders take tensors from any device and return tensors on the CPU, which an embedding on
//! any device accepts. Their time and memory are linear in the number of tokens, of which one call
//! takes at most 2<sup>26</sup>, in at most 2<sup>20</sup> rows or samples. Running out of memory is
//! an error.

mod grid;
pub(crate) mod host;
mod numbering;
mod patches;
mod prompt;

pub use grid::Grid;
pub use numbering::{Input, Numbering};
pub use patches::builder::Patches;
pub use patches::latents::LatentPositions;
pub use patches::tower::PatchPositions;
pub use patches::windows::Windows;
pub use prompt::builder::Prompt;
pub use prompt::next::{NextId, PromptPositions};
