//! Vision towers, all of which use axial RoPE.

use super::layers::{CONV, FULL, pattern};
use super::numbering::towers::*;
use super::row::Head::{AlwaysSplit, Downsampled, EmbedDim, Fixed, Unsplit};
use super::row::Then::{Change, Refuse};
use super::row::{Aliases, Family, family};
use super::when::When::{Has, Inside};
use crate::AxialLayout::*;
use crate::Pairing;

const QWEN_KEYS: Aliases = &[
    ("num_attention_heads", "num_heads"),
    ("num_hidden_layers", "depth"),
];
const SAM2_KEYS: Aliases = &[
    ("hidden_size", "memory_attention_hidden_size"),
    (
        "num_attention_heads",
        "memory_attention_num_attention_heads",
    ),
    ("num_hidden_layers", "memory_attention_num_layers"),
    ("rope_theta", "memory_attention_rope_theta"),
];

const LEARNED_CLASS: &str = "its class token has learned angles, which no id can give";
const TWO_PIXTRALS: &str =
    "Pairing::Interleaved for the tensors wq and wk, and Pairing::HalfSplit for q_proj and k_proj";

#[rustfmt::skip]
pub static VISION: &[Family] = &[
    family("cohere_compass_vision qwen3_5_moe_vision qwen3_5_vision qwen3_omni_moe_vision_encoder qwen3_vl_moe_vision qwen3_vl_vision qwen4_exp_vision qwen4_moe_vision qwen4_vision")
        .axial(RowsFirst).sizes(1152, 16).layers(27).keys(QWEN_KEYS).ids(&MERGED),
    family("dinov3_vit").axial(Normalized).head(AlwaysSplit).sizes(384, 6).layers(12).theta(1e2)
        .ids(&DINOV3),
    family("dots3_note_vision_encoder").axial(RowsFirst).sizes(1536, 24).layers(42).ids(&MERGED)
        .keys(&[("hidden_size", "embed_dim"), ("num_attention_heads", "num_heads")]),
    family("edgetam_video").axial(ColumnsFirst).interleaved().head(Downsampled).sizes(256, 1).layers(2).keys(SAM2_KEYS)
        .ids(&RASTER),
    family("efficientloftr").axial(AlternatingRowFirst).interleaved().head(Unsplit).sizes(256, 8).layers(0)
        .ids(&RASTER_FROM_ONE),
    family("eomt_dinov3").axial(Normalized).head(AlwaysSplit).sizes(1024, 16).layers(24).theta(1e2)
        .ids(&EOMT_DINOV3),
    family("sapiens2").axial(Normalized).head(AlwaysSplit).sizes(1024, 16).layers(24).theta(1e2)
        .ids(&SAPIENS2),
    family("ernie4_5_vl_moe_vision").axial(RowsFirst).sizes(1280, 16).keys(QWEN_KEYS).ids(&MERGED),
    family("exaone4_5_vision qwen2_5_omni_vision_encoder qwen2_5_vl_vision").axial(RowsFirst).sizes(3584, 16)
        .keys(QWEN_KEYS).ids(&WINDOWED),
    family("gemma4_vision").axial(ColumnsFirst).pairing(Pairing::HalfSplitPerAxis).head(Fixed(64)).layers(16)
        .theta(1e2).ids(&GEMMA4),
    family("glm4v_moe_vision glm4v_vision").axial(RowsFirst).sizes(1536, 12).layers(24).keys(QWEN_KEYS).ids(&MERGED),
    family("glm5_next_vision glm_ocr_vision").axial(RowsFirst).sizes(1024, 16).layers(24)
        .keys(QWEN_KEYS).ids(&MERGED),
    family("llava_onevision1_5_vision").axial(RowsFirst).sizes(1024, 16).layers(24)
        .keys(QWEN_KEYS).no_ids(LEARNED_CLASS),
    family("inkling2_vision").axial(ColumnsFirst).interleaved().sizes(1024, 16).layers(23)
        .ids(&INKLING2),
    family("kimi_k25_vision moonvit").axial(AlternatingColumnFirst).interleaved().sizes(1152, 16).layers(27).ids(&RASTER)
        .keys(&[("hidden_size", "vt_hidden_size"), ("num_attention_heads", "vt_num_attention_heads"),
            ("num_hidden_layers", "vt_num_hidden_layers")])
        .cases(&[(Has("qkv_hidden_size"), Refuse("that is a later tower, whose heads have another size"))]),
    family("lfm3_vl_vision").axial(RowsFirst).sizes(1024, 16).layers(14).theta(1e6)
        .pattern(pattern(2, |place| if place.index < 2 || place.ends_period() { CONV } else { FULL })).ids(&MERGED),
    family("llama4_vision_model").axial(ColumnsFirst).interleaved().head(AlwaysSplit).sizes(768, 16).layers(34)
        .ids(&LLAMA4),
    family("mimo_v2_vision").axial(RowsFirst).head(Fixed(64)).layers(0)
        .keys(&[("head_dim", "qk_channels"), ("num_attention_heads", "num_heads"), ("num_hidden_layers", "depth")])
        .no_ids("the order of its patches has not been checked"),
    family("minimax_m3_vl_vision").axial(TimeRowsColumns).sizes(1280, 16).ids(&MERGED_WITH_TIME),
    family("mlcd mlcd_vision_model").axial(RowsFirst).sizes(1664, 16).layers(48)
        .no_ids(LEARNED_CLASS),
    family("muse_glimmer_vision muse_spark_vision").axial(ColumnsFirst).sizes(1536, 16).layers(50)
        .ids(&MUSE),
    family("ovis2_5_vision").axial(RowsFirst).sizes(1152, 16).layers(27).ids(&OVIS2_5),
    family("paddleocr_vl_vision").axial(RowsFirst).sizes(1152, 16).layers(27).ids(&RASTER),
    family("pixtral").axial(Staggered).sizes(1024, 16).layers(24).ids(&PIXTRAL)
        .cases(&[(Inside("mistral_large4"), Change(|row| row.open_pairing(TWO_PIXTRALS)))]),
    family("qwen2_vl_vision").axial(RowsFirst).head(EmbedDim).sizes(1280, 16).keys(QWEN_KEYS).ids(&MERGED),
    family("sam2_video sam3_tracker_video").axial(ColumnsFirst).interleaved().head(Downsampled).sizes(256, 1).layers(4)
        .keys(SAM2_KEYS).ids(&RASTER),
    family("sam3_vit_model").axial(ColumnsFirst).interleaved().sizes(1024, 16)
        .no_ids("its global layers multiply the ids by window_size / columns, and its window layers do not"),
    family("step3p5_vision").axial(ColumnsFirst).interleaved().sizes(1536, 16).layers(47).ids(&STEP3)
        .keys(&[("hidden_size", "width"), ("num_attention_heads", "heads"), ("num_hidden_layers", "layers")]),
    family("video_llama_3_vision").axial(RowsFirst).sizes(768, 12).layers(12)
        .no_ids("each image has a merge size of its own"),
];
