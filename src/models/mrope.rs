//! Text towers whose positions have several axes. Alone, one numbers only text: the rule for images
//! is in the row of the model around it.

use super::layers::{ALL_FULL, sliding_then_full_and_last};
use super::numbering::decoders::TEXT;
use super::row::Head::{Fixed, FixedUnlessNull};
use super::row::Then::{Accept, Refuse};
use super::row::{Family, family, own_code};
use super::shared::{NEOMME, QWEN3_NEXT_PATTERN, QWEN4_PATTERN};
use super::when::When::{Any, Has, IsNot};
use crate::MropeLayout::{Alternating, Contiguous, Cyclic, SpatialFirst};

const TALKER: &str = "it numbers the thinker's prompt, and then speech of its own";

#[rustfmt::skip]
pub static MROPE: &[Family] = &[
    family("cohere_compass_text").mrope(Cyclic, [24, 20, 20]).sizes(8192, 64).layers(40).length(8192).pattern(ALL_FULL)
        .reads_entries().ids(&TEXT),
    family("cosmos3_edge_text").mrope(Cyclic, [24, 20, 20]).head(Fixed(128)).layers(28).length(131_072).theta(1e8)
        .only_types(&["default"]).sections_must_add_up().preset(r#"{"rope_theta": 1e8}"#).ids(&TEXT),
    family("ernie4_5_vl_moe_text").mrope(SpatialFirst, [22, 22, 20]).interleaved().sizes(2560, 20).layers(28)
        .length(131_072).theta(5e5).only_types(&["default"]).ids(&TEXT),
    family("glm4v_text").mrope(Contiguous, [8, 12, 12]).interleaved().partial(1.0).layers(40).length(32768).ids(&TEXT),
    family("glm4v_moe_text").mrope(Contiguous, [8, 12, 12]).partial(0.5).sizes(4096, 96).layers(46).length(65536)
        .ids(&TEXT),
    family("glm_image_text").mrope(Contiguous, [8, 12, 12]).partial(1.0).layers(40).length(131_072)
        .no_ids("the tokens that it generates lie on the grid of an image"),
    family("glm_ocr_text").mrope(Contiguous, [8, 12, 12]).interleaved().partial(1.0).sizes(1024, 16).layers(16)
        .length(131_072).ids(&TEXT),
    own_code("hunyuan_image_3_moe").mrope(Alternating, [0; 3]).theta(1e4).keys(&[("head_dim", "attention_head_dim")])
        .type_names(&[("custom", "default")]).only_types(&["default"])
        .cases(&[
            (IsNot("rope_type", "2d"), Refuse("the only known kind is 2d")),
            (Any(&[IsNot("rope_scaling.alpha", "1"), IsNot("rope_scaling.factor", "1")]),
                Refuse("no scaling of its two axes is known")),
            (Has("rope_type"), Accept),
        ])
        .no_ids("each image lies around the centre of the ids that its tokens would have as text"),
    family("hy_v4_vl_text").mrope(Cyclic, [12, 10, 10]).interleaved().latent(64).layers(78).length(262_144).ids(&TEXT),
    family("neomme").mrope(Alternating, [0; 3]).partial(1.0).head(Fixed(64)).layers(17).length(16384)
        .pattern(sliding_then_full_and_last(6)).layer_types(NEOMME).overlooked(&["partial_rotary_factor"])
        .no_ids("its processor makes them"),
    family("paddleocr_vl_text").mrope(Contiguous, [16, 24, 24]).head(FixedUnlessNull(128)).sizes(1024, 16).layers(18)
        .length(131_072).theta(5e5).ids(&TEXT),
    family("qwen2_vl_text qwen2_5_vl_text").mrope(Contiguous, [16, 24, 24]).sizes(8192, 64).layers(80).length(32768)
        .theta(1e6).ids(&TEXT),
    family("qwen2_5_omni_text").mrope(Contiguous, [16, 24, 24]).sizes(3584, 28).layers(28).length(32768).theta(1e6)
        .ids(&TEXT),
    family("qwen2_5_omni_talker").mrope(Contiguous, [16, 24, 24]).head(Fixed(128)).layers(28).length(32768).theta(1e6)
        .no_ids(TALKER),
    family("qwen3_vl_text").mrope(Cyclic, [24, 20, 20]).head(Fixed(128)).length(128_000).theta(5e5).ids(&TEXT),
    family("qwen3_vl_moe_text").mrope(Cyclic, [24, 20, 20]).sizes(2048, 16).layers(24).length(128_000).theta(5e5)
        .ids(&TEXT),
    family("qwen3_omni_moe_text").mrope(Cyclic, [24, 20, 20]).sizes(2048, 28).layers(28).length(32768).theta(1e6)
        .ids(&TEXT),
    family("qwen3_omni_moe_talker_text").mrope(Cyclic, [24, 20, 20]).sizes(1024, 16).layers(20).length(32768)
        .no_ids(TALKER),
    family("qwen3_5_text").mrope(Cyclic, [11, 11, 10]).partial(0.25).head(Fixed(256)).length(32768)
        .pattern(QWEN3_NEXT_PATTERN).ids(&TEXT),
    family("qwen3_5_moe_text").mrope(Cyclic, [11, 11, 10]).partial(0.25).head(Fixed(256)).layers(40).length(32768)
        .pattern(QWEN3_NEXT_PATTERN).ids(&TEXT),
    family("qwen4_text qwen4_exp_text qwen4_moe_text").mrope(Cyclic, [11, 11, 10]).partial(1.0).head(Fixed(256))
        .layers(40).length(32768).pattern(QWEN4_PATTERN).ids(&TEXT),
];
