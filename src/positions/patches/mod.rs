//! The ids of a vision tower or of a diffusion transformer.

pub mod builder;
pub mod latents;
pub mod tower;
pub mod windows;
