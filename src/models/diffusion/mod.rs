//! Diffusion transformers, by `_class_name`, as diffusers 0.43.0 has them.

mod refused;

pub use refused::REFUSED;

use super::numbering::diffusion::*;
use super::row::Head::{AlwaysSplit, Fixed};
use super::row::Then::Refuse;
use super::row::{Blocks, Family, Keys, Switch, own_code};
use super::shared::FIXED_BASE;
use super::when::When::{Has, IsNot};
use crate::AxialLayout::{ColumnsFirst, RowsFirst};

const FLUX_KEYS: Keys = &[
    ("head_dim", "attention_head_dim"),
    ("axes_dims", "axes_dims_rope"),
];
/// Rows and columns get equal blocks of whole pairs, and time the rest.
const WAN: Blocks = Blocks::OfHead(|head| [head - head / 6 * 4, head / 6 * 2, head / 6 * 2]);
const WAN_KEYS: Keys = &[("hidden_size", "dim"), ("num_attention_heads", "num_heads")];
const COGVIDEO: Blocks = Blocks::OfHead(|head| [head / 4, head / 8 * 3, head / 8 * 3]);
const HEAD_KEY: Keys = &[("head_dim", "attention_head_dim")];

const fn diffusion(names: &'static str) -> Family {
    let row = own_code(names).axial(RowsFirst).interleaved().only_tower();
    row.head(Fixed(128)).theta(1e4)
}

const fn flux(names: &'static str) -> Family {
    let row = diffusion(names).blocks(Blocks::Listed(&[16, 56, 56]));
    row.keys(FLUX_KEYS).overlooked(FIXED_BASE)
}

#[rustfmt::skip]
pub static DIFFUSION: &[Family] = &[
    flux("ChromaTransformer2DModel").ids(&CHROMA),
    flux("FluxControlNetModel FluxTransformer2DModel").ids(&FLUX),
    flux("QwenImageControlNetModel").ids(&QWEN_IMAGE_CONTROL),
    flux("QwenImageTransformer2DModel").ids(&QWEN_IMAGE),
    diffusion("CogVideoXTransformer3DModel").head(Fixed(64)).blocks(COGVIDEO).keys(HEAD_KEY).overlooked(FIXED_BASE)
        .switch(Switch::Flag { key: "use_rotary_positional_embeddings", on: true, default: false }).ids(&COGVIDEOX),
    diffusion("EasyAnimateTransformer3DModel").head(Fixed(64)).blocks(COGVIDEO).keys(HEAD_KEY).overlooked(FIXED_BASE)
        .cases(&[(IsNot("time_position_encoding_type", "3d_rope"), Refuse("the only known kind is 3d_rope"))]).ids(&EASY_ANIMATE),
    diffusion("Flux2Transformer2DModel").blocks(Blocks::Listed(&[32, 32, 32, 32])).theta(2e3).keys(FLUX_KEYS)
        .ids(&FLUX2),
    diffusion("HunyuanDiT2DModel").axial(ColumnsFirst).head(Fixed(88)).keys(HEAD_KEY)
        .overlooked(FIXED_BASE).reminder("ids are fractions of a square of 32, in which the grid is fitted and centred")
        .ids(&HUNYUAN_DIT),
    diffusion("HunyuanVideoTransformer3DModel").blocks(Blocks::Listed(&[16, 56, 56])).theta(256.0)
        .keys(&[("head_dim", "attention_head_dim"), ("axes_dims", "rope_axes_dim")]).ids(&HUNYUAN_VIDEO),
    diffusion("Krea2Transformer2DModel").blocks(Blocks::Listed(&[32, 48, 48])).theta(1e3).keys(FLUX_KEYS).ids(&CHROMA),
    diffusion("LongCatVideoTransformer3DModel").head(AlwaysSplit).blocks(WAN).overlooked(FIXED_BASE)
        .keys(&[("num_attention_heads", "num_heads")]).ids(&WAN_VIDEO),
    diffusion("Lumina2Transformer2DModel").head(AlwaysSplit).sizes(2304, 24).blocks(Blocks::Listed(&[32, 32, 32]))
        .keys(&[("axes_dims", "axes_dim_rope")]).overlooked(FIXED_BASE).ids(&LUMINA2),
    own_code("MiniMaxMusic3Transformer1DModel").only_tower().head(Fixed(64)).channels(Some(32)).theta(1e4).keys(HEAD_KEY)
        .overlooked(FIXED_BASE),
    diffusion("ti2v").head(AlwaysSplit).blocks(WAN).keys(WAN_KEYS).overlooked(FIXED_BASE).ids(&WAN_VIDEO)
        .cases(&[(Has("_class_name"), Refuse("this class is unknown, and may rotate otherwise than Wan"))]),
    diffusion("WanModel VaceWanModel").head(AlwaysSplit).blocks(WAN).keys(WAN_KEYS).overlooked(FIXED_BASE).ids(&WAN_VIDEO),
    diffusion("WanTransformer3DModel WanVACETransformer3DModel").blocks(WAN).overlooked(FIXED_BASE)
        .keys(&[("head_dim", "attention_head_dim"), ("max_position_embeddings", "rope_max_seq_len")]).ids(&WAN_VIDEO),
    diffusion("ZImageTransformer2DModel").head(AlwaysSplit).sizes(3840, 30).blocks(Blocks::Listed(&[32, 48, 48]))
        .theta(256.0).keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_heads"), ("axes_dims", "axes_dims")])
        .ids(&Z_IMAGE),
];
