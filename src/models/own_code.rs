//! Models that transformers lacks, whose files come with code of their own.

use super::layers::{FULL, LINEAR, LayerType, Pattern, layer, pattern};
use super::numbering::decoders::ALL_AS_TEXT;
use super::row::Head::{AlwaysSplit, Fixed, Stated};
use super::row::Then::{Accept, Change, NoRope, Refuse, Scale};
use super::row::{Family, ScaleRule, Switch, own_code};
use super::shared::{FIXED_BASE, GPTJ_KEYS, MIMO_V2, MIMO_V2_PATTERN, PARAMS_KEYS};
use super::when::When::{self, All, Any, Has, Is, IsNot, Lacks, Not, On};
use crate::MropeLayout::{Contiguous, Cyclic};

const PHI_TYPES: &[&str] = &["default", "longrope"];
const QWEN_STEPS: &str = r#"{"rope_type": "stepped_ntk"}"#;
/// There `rope_ratio` divides the positions. No later model, whose base it multiplies, has these two.
#[rustfmt::skip]
const CHATGLM2_32K: When =
    All(&[Is("rope_ratio", "16"), Not(&IsNot("num_layers", "28")), Not(&IsNot("num_hidden_layers", "28"))]);

#[rustfmt::skip]
pub static OWN_CODE: &[Family] = &[
    own_code("baichuan").theta(1e4).overlooked(FIXED_BASE)
        .cases(&[(Is("hidden_size", "5120"), NoRope("that is Baichuan 13B, which uses ALiBi"))]),
    own_code("bailing_moe").partial(1.0).channels(None).channels_first(),
    own_code("chatglm").interleaved().head(Fixed(128)).partial(0.5).theta(1e4).overlooked(FIXED_BASE)
        .keys(&[("head_dim", "kv_channels"), ("num_hidden_layers", "num_layers"), ("max_position_embeddings", "seq_length")])
        .computed("rope_theta", "rope_ratio", |ratio| 1e4 * ratio)
        .cases(&[
            (Any(&[Has("position_encoding_2d"), Has("inner_hidden_size")]),
                Refuse("that is the first ChatGLM, which gives each half of a head a position of its own")),
            (On("original_rope"), Accept),
            (CHATGLM2_32K, Change(|row| row.computed("factor", "rope_ratio", |ratio| ratio))),
            (CHATGLM2_32K, Scale(r#"{"rope_type": "linear"}"#)),
        ]),
    own_code("deepseek Dream internlm2 mimo minicpm minicpmv nemotron-nas").theta(1e4),
    own_code("fish_qwen3").interleaved()
        .keys(&[("hidden_size", "dim"), ("num_attention_heads", "n_head"), ("num_hidden_layers", "n_layer"),
            ("rope_theta", "rope_base"), ("max_position_embeddings", "max_seq_len")]),
    own_code("internlm").theta(1e4).overlooked(&["rope_theta", "rope_parameters"]).type_names(&[("origin", "default")])
        .keys(&[("rope_theta", "rotary.base"), ("rope_type", "rotary.type"), ("factor", "rotary.scaling_factor")])
        .cases(&[(Is("rotary.type", "dynamic"), Scale(r#"{"rope_type": "dynamic", "factor": 1}"#))]),
    own_code("llada").switch(Switch::Flag { key: "rope", on: true, default: false })
        .keys(&[("hidden_size", "d_model"), ("num_attention_heads", "n_heads"), ("num_hidden_layers", "n_layers"),
            ("max_position_embeddings", "max_sequence_length")])
        .cases(&[(On("rope_full_precision"), Accept)]),
    own_code("llada2_moe llada2_moe_veomni").partial(1.0).channels(None),
    own_code("mimo_v2").head(Stated).partial(0.334).pattern(MIMO_V2_PATTERN).layer_types(MIMO_V2).vision("mimo_v2_vision"),
    own_code("minimax_text_01").partial(1.0).channels(None).channels_first()
        .pattern(Pattern::UNTYPED.older_list("attn_type_list", [LINEAR, FULL])),
    own_code("minimind").interleaved().head(AlwaysSplit).keys(PARAMS_KEYS)
        .cases(&[(Has("hidden_size"), Refuse("only the older MiniMind is known, whose files have dim and n_heads"))]),
    own_code("mixformer-sequential phi-msft").head(AlwaysSplit).channels(Some(32)).theta(1e4).keys(GPTJ_KEYS)
        .overlooked(FIXED_BASE),
    own_code("molmo").cases(&[
        (Is("rope_impl", "llama"), Accept),
        (IsNot("rope_impl", "llama"), Change(|row| row.interleaved())),
        (All(&[IsNot("rope_impl", "llama"), IsNot("rope_impl", "interleave"), IsNot("rope_impl", "cockatoo")]),
            Refuse("the known kinds are llama, interleave and cockatoo")),
    ]),
    own_code("nanbeige ouro"),
    own_code("neobert").interleaved().head(AlwaysSplit).theta(1e4).overlooked(FIXED_BASE)
        .keys(&[("max_position_embeddings", "max_length")]),
    own_code("new").theta(1e4).type_names(&[("ntk", "gte_ntk")]).only_types(&["default", "gte_ntk"])
        .cases(&[
            (IsNot("position_embedding_type", "rope"), NoRope("this model uses RoPE only when that is \"rope\"")),
            (Has("rope_scaling.mixed_b"), Refuse("that is gte's mixed NTK scaling, which this crate lacks")),
        ]),
    own_code("openelm").head(Stated).theta(1e4)
        .keys(&[("rope_theta", "rope_freq_constant"), ("max_position_embeddings", "rope_max_length"),
            ("hidden_size", "model_dim"), ("num_hidden_layers", "num_transformer_layers")]),
    own_code("PanguEmbedded").head(AlwaysSplit),
    own_code("phi3_v phi4mm").theta(1e4).partial(1.0).trained_length(4096).only_types(PHI_TYPES),
    own_code("phi3small").keys(&[("rope_theta", "rope_embedding_base")]).only_types(&["default", "linear", "longrope"])
        .cases(&[
            (Is("rope_position_scale", "1"), Accept),
            (All(&[IsNot("rope_position_scale", "1"), Has("rope_scaling")]),
                Refuse("it is not known how that combines with rope_scaling")),
            (All(&[IsNot("rope_position_scale", "1"), Lacks("rope_scaling")]),
                Change(|row| row.computed("factor", "rope_position_scale", f64::recip))),
            (IsNot("rope_position_scale", "1"), Scale(r#"{"rope_type": "linear"}"#)),
        ]),
    own_code("qwen").head(Fixed(128)).theta(1e4).partial(1.0)
        .keys(&[("head_dim", "kv_channels"), ("rope_theta", "rotary_emb_base"), ("partial_rotary_factor", "rotary_pct"),
            ("original_max_position_embeddings", "seq_length")])
        .scale(ScaleRule::Logn)
        .cases(&[
            (IsNot("qwen_type", "qwen"), Refuse("that is TensorRT-LLM's name for a later Qwen, so make it the model_type")),
            (Any(&[On("use_dynamic_ntk"), All(&[Lacks("use_dynamic_ntk"), Has("seq_length")])]), Scale(QWEN_STEPS)),
        ]),
    own_code("qwen3_asr_text").mrope(Cyclic, [24, 20, 20]).head(Fixed(128)).layers(28).length(65536).ids(&ALL_AS_TEXT),
    own_code("qwen3_tts_talker").mrope(Contiguous, [24, 20, 20])
        .cases(&[(Any(&[On("rope_scaling.interleaved"), On("rope_parameters.interleaved"),
            On("rope_scaling.mrope_interleaved")]), Change(|row| row.mrope(Cyclic, [24, 20, 20])))]).ids(&ALL_AS_TEXT),
    own_code("RefinedWeb RefinedWebModel").head(AlwaysSplit).theta(1e4).overlooked(FIXED_BASE)
        .switch(Switch::Flag { key: "alibi", on: false, default: false })
        .keys(&[("hidden_size", "n_embed"), ("num_attention_heads", "n_head"), ("num_hidden_layers", "n_layer")]),
    own_code("stablelm_epoch").head(AlwaysSplit).theta(1e4).partial(0.25).keys(&[("partial_rotary_factor", "rope_pct")])
        .cases(&[(Is("rotary_scaling_factor", "1"), Accept)]),
    own_code("transformer").head(AlwaysSplit).theta(1e4).keys(&[("num_attention_heads", "num_heads")])
        .cases(&[(Any(&[Lacks("num_heads"), Lacks("hidden_size")]),
            Refuse("of the models with this type, only flash-linear-attention's is known, whose files have it"))]),
    own_code("voxcpm_lm").keys(&[("head_dim", "kv_channels")]),
    own_code("Yi").head(AlwaysSplit).theta(5e6),
];

/// Ling 2.5 shares Ling 3's type, but rotates its linear layers too, and in another way.
pub fn ling_2_5(ling_3: Family) -> Family {
    const TYPES: &[LayerType] = &[
        layer(FULL, 6e6).theta_key("rope_theta").takes_flat(),
        layer(LINEAR, 6e6).theta_key("rope_theta").takes_flat(),
    ];
    // The layers after the last whole group have full attention.
    const PATTERN: Pattern = pattern(6, |place| {
        let is_left_over = place.index >= place.count - place.count % place.period;
        [LINEAR, FULL][usize::from(place.ends_period() || is_left_over)]
    });
    let linear = |row: Family| row.half_split().plain_head().partial(0.5).channels(None);
    let row = ling_3.pattern(PATTERN.key("layer_group_size"));
    row.reads_rope_interleave()
        .layer_types(TYPES)
        .except(LINEAR, linear)
}
