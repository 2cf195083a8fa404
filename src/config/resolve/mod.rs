//! From what a file states to a checked rotation. Nothing here knows a format or a model.

mod axes;
pub mod build;
mod choices;
pub mod choose;
pub mod indexer;
mod scaling;
