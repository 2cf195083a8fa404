//! Diffusion transformers, by `_class_name`, as diffusers 0.44.0 has them.

#[cfg(test)]
mod manual;
mod refused;

pub use refused::{REFUSED, WITHOUT_ROPE};

use super::numbering::diffusion::*;
use super::numbering::keys::{SKIP, SPAN};
use super::row::Head::{AlwaysSplit, Fixed, OfBlocks};
use super::row::Then::{Accept, Change, Refuse, Scale};
use super::row::{Aliases, Blocks, Family, Switch, Then, own_code};
use super::shared::FIXED_BASE;
use super::when::When::{self, Always, Any, Differ, Has, Is, IsNot, Lacks, On};
use crate::AxialLayout::{ColumnsFirst, RowsFirst, TimeRowsColumns};
use crate::MropeLayout::Cyclic;

const HEAD: (&str, &str) = ("head_dim", "attention_head_dim");
const FLUX_KEYS: Aliases = &[HEAD, ("axes_dims", "axes_dims_rope")];
const HUNYUAN_KEYS: Aliases = &[HEAD, ("axes_dims", "rope_axes_dim")];
const ORIGINAL_WAN_KEYS: Aliases = &[("hidden_size", "dim"), ("num_attention_heads", "num_heads")];

const FLUX_BLOCKS: Blocks = Blocks::Listed(&[16, 56, 56]);
/// Rows and columns get equal blocks of whole pairs, and time the rest.
const WAN: Blocks = Blocks::OfHead(|head| [head - head / 6 * 4, head / 6 * 2, head / 6 * 2]);
const COGVIDEO: Blocks = Blocks::OfHead(|head| [head / 4, head / 8 * 3, head / 8 * 3]);

/// Forks for large images, such as UltraFlux and DyPE, keep the class name and add these keys.
#[rustfmt::skip]
const SCALED: (When, Then) = (
    Any(&[IsNot("method", "base"), On("dype"), IsNot("ntk_factor", "1"), IsNot("linear_factor", "1")]),
    Refuse("diffusers' class has no such key, and the forks that read it scale the frequencies by the size of the image. \
        Give each size's frequencies to RotaryEmbedding::from_frequencies"),
);
/// The base of the timestep's embedding.
const TIME_THETA: (When, Then) = (Has("time_theta"), Accept);
const COSMOS_DEFAULT: &str = r#"{"rope_type": "axial", "axes_alpha": [2, 1, 1]}"#;
const DIVIDED: &str = "its pipelines divide rows and columns by a factor that depends on the task and \
    the resolution; divide the ids of Patches::with_time_axis by the pipeline's scale_factor";

/// Interleaved pairs with a base of 10000, on a head of `attention_head_dim`.
#[rustfmt::skip]
const fn diffusion(names: &'static str) -> Family {
    own_code(names).axial(RowsFirst).interleaved().only_tower().head(Fixed(128)).theta(1e4).keys(&[HEAD]).cases(&[SCALED])
}

/// FLUX.1's rotation, with a `rope_theta` that the class reads.
const fn flux_with_base(names: &'static str) -> Family {
    diffusion(names).blocks(FLUX_BLOCKS).keys(FLUX_KEYS)
}

/// FLUX.1's rotation, whose base is fixed in the code.
const fn flux(names: &'static str) -> Family {
    flux_with_base(names).overlooked(FIXED_BASE)
}

/// HunyuanVideo's rotation.
#[rustfmt::skip]
const fn hunyuan(names: &'static str) -> Family {
    diffusion(names).blocks(FLUX_BLOCKS).theta(256.0).keys(HUNYUAN_KEYS)
}

/// Wan's rotation, under diffusers' keys.
#[rustfmt::skip]
const fn wan(names: &'static str) -> Family {
    diffusion(names).blocks(WAN).overlooked(FIXED_BASE).keys(&[HEAD, ("max_position_embeddings", "rope_max_seq_len")])
}

/// CogVideoX's rotation.
#[rustfmt::skip]
const fn cogvideo(names: &'static str) -> Family {
    diffusion(names).head(Fixed(64)).blocks(COGVIDEO).overlooked(FIXED_BASE)
}

/// JoyImage's rotation.
#[rustfmt::skip]
const fn joy(names: &'static str) -> Family {
    diffusion(names).head(AlwaysSplit).sizes(3072, 24).blocks(FLUX_BLOCKS).theta(256.0)
        .keys(&[("axes_dims", "rope_dim_list"), ("rope_theta", "theta")])
}

/// Z-Image's rotation.
#[rustfmt::skip]
const fn z_image(names: &'static str) -> Family {
    diffusion(names).head(AlwaysSplit).blocks(Blocks::Listed(&[32, 48, 48])).theta(256.0)
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("axes_dims", "axes_dims")])
}

/// Half-split pairs of one range of frequencies, as in a language model.
const fn sequence(names: &'static str) -> Family {
    own_code(names).only_tower().theta(1e4)
}

const COGVIDEO_SWITCH: Switch = Switch::Flag {
    key: "use_rotary_positional_embeddings",
    on: true,
    default: false,
};

