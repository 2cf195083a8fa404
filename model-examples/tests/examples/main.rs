//! The `llama`, `qwen2_vl` and `inspect` examples, run as a user runs them.

#[path = "../../../tests/common/mod.rs"]
mod common;

mod attention;
mod frames;
mod inspect;
mod llama;
mod llama_errors;
mod llama_gguf;
mod pipes;
mod qwen2_vl;
mod smollm2;
mod support;
mod templates;
