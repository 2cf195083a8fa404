//! From a model's file to checked rotations, in one direction. No tensors.
//!
//! | Step | Module | Turns | Into |
//! |---|---|---|---|
//! | gather | `json`, `gguf` | a file | `Stated`: every value on offer, for each class of layers |
//! | choose | `resolve::choose` | that and the overrides | `Choices`: the value that counts for each key |
//! | build | `resolve::build` | those values | a `Spec` |
//!
//! `request` runs the three. `stated` is the seam: nothing after it knows a file format or a model.

mod field;
mod gguf;
mod json;
mod keys;
pub(crate) mod limits;
mod numbering;
mod overrides;
mod parameters;
mod reader;
mod report;
mod request;
mod resolve;
mod rope_config;
mod stated;
mod value;

pub use parameters::RopeParameters;
pub use reader::ConfigReader;
pub use report::{Note, NoteKind, Origin, Setting};
#[cfg(test)]
pub(crate) use resolve::scaling::ROPE_TYPES;
pub use rope_config::RopeConfig;
