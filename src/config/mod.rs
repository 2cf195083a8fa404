//! From a model's file to checked rotations, in one direction. No tensors.
//!
//! | Step | Module | Turns | Into |
//! |---|---|---|---|
//! | gather | `json`, `gguf` | a file | `Stated`: every candidate value, for each class of layers |
//! | choose | `resolve::choose` | that and the overrides | `Choices`: the value that counts for each key |
//! | build | `resolve::build` | those values | a `Spec` |
//!
//! `request` runs the three. `stated` is the seam: nothing after it knows a file format or a model.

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
