//! The keys of a config that only ids need.

pub const IMAGE_TOKEN: &str = "image_token_id";
pub const VIDEO_TOKEN: &str = "video_token_id";
pub const VIDEO_START: &str = "video_start_token_id";
pub const VIDEO_END: &str = "video_end_token_id";
pub const AUDIO_TOKEN: &str = "audio_token_id";
pub const AUDIO_START: &str = "audio_start_token_id";
pub const IDS_PER_SECOND: &str = "position_id_per_seconds";
pub const TOKENS_PER_SECOND: &str = "tokens_per_second";
pub const MERGE: &str = "spatial_merge_size";
pub const TEMPORAL_MERGE: &str = "temporal_merge_size";
pub const PATCH: &str = "patch_size";
pub const WINDOW: &str = "window_size";
pub const WINDOW_PATCHES: &str = "pos_emb_height";
pub const IMAGE_SIZE: &str = "image_size";
pub const REGISTERS: &str = "num_register_tokens";
pub const SAMPLE_HEIGHT: &str = "sample_height";
pub const SAMPLE_WIDTH: &str = "sample_width";
pub const TEMPORAL_PATCH: &str = "patch_size_t";
pub const LAYERED: &str = "use_layer3d_rope";
pub const SKIP: &str = "rope_temporal_skip_len";
pub const MAX_GIST: &str = "max_num_gist_tokens";
/// In CogView4, the ids that the rows and the columns span.
pub const SPAN: &str = "rope_axes_dim";

/// The keys that a decoder's rule takes from `vision_config`.
pub const VISION_KEYS: &[&str] = &[MERGE, TEMPORAL_MERGE, TOKENS_PER_SECOND];

/// Pairs of a key and another name that some models have for it.
pub const SPELLINGS: &[(&str, &str)] = &[
    (IMAGE_TOKEN, "image_token_index"),
    (VIDEO_TOKEN, "video_token_index"),
    (AUDIO_TOKEN, "audio_token_index"),
    (MERGE, "adapter_merge_size"),
    (PATCH, "native_patch_size"),
];
