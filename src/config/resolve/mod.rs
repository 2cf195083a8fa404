//! From what a file states to a checked rotation. Nothing here knows a format or a model.

mod axes;
pub mod build;
mod choices;
pub mod choose;
mod scaling;
pub(super) use super::usage;
