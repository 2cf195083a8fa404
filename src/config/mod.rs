//! From a model's file to checked rotations, in one direction. No tensors.
//!
//! | Step | Module | Turns | Into |
//! |---|---|---|---|
//! | gather | `json`, `gguf` | a file | `Stated`: every value on offer, for each class of layers |
//! | choose | `choose` | that and the overrides | `Choices`: the value that counts for each key |
//! | build | `build`, `axes`, `scaling` | those values | a `Spec` |
//!
//! `request` runs the three. `stated` is the seam: nothing after it knows a file format or a model.

mod axes;
mod build;
mod choices;
mod choose;
mod convention;
mod field;
mod gguf;
mod json;
mod keys;
mod limits;
mod overrides;
mod parameters;
mod reader;
mod report;
mod request;
mod rope_config;
mod scaling;
mod stated;
mod usage;
mod value;

pub use convention::{Direction, RotarySlice, Tower};
pub use parameters::RopeParameters;
pub use reader::ConfigReader;
pub use report::{Note, NoteKind, Origin, Setting};
pub use rope_config::RopeConfig;
