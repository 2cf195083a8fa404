//! What `llama` and `qwen2_vl` share. [`sequence`] says where the tokens are, and [`decoder`]
//! rotates them.

pub mod attention;
pub mod chat;
pub mod checkpoint;
pub mod cli;
pub mod decoder;
pub mod decoder_config;
pub mod generate;
#[allow(dead_code, reason = "`qwen2_vl` takes no GGUF files")]
#[path = "../../../examples/common/gguf_files.rs"]
pub mod gguf_files;
pub mod hub;
pub mod kv_cache;
#[path = "../../../examples/common/program.rs"]
pub mod program;
pub mod progress;
pub mod replay;
pub mod sequence;
pub mod settings;
pub mod template;
#[allow(dead_code, reason = "only `rotate` takes an empty file")]
#[path = "../../../examples/common/tensor_file.rs"]
pub mod tensor_file;
pub mod weights;
