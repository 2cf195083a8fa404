//! Families whose positions have one axis, in alphabetical order.

use super::layers::Rotated::{
    ByBlockTypes, ByLayerTheta, ByNoRopeLayers, Flagged, Listed, Sliding, SlidingIfWindowed,
    SlidingOrDense, Unlisted,
};
use super::layers::*;
use super::own_code::ling_2_5;
use super::row::Head::{AlwaysSplit, Doubled, Fixed, FixedUnlessNull};
use super::row::Then::{Accept, Change, Depart, Refuse, Scale};
use super::row::{Family, ScaleRule, Switch, family};
use super::shared::*;
use super::when::When::{All, Architecture, Has, Holds, Is, Lacks, Not, Off, On};
use crate::Pairing::{HalfSplit, Interleaved};
use crate::RotarySlice::{Leading, Trailing};

const SCALED_TYPES: &str = "rope_scaling reaches the full_attention layers alone; to scale others, replace both keys \
    with rope_parameters that have an entry for each layer type";

#[rustfmt::skip]
pub static TEXT: &[Family] = &[
    family("afmoe").head(FixedUnlessNull(128)).sizes(2048, 16).length(16384)
        .pattern(sliding_then_full(4).key("global_attn_every_n_layers")).rotated(Sliding),
    family("apertus apertus1p5_text").length(65536).theta(1.2e7).preset(APERTUS),
    family("arcee").sizes(2560, 32).length(4096),
    family("aria_text granite granite4_vision_text granitemoe granitemoeshared hyperclovax olmo olmo2"),
    family("axk1").interleaved().latent(64).layers(61).length(32768).reads_rope_interleave(),
    family("axk2").interleaved().latent(32).layers(48).length(131_072).indexer(HalfSplit, Leading),
    family("bailing_hybrid").interleaved().latent(64).layers(42).length(262_144).theta(6e6)
        .pattern(linear_then_full(6).key("layer_group_size")).keys(&[("max_position_embeddings", "model_max_length")])
        .cases(&[(Architecture("bailingmoev2_5"), Depart(ling_2_5))]),
    family("bamba").length(262_144).partial(0.5).overlooked(&["partial_rotary_factor"])
        .rotated(Listed("attn_layer_indices", Some(&[]))),
    family("beam").head(Fixed(128)).layers(52).length(8192).pattern(sliding_then_full_and_last(6))
        .layer_types(&[layer(SLIDING, 1e4).takes_flat(), layer(FULL, 1e4).unrotated()])
        .scale(ScaleRule::InUnrotatedLayers(BEAM_SCALE)),
    family("bitnet").sizes(2560, 20).layers(30).theta(5e5),
    family("blt_global_transformer").interleaved().head(AlwaysSplit).sizes(2048, 16).layers(25).length(4096).theta(5e5),
    family("blt_local_decoder").interleaved().head(AlwaysSplit).sizes(1024, 16).layers(9).length(24576).theta(5e5),
    family("blt_local_encoder").interleaved().head(AlwaysSplit).sizes(1024, 16).layers(1).length(24576).theta(5e5),
    family("blt_patcher").interleaved().head(AlwaysSplit).sizes(768, 12).layers(14).length(8192),
    family("chameleon").head(AlwaysSplit).length(4096),
    family("clvp_encoder").head(AlwaysSplit).sizes(768, 12).layers(20).no_length().channels_from_projection()
        .switch(Switch::Flag { key: "use_rotary_embedding", on: true, default: true }).overlooked(FIXED_BASE)
        .reminder(ROTATES_V),
    family("codegen gptj").interleaved().head(AlwaysSplit).sizes(4096, 16).layers(28).channels(Some(64))
        .keys(GPTJ_KEYS).overlooked(FIXED_BASE),
    family("cohere").interleaved().sizes(8192, 64).layers(40).length(8192).theta(5e5),
    family("cohere2").interleaved().sizes(8192, 64).layers(40).length(8192)
        .pattern(sliding_then_full(4).key(WINDOW_PATTERN)).rotated(Sliding),
    family("cohere2_moe").interleaved().head(Fixed(128)).layers(40).length(8192)
        .pattern(sliding_then_full(4).key(WINDOW_PATTERN)).rotated(SlidingOrDense)
        .overlooked(&["rope_scaling", "partial_rotary_factor"]),
    family("cohere_asr_v2_decoder").head(Fixed(128)).layers(8).length(4096),
    family("cohere_asr_v2_encoder").sizes(1280, 8).layers(48).length(5000),
    family("csm").sizes(2048, 32).layers(16).theta(5e5).open_pairing(TWO_CSMS),
    family("csm_depth_decoder_model").sizes(1024, 8).layers(4).length(33).theta(5e5).open_pairing(TWO_CSMS),
    family("cwm").head(Fixed(128)).layers(64).length(131_072).theta(1e6).preset(CWM),
    family("dbrx").head(AlwaysSplit).sizes(2048, 16).layers(24).keys(DBRX_KEYS).overlooked(&["attn_config.rope_theta"]),
    family("deepseek_ocr2_text idefics").head(AlwaysSplit),
    family("deepseek_v2").interleaved().latent(64)
        .cases(&[
            (Off("use_mla"), Depart(|row| row.half_split().plain_head())),
            (All(&[Is("qk_rope_head_dim", "0"), Off("use_mla")]), Accept),
        ]),
    family("deepseek_v3 kimi_k2").interleaved().latent(64).layers(61).length(4096).reads_rope_interleave(),
    family("deepseek_v32").interleaved().latent(64).layers(61).length(163_840).indexer(HalfSplit, Leading),
    family("deepseek_v4 deepseek_ref deepseek_v41_text").interleaved().head(Fixed(512)).layers(43).length(1_048_576)
        .trailing().channels(None).keys(&[("rotary_dim", "qk_rope_head_dim")]).partial(1.0)
        .pattern(DEEPSEEK_V4_PATTERN).layer_types(DEEPSEEK_V4).overlooked(&["rotary_dim"])
        .reminder(ROTATES_OUTPUT),
    family("dia_decoder").head(Fixed(128)).layers(18).length(3072),
    family("dia_encoder").head(Fixed(128)).layers(12).length(1024),
    family("diffllama").sizes(2048, 32).layers(16),
    family("diffusion_gemma_text gemma4_text").head(Fixed(256)).layers(30).length(131_072)
        .pattern(sliding_then_full(6).forces_last_full()).layer_types(GEMMA4).cases(GEMMA4_CASES),
    family("doge").sizes(1024, 8),
    family("dory").head(Fixed(256)).layers(36).length(8192).pattern(sliding_then_full(4))
        .layer_types(&[layer(FULL, 1e4).preset(r#"{"rope_theta": 1e7}"#), layer(SLIDING, 1e4)]),
    family("dots1").sizes(4608, 32).layers(62),
    family("dots3_note_audio_encoder").sizes(1280, 20).length(6000).partial(0.5),
    family("dots3_note_text").interleaved().latent(64).layers(46).length(524_288).plain_softmax()
        .pattern(DOTS3_PATTERN).layer_types(DOTS3),
    family("embedding_gemma2_text").head(Fixed(256)).layers(24).length(262_144)
        .pattern(sliding_then_full(6).key(WINDOW_PATTERN).forces_last_full())
        .layer_types(&[layer(FULL, 1e6).own_head(OwnHead::Global), layer(SLIDING, 1e4).whole_head()]),
    family("emu3_text_model").length(9216).theta(1e6),
    family("ergo").interleaved().head(AlwaysSplit).sizes(8192, 64).layers(64).length(524_288)
        .pattern(sliding_then_full(4).key("global_attention_every_n_layers"))
        .layer_types(&[layer(SLIDING, 1e6).theta_key("rope_theta").takes_flat(), layer(FULL, 1e6).unrotated()]),
    family("ernie4_5").interleaved().head(FixedUnlessNull(128)).sizes(1024, 16).layers(18).length(131_072).theta(5e5),
    family("ernie4_5_moe").interleaved().sizes(2560, 20).layers(28).length(131_072).theta(5e5),
    family("esm nv_esm").head(AlwaysSplit).sizes(768, 12).layers(12).length(1026).switch(Switch::EmbeddingType("rotary"))
        .overlooked(&["rope_parameters"]),
    family("esmc").sizes(2560, 40).layers(80),
    family("eurobert").sizes(768, 12).layers(12).length(8192),
    family("evolla EvollaModel").length(8192).theta(5e5),
    family("exaone").length(4096).theta(5e5).keys(&[("num_hidden_layers", "num_layers")]),
    family("exaone4 exaone4_5_text exaone_moe").pattern(sliding_then_full(4).key(WINDOW_PATTERN))
        .rotated(SlidingIfWindowed),
    family("falcon").head(AlwaysSplit).sizes(4544, 71).switch(Switch::Flag { key: "alibi", on: false, default: false })
        .keys(&[("hidden_size", "n_embed")]),
    family("falcon_h1").length(8192),
    family("flex_olmo").length(4096).theta(5e5),
    family("flint").head(Fixed(128)).layers(49).length(262_144)
        .pattern(pattern(4, |place| full_if(place.index < 2 || place.phase() == 1 || place.is_last()))).rotated(Sliding),
    family("gemma").head(Fixed(256)).layers(28).length(8192),
    family("gemma2 t5_gemma_module vaultgemma").head(Fixed(256)).layers(26).length(8192),
    family("gemma3_text t5gemma2_decoder t5gemma2_text").head(Fixed(256)).layers(26).length(131_072)
        .pattern(sliding_then_full(6).key(WINDOW_PATTERN)).layer_types(GEMMA3).fills_entries(),
    family("gemma3n_text").head(Fixed(256)).layers(35).length(32768).pattern(sliding_then_full(5)).layer_types(GEMMA3)
        .fills_entries(),
    family("gemma4_unified_text").head(Fixed(256)).layers(30).length(262_144)
        .pattern(sliding_then_full(6).forces_last_full()).layer_types(GEMMA4).cases(GEMMA4_CASES),
    family("glm").interleaved().head(FixedUnlessNull(128)).layers(40).length(131_072).partial(0.5),
    family("glm4").interleaved().head(Fixed(128)).layers(40).length(131_072).partial(0.5),
    family("glm4_moe").sizes(4096, 96).layers(46).length(131_072).partial(0.5),
    family("glm4_moe_lite").interleaved().latent(64).layers(47).length(202_752).reads_rope_interleave()
        .keys(&[("qk_rope_head_dim", "head_dim")]),
    family("glm_moe_dsa").interleaved().latent(64).layers(78).length(202_752).indexer(Interleaved, Leading),
    family("glmasr_encoder").sizes(1280, 20).length(1500).partial(0.5),
    family("gpt_neox").head(AlwaysSplit).sizes(6144, 64).layers(44).partial(0.25).keys(NEOX_KEYS)
        .overlooked(COMMON_KEYS),
    family("gpt_neox_japanese").head(AlwaysSplit).sizes(2560, 32).partial(1.0).keys(NEOX_KEYS).overlooked(COMMON_KEYS),
    family("gpt_oss").head(Fixed(64)).layers(36).length(131_072).theta(1.5e5).preset(GPT_OSS),
    family("gradium_phonon_tts").interleaved().head(Fixed(64)).layers(6).length(8192),
    family("granite_docling_text").sizes(1024, 16).layers(28).length(32768),
    family("granite_swa").sizes(2560, 20).layers(24).length(8192).pattern(full_then_sliding(4))
        .rotated(ByLayerTheta { skips_every: None }).lists(&[("rope_theta", "layer_rope_theta")]),
    family("granitemoe_swa").pattern(full_then_sliding(4)).rotated(ByLayerTheta { skips_every: None })
        .lists(&[("rope_theta", "layer_rope_theta")]),
    family("granitemoehybrid").switch(Switch::EmbeddingType("rope")).keys(BLOCK_TYPES).pattern(pattern(1, |_| LINEAR)),
    family("gte").sizes(768, 12).layers(12).length(8192).theta(1.6e5),
    family("helium").interleaved().head(Fixed(128)).layers(24).length(4096).theta(1e5),
    family("higgs_audio_v2").head(FixedUnlessNull(128)).sizes(3072, 24).layers(28).preset(HIGGS),
    family("hrm_text").head(Fixed(128)).layers(128),
    family("hunyuan_v1_dense hunyuan_v1_moe").reads_alpha(),
    family("hy_v3").head(Fixed(128)).layers(80).length(131_072).theta(11_158_840.0),
    family("hy_v4").interleaved().latent(64).layers(34).length(262_144).indexer(Interleaved, Trailing),
    family("internlm3").head(FixedUnlessNull(128)).layers(48).length(32768),
    family("iquestcoder").head(FixedUnlessNull(128)).sizes(5120, 40).layers(80).length(131_072),
    family("jais2").sizes(3328, 26).length(8192),
    family("jetmoe").head(Fixed(128)).layers(12).length(4096).keys(&[("head_dim", "kv_channels")]),
    family("jina_embeddings_v3").sizes(1024, 16).layers(24).length(8194).theta(2e4),
    family("kolibri1").head(Fixed(128)).layers(50).length(262_144).pattern(sliding_then_full(5))
        .rotated(SlidingIfWindowed),
    family("kolibri1_1").head(Fixed(128)).layers(50).length(262_144)
        .pattern(pattern(5, |place| if place.ends_period() { INDEXED } else { SLIDING })).rotated(Sliding),
    family("kyutai_speech_to_text").sizes(2048, 32).layers(48).length(750),
    family("laguna").head(Fixed(128)).layers(40).length(131_072).partial(1.0).pattern(ALL_FULL)
        .layer_types(&[layer(FULL, 5e5).preset(r#"{"partial_rotary_factor": 0.5}"#), layer(SLIDING, 1e4).preset(r#"{"partial_rotary_factor": 1}"#)]),
    family("lara_mini").head(Fixed(128)).layers(34).length(131_072)
        .pattern(pattern(5, |place| [LINEAR, SLIDING, LINEAR, FULL, SLIDING][place.phase()])).rotated(Sliding),
    family("lasr_encoder").sizes(512, 8).layers(17).length(10000),
    family("lfm2").sizes(2560, 32).length(128_000).theta(1e6).rotated(Listed("full_attn_idxs", None)),
    family("lfm2_moe").sizes(2048, 32).length(128_000).theta(1e6).rotated(Listed("full_attn_idxs", None)),
    family("lfm3").head(Fixed(128)).layers(24).length(128_000).pattern(LFM3_PATTERN).layer_types(LFM3),
    family("liquid_codec_decoder").head(Fixed(64)).layers(8).length(131_072)
        .pattern(pattern(2, |place| between_convolutions(place, SLIDING)))
        .layer_types(&[layer(SLIDING, 1e6).takes_flat()]),
    family("liquid_codec_encoder").head(Fixed(64)).layers(8).length(131_072)
        .pattern(pattern(2, |place| between_convolutions(place, FULL))).layer_types(&[layer(FULL, 1e6).takes_flat()]),
    // nanotron's converter leaves its own keys in the file, though it reorders the weights.
    family("llama llama_bidirec").cases(&[(All(&[Has("rope_interleaved"), Has("is_llama_config")]), Accept)]),
    family("llama4_text").interleaved().head(Fixed(128)).layers(48).length(131_072).theta(5e5).rotated(ByNoRopeLayers)
        .scale(ScaleRule::Temperature).cases(&[(Is("nope_layer_interval", "4"), Accept)]),
    family("longcat_flash").interleaved().latent(64).layers(56).length(131_072).theta(1e7)
        .computed("num_hidden_layers", "num_layers", |pairs| 2.0 * pairs),
    family("mellum").head(Fixed(128)).layers(28).length(131_072).pattern(ALL_FULL)
        .layer_types(&[layer(FULL, 5e5), layer(SLIDING, 1e4)]),
    family("mimi mimi_decoder mimi_encoder").sizes(512, 8).layers(8).length(8000),
    family("mimo_v2_flash").head(Fixed(192)).layers(48).length(131_072).partial(0.334)
        .pattern(pattern(6, |place| full_if(place.index == 0 || place.ends_period()))
            .older_list("hybrid_layer_pattern", [FULL, SLIDING])).layer_types(MIMO_V2)
        .overlooked(&["partial_rotary_factor"]),
    family("minicpm3").latent(32).layers(62).length(32768),
    family("minicpm5_moe").head(FixedUnlessNull(128)).sizes(2048, 32).layers(28).length(524_288).theta(5e6),
    family("minimax").length(131_072).theta(1e6).pattern(pattern(2, |place| [FULL, LINEAR][place.phase()])),
    family("minimax_m2").head(Fixed(128)).layers(62).length(196_608).theta(5e6).partial(1.0).channels(None),
    family("minimax_m3_vl_text minimax_m3").head(Fixed(128)).layers(60).length(524_288).theta(5e6).partial(1.0)
        .cases(&[(Is("rotary_dim", "64"), Accept)]),
    family("ministral mistral bidir_mistral llava_mistral voxtral_realtime_text").length(131_072),
    family("ministral3").head(Fixed(128)).layers(34).length(262_144).preset(MINISTRAL3),
    family("mistral4").interleaved().latent(64).layers(36).length(1_048_576).preset(MISTRAL4).reads_rope_interleave()
        .disputed_softmax(),
    family("mistral_large4_text").interleaved().latent(64).layers(72).length(1_048_576).preset(MISTRAL_LARGE4)
        .rotated(ByNoRopeLayers).learned_alpha().indexer(Interleaved, Leading),
    family("mixtral").length(131_072).theta(1e6),
    family("mllama_text_model").head(AlwaysSplit).layers(40).length(131_072).theta(5e5)
        .rotated(Unlisted("cross_attention_layers", &[3, 8, 13, 18, 23, 28, 33, 38])),
    family("modernbert modernbert-decoder").head(AlwaysSplit).sizes(768, 12).layers(22).length(8192)
        .pattern(full_then_sliding(3).key("global_attn_every_n_layers")).layer_types(MODERNBERT).fills_entries()
        .cases(&[(Is("position_embedding_type", "absolute"), Accept)]),
    family("molmo2_text").head(Fixed(128)).layers(36).length(36864).scales_listed_layers(),
    family("molmo3_text").head(Fixed(128)).layers(36).length(16384).theta(5e6),
    family("moonshine").interleaved().sizes(288, 8).layers(6).length(512).partial(0.9)
        .keys(&[("num_attention_heads", "decoder_num_attention_heads"), ("num_hidden_layers", "decoder_num_hidden_layers")]),
    family("moonshine_streaming").interleaved().sizes(320, 8).layers(6).length(4096).partial(1.0)
        .preset(r#"{"rope_theta": 1e4, "partial_rotary_factor": 0.8}"#),
    family("moshi").length(3000),
    family("muse_glimmer_assistant").head(Fixed(128)).layers(5).length(131_072).theta(5e5),
    family("muse_glimmer_text").head(Fixed(128)).layers(52).length(131_072)
        .rotated(ByLayerTheta { skips_every: Some(4) }),
    family("muse_spark_text").head(Fixed(64)).layers(62).length(1_048_576).preset(r#"{"rope_theta": 5e5}"#)
        .rotated(ByLayerTheta { skips_every: Some(4) }),
    family("nanochat").sizes(768, 6).layers(12).clockwise(),
    family("nemotron").sizes(6144, 48).length(4096).partial(0.5),
    family("nemotron3_5_transcribe_asr_audio").sizes(1280, 10).length(5000).partial(1.0).preset(FIXED_HALF),
    family("nemotron3_5_transcribe_word_timestamp").sizes(1280, 16).layers(2).length(5000).partial(1.0).preset(FIXED_HALF),
    family("nemotron3_diarization_audio").sizes(512, 8).layers(31).length(5000).partial(1.0),
    family("nomic_bert").sizes(768, 12).layers(12).theta(1e3).keys(NOMIC_KEYS).overlooked(NOMIC_OVERLOOKED)
        .interleaved_if("rotary_emb_interleaved").dynamic_starts_at_trained_len()
        .cases(&[
            (Has("rotary_emb_scale_base"), Refuse("that is xPos, which scales q and k by their positions")),
            (Has("img_size"), Refuse("that is Nomic's vision model, whose RoPE this crate lacks")),
            (Has("rotary_scaling_factor"), Scale(r#"{"rope_type": "dynamic", "original_max_position_embeddings": 2048}"#)),
        ]),
    family("olmo3").pattern(sliding_then_full(4)).layer_types(OLMO3).fills_entries(),
    family("olmo_hybrid").sizes(3840, 30).length(65536)
        .pattern(pattern(4, |place| if place.ends_period() || (place.count < 4 && place.is_last()) { FULL } else { LINEAR }))
        .switch(Switch::NullTheta),
    family("olmoe").sizes(2048, 16).layers(16).length(4096),
    family("openai_privacy_filter").interleaved().head(Fixed(64)).layers(8).length(131_072).theta(1.5e5)
        .preset(GPT_OSS),
    family("param2moe").head(Fixed(64)).layers(21).length(32768).theta(5e5).partial(1.0),
    family("pe_audio_encoder pe_audio_video_encoder pe_video_encoder").interleaved().head(Fixed(128)).layers(6)
        .length(10000).theta(2e4),
    family("persimmon").head(AlwaysSplit).sizes(4096, 64).layers(36).length(16384).partial(0.5)
        .cases(&[(Is("model_type", "fuyu"), Change(|row| row.overlooked(&["rope_parameters", "partial_rotary_factor"])))]),
    family("phi").sizes(2048, 32).layers(24).partial(0.5),
    family("phi3 phi4").sizes(3072, 32).length(4096).partial(1.0).trained_length(4096).type_names(YARN_IS_LONGROPE)
        .only_types(&["default", "longrope"]),
    family("phi4_multimodal").sizes(3072, 32).length(131_072).partial(1.0).trained_length(4096).type_names(YARN_IS_LONGROPE)
        .only_types(&["default", "longrope"]),
    family("phimoe").length(131_072).theta(1e6).reads_mscales(),
    family("pocket_tts").head(Fixed(64)).layers(6).length(8192),
    family("pocket_tts_audio_tokenizer pocket_tts_audio_tokenizer_decoder pocket_tts_audio_tokenizer_encoder")
        .sizes(512, 8).layers(2).length(8000),
    family("qwen2").length(32768),
    family("qwen2_moe").sizes(2048, 16).layers(24).length(32768),
    family("qwen3 acestep bidirectional_pplx_qwen3").head(Fixed(128)).length(32768),
    family("qwen3_moe").sizes(2048, 32).layers(24).length(32768),
    family("qwen3_next").head(Fixed(256)).layers(48).length(32768).partial(0.25).pattern(QWEN3_NEXT_PATTERN),
    family("qwen3_omni_moe_talker_code_predictor").head(Fixed(128)).layers(5).length(32768),
    family("recurrent_gemma").sizes(2560, 10).layers(26).no_length().partial(0.5).only_types(&["default"])
        .rotated(ByBlockTypes).keys(&[("block_types", "block_types"), ("block_types", "_block_types")]),
    family("roformer").interleaved().head(AlwaysSplit).sizes(768, 12).layers(12).length(1536).overlooked(FIXED_BASE)
        .cases(&[(On("rotary_value"), Change(|row| row.reminder(ROTATES_V)))]),
    family("sarvam_mla").interleaved().latent(64).length(4096).reads_rope_interleave(),
    family("sarvam_moe").head(Fixed(64)).layers(19).length(131_072).theta(8e6).partial(1.0),
    family("seed_oss").head(FixedUnlessNull(128)).sizes(4096, 80).layers(64).length(524_288),
    family("smollm3").sizes(2048, 16).layers(36).length(32768).theta(2e6).rotated(ByNoRopeLayers),
    family("solar_open").head(Fixed(128)).layers(48).length(131_072).theta(1e6),
    family("stablelm").head(AlwaysSplit).sizes(2560, 32).length(4096).partial(0.25),
    family("starcoder2").sizes(3072, 24).layers(30).length(4096),
    family("step3p5").head(Fixed(128)).layers(45).length(128_000).partial(1.0).pattern(ALL_FULL.allows_extra_layers())
        .layer_types(STEP3).fills_entries().entries_stand_alone()
        .rotated(Flagged("use_rope_layers"))
        .cases(&[
            (All(&[Lacks("rope_theta"), Lacks("rope_parameters.rope_theta"), Lacks("rope_parameters.full_attention"),
                Lacks("rope_parameters.sliding_attention")]), Refuse("the published models have other bases, fractions \
                and scaling than the defaults, so read the config.json that comes with the weights")),
            (All(&[Has("yarn_only_types"), Has("rope_scaling"), Holds("yarn_only_types", SLIDING)]), Refuse(SCALED_TYPES)),
            (All(&[Has("yarn_only_types"), Has("rope_scaling"), Not(&Holds("yarn_only_types", FULL))]), Refuse(SCALED_TYPES)),
            (Has("yarn_only_types"), Accept),
        ])
        .lists(&[("rope_theta", "rope_theta"), ("partial_rotary_factor", "partial_rotary_factors")]),
    family("timesfm2_5").head(Fixed(80)).layers(20).length(16384),
    family("ultrabert").length(32768).pattern(sliding_then_full(3).older_list("attention_windows", [FULL, SLIDING]))
        .layer_types(&[layer(FULL, 1e4).preset(r#"{"rope_theta": 2.56e6}"#), layer(SLIDING, 1e4)])
        .lists(&[("rope_theta", "rope_theta")]),
    family("unlimited_ocr_text").head(AlwaysSplit).sizes(1280, 10).layers(12).length(32768),
    family("voxtral_realtime_encoder").head(Fixed(64)).length(1500)
        .keys(&[("hidden_size", "d_model"), ("num_attention_heads", "encoder_attention_heads"), ("num_hidden_layers", "encoder_layers")]),
    family("youtu").interleaved().latent(64).length(131_072).reads_rope_interleave(),
    family("zamba2").head(Doubled).sizes(2560, 32).layers(54).length(4096)
        .switch(Switch::Flag { key: "use_mem_rope", on: true, default: false }).long_context("use_long_context", 16384)
        .cases(&[(Has("kv_channels"), Accept)]).rotated(Listed("hybrid_layer_ids", Some(&[6, 12, 18, 24, 30, 36, 42, 47, 51])))
        .keys(&[("head_dim", "attention_head_dim"), ("layer_types", "layers_block_type")]),
    family("zaya").head(Fixed(128)).layers(40).length(131_072).partial(1.0).pattern(pattern(1, |_| "hybrid"))
        .layer_types(&[layer("hybrid", 5e6).preset(HALF), layer("hybrid_sliding", 1e4).preset(HALF)]),
];
