//! What `llama` and `qwen2_vl` share. The rotation is made in [`sequence`] and used in
//! [`decoder::Attention`].

pub mod attention;
pub mod chat;
pub mod checkpoint;
pub mod cli;
pub mod decoder;
pub mod generate;
pub mod hub;
pub mod kv_cache;
pub mod program;
pub mod progress;
pub mod replay;
pub mod sequence;
pub mod settings;
