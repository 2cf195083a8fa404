//! From a model's file to checked rotations. No tensors.
//!
//! One value can be stated in several places, or nowhere, so reading has three steps:
//!
//! ```text
//! gather (json, gguf):  find the tower, and its model's row in `models`
//!                       group the layers that rotate alike into classes
//!                       for each class, list every candidate for every key, with its rank
//!                       list the other keys that look as if they bear on the rotation
//! for each class:
//!     choose (resolve): add the overrides, and drop the keys of a rope type that they replace
//!     build (resolve):  take the best candidate for each key that the rope type needs
//! for each listed key that no class took:
//!     accept it if it agrees with the result, refuse it if it may be meant, and else note it
//! ```
//!
//! `request` runs them, and runs them afresh for each override. `stated` is the interface between
//! the first step and the rest, which know no file format and no model. The files beside it hold
//! what the steps share.

mod document;
mod field;
mod gguf;
mod json;
mod keys;
pub(crate) mod limits;
#[cfg(feature = "candle")]
mod numbering;
mod overrides;
mod parameter_object;
mod parameters;
mod reader;
mod report;
mod request;
mod resolve;
mod rope_config;
mod rope_types;
mod section;
mod spelling;
mod stated;
mod usage;
mod value;

pub use parameters::RopeParameters;
pub use reader::ConfigReader;
pub use report::{Note, NoteKind};
pub use rope_config::RopeConfig;
#[cfg(test)]
pub(crate) use rope_types::ROPE_TYPES;
