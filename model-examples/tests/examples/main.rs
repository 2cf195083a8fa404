//! The `llama` and `qwen2_vl` examples, run as a user runs them.

#[path = "../../../tests/common/mod.rs"]
mod common;

mod hub;
mod llama;
mod llama_errors;
mod llama_gguf;
mod pipes;
mod qwen2_vl;
mod smollm2;
mod support;
mod templates;