#[rustfmt::skip]
pub static DIFFUSION: &[Family] = &[
    // Images.
    flux("FluxTransformer2DModel FluxControlNetModel").ids(&FLUX),
    flux("ChromaTransformer2DModel").ids(&CHROMA),
    flux("LongCatImageTransformer2DModel").ids(&LONGCAT_IMAGE),
    flux("OvisImageTransformer2DModel").ids(&OVIS_IMAGE),
    flux("QwenImageTransformer2DModel").ids(&QWEN_IMAGE),
    flux("QwenImageControlNetModel").ids(&QWEN_IMAGE_CONTROL),
    flux("QwenImage21Transformer2DModel").ids(&QWEN_IMAGE_2_1),
    flux("NucleusMoEImageTransformer2DModel").ids(&NUCLEUS),
    // The class's default of [32, 32] lacks an axis and cannot run, so a file has to state its own.
    flux("HiDreamImageTransformer2DModel").blocks(Blocks::Listed(&[32, 32])).ids(&HIDREAM),
    flux_with_base("BriaTransformer2DModel").cases(&[SCALED, TIME_THETA]).ids(&CHROMA),
    flux_with_base("BriaFiboTransformer2DModel").cases(&[SCALED, TIME_THETA]).ids(&FIBO),
    flux_with_base("Flux2Transformer2DModel").blocks(Blocks::Listed(&[32, 32, 32, 32])).theta(2e3).ids(&FLUX2),
    flux_with_base("Flux3Transformer2DModel").blocks(Blocks::Listed(&[32, 32, 32, 32])).ids(&FLUX3),
    flux_with_base("Krea2Transformer2DModel").blocks(Blocks::Listed(&[32, 48, 48])).theta(1e3).ids(&CHROMA),
    z_image("ZImageTransformer2DModel").sizes(3840, 30).ids(&Z_IMAGE),
    z_image("BriaFibo2Transformer2DModel").sizes(3584, 28).ids(&FIBO2),
    joy("JoyImageEditTransformer3DModel").ids(&JOY_IMAGE).cases(&[SCALED, (Has("rope_type"), Accept),
        (Is("rope_type", "mrope"), Change(|row| row.ids(&JOY_IMAGE_MROPE)))]),
    joy("JoyImageEditPlusTransformer3DModel").cases(&[SCALED, (Has("rope_type"), Accept)]).ids(&JOY_IMAGE_PLUS),
    diffusion("Lumina2Transformer2DModel").head(AlwaysSplit).sizes(2304, 24).blocks(Blocks::Listed(&[32, 32, 32]))
        .keys(&[("axes_dims", "axes_dim_rope")]).overlooked(FIXED_BASE).ids(&LUMINA2),
    diffusion("PRXTransformer2DModel").head(AlwaysSplit).sizes(1792, 28).blocks(Blocks::Listed(&[32, 32]))
        .keys(&[("num_attention_heads", "num_heads"), ("axes_dims", "axes_dim"), ("rope_theta", "theta")]).ids(&PRX),
    hunyuan("HunyuanImageTransformer2DModel").blocks(Blocks::Listed(&[64, 64])).ids(&HUNYUAN_IMAGE),
    diffusion("HunyuanDiT2DModel HunyuanDiT2DControlNetModel").axial(ColumnsFirst).head(Fixed(88)).overlooked(FIXED_BASE)
        .ids(&HUNYUAN_DIT),
    diffusion("CogView4Transformer2DModel").half_split().head(Fixed(40)).overlooked(FIXED_BASE)
        .cases(&[SCALED, (Has(SPAN), Accept)]).ids(&COGVIEW4),
    diffusion("GlmImageTransformer2DModel").half_split().head(Fixed(40)).overlooked(FIXED_BASE).ids(&GLM_IMAGE),
    sequence("Ideogram4Transformer2DModel Ideogram46Transformer2DModel").mrope(Cyclic, [24, 20, 20]).head(Fixed(256))
        .theta(5e6).keys(&[HEAD, ("mrope_section", "mrope_section")]).only_types(&["default"]).ids(&IDEOGRAM),
    sequence("OmniGenTransformer2DModel").head(AlwaysSplit).sizes(3072, 32).length(131_072).trained_length(4096)
        .keys(&[("rope_theta", "rope_base")]).only_types(&["longrope"])
        .cases(&[(Lacks("rope_scaling"), Refuse("the class takes its short_factor and long_factor from there")),
            (Always, Scale(r#"{"rope_type": "longrope"}"#))]),

    // Video.
    hunyuan("HunyuanVideoTransformer3DModel HunyuanVideo15Transformer3DModel MotifVideoTransformer3DModel")
        .ids(&HUNYUAN_VIDEO),
    hunyuan("HunyuanVideoFramepackTransformer3DModel HunyuanVideoTransformer3DModelPacked").ids(&FRAMEPACK),
    wan("WanTransformer3DModel WanVACETransformer3DModel WanAnimateTransformer3DModel AnyFlowTransformer3DModel \
        SkyReelsV2Transformer3DModel").ids(&WAN_VIDEO),
    wan("AnyFlowFARTransformer3DModel").ids(&WAN_CHUNK),
    wan("ChronoEditTransformer3DModel").cases(&[SCALED, (Has(SKIP), Accept)]).ids(&CHRONO_EDIT),
    wan("SanaVideoTransformer3DModel").head(Fixed(112)).ids(&WAN_VIDEO),
    wan("WanModel VaceWanModel").head(AlwaysSplit).keys(ORIGINAL_WAN_KEYS).ids(&WAN_VIDEO),
    wan("WanAnimate2Transformer3DModel").head(AlwaysSplit).sizes(5120, 40).keys(ORIGINAL_WAN_KEYS).ids(&WAN_VIDEO),
    wan("ti2v").head(AlwaysSplit).keys(ORIGINAL_WAN_KEYS).ids(&WAN_VIDEO)
        .cases(&[SCALED, (Has("_class_name"), Refuse("this class is unknown, and may rotate otherwise than Wan"))]),
    wan("LongCatVideoTransformer3DModel LongCatVideoAvatarTransformer3DModel").head(AlwaysSplit)
        .keys(&[("num_attention_heads", "num_heads")]).ids(&WAN_VIDEO),
    diffusion("HeliosTransformer3DModel").blocks(Blocks::Listed(&[44, 42, 42])).keys(&[HEAD, ("axes_dims", "rope_dim")])
        .ids(&WAN_CHUNK),
    wan("CosmosTransformer3DModel CosmosControlNetModel").half_split().keys(&[HEAD, ("axes_alpha", "rope_scale")])
        .cases(&[SCALED, (Always, Scale(COSMOS_DEFAULT))]).ids(&COSMOS),
    sequence("Cosmos3OmniTransformer").mrope(Cyclic, [24, 20, 20]).head(Fixed(128)).theta(5e6)
        .keys(&[("mrope_section", "rope_axes_dim")]).only_types(&["default"])
        .cases(&[(Has("unified_3d_mrope_reset_spatial_ids"), Accept), (Has("unified_3d_mrope_temporal_modality_margin"), Accept),
            (IsNot("position_embedding_type", "unified_3d_mrope"), Refuse("the only known kind is unified_3d_mrope")),
            (Has("position_embedding_type"), Accept),
            (Differ("rope_axes_dim", "rope_scaling.mrope_section"), Refuse("rope_scaling.mrope_section states other sections"))])
        .no_ids("its pipeline packs text, video, audio and actions, each with a frame rate of its own"),
    cogvideo("CogVideoXTransformer3DModel").switch(COGVIDEO_SWITCH).ids(&COGVIDEOX),
    cogvideo("ConsisIDTransformer3DModel").switch(COGVIDEO_SWITCH).ids(&CONSISID),
    cogvideo("EasyAnimateTransformer3DModel").ids(&EASY_ANIMATE)
        .cases(&[SCALED, (IsNot("time_position_encoding_type", "3d_rope"), Refuse("the only known kind is 3d_rope"))]),
    diffusion("Kandinsky5Transformer3DModel KandinskyS2VTransformer3DModel").head(OfBlocks)
        .blocks(Blocks::Listed(&[16, 24, 24])).keys(&[("axes_dims", "axes_dims")]).overlooked(FIXED_BASE)
        .cases(&[SCALED, (Has("index_rope_ref_image"), Accept), (Has("text_rope_max_pos"), Accept),
            (Has("model_dim"), Accept)])
        .no_ids(DIVIDED),
    diffusion("MiniMaxH3Transformer3DModel MiniMaxH3ImageTransformer2DModel").axial(TimeRowsColumns).half_split()
        .channels(Some(96)).channels_first().computed("rotary_dim", "rope_freq_dim", |pairs| 6.0 * pairs)
        .no_ids("its pipeline packs text, references, audio and video at fractional times, which depend on the task"),

    // Audio, and the encoders of conditions.
    sequence("AceStepTransformer1DModel AceStepAudioTokenizer AceStepAudioTokenDetokenizer AceStepConditionEncoder \
        AceStepLyricEncoder AceStepTimbreEncoder").head(Fixed(128)).theta(1e6),
    sequence("AnimaTextConditioner").head(AlwaysSplit).sizes(1024, 16).keys(&[("hidden_size", "model_dim")])
        .overlooked(FIXED_BASE),
    sequence("LongCatAudioDiTTransformer").head(AlwaysSplit).sizes(1536, 24).theta(1e5).overlooked(FIXED_BASE)
        .keys(&[("hidden_size", "dit_dim"), ("num_attention_heads", "dit_heads")]),
    sequence("MiniMaxMusic3Transformer1DModel").head(Fixed(64)).channels(Some(32)).keys(&[HEAD]).overlooked(FIXED_BASE),
    sequence("StableAudioDiTModel").head(Fixed(64)).partial(0.5).keys(&[HEAD]).overlooked(FIXED_BASE),
    sequence("StableAudio3DiTModel").head(AlwaysSplit).sizes(1536, 24).partial(0.5).overlooked(FIXED_BASE)
        .keys(&[("hidden_size", "embed_dim"), ("num_attention_heads", "num_heads")]),
];
