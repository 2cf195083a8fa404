//! Reads and checks a model's RoPE settings.
