//! Composite models, and where each keeps its towers.

use super::numbering::decoders::*;
use super::numbering::{Ids, Rule};
use crate::convention::Tower;

/// Where a composite model that is not in the table may keep its text tower.
pub const TEXT_KEYS: &[&str] = &[
    "text_config",
    "llm_config",
    "language_config",
    "transformer_layer_config",
];

#[derive(Clone, Copy, Debug)]
pub struct Container {
    /// The model types that share the row, separated by spaces.
    pub names: &'static str,
    pub text: Option<Part>,
    /// Where the files of the model's own code keep the text tower instead.
    pub original_text: Option<Part>,
    pub vision: Option<Part>,
    /// How a prompt is numbered, if not as the text tower's row has it.
    pub ids: Option<Ids>,
    /// Whether its rope keys describe a rotation of its own, and not that of the text tower.
    pub has_own_rope: bool,
}

/// A tower's sub-config, which may be another container.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    pub key: &'static str,
    /// `None` if the sub-config has to tell.
    pub model_type: Option<&'static str>,
    /// Whether a `model_type` in the sub-config outranks that one.
    pub is_open: bool,
    /// The sub-config of a file that has none, as JSON.
    pub defaults: &'static str,
    /// Whether those defaults also fill the gaps of a sub-config that is there.
    pub always_inherits: bool,
    /// Whether transformers looks for its keys in the enclosing config when it is missing.
    pub may_be_flat: bool,
    /// Whether a file without it is a model without that tower, as there is no default one.
    pub is_required: bool,
}

const fn container(names: &'static str) -> Container {
    Container {
        names,
        text: None,
        original_text: None,
        vision: None,
        ids: None,
        has_own_rope: false,
    }
}

#[rustfmt::skip]
impl Container {
    /// Has this text tower, by default at `text_config`.
    pub const fn text(self, part: Part) -> Self { Self { text: Some(part.or_at("text_config")), ..self } }
    /// Has this vision tower, by default at `vision_config`.
    pub const fn vision(self, part: Part) -> Self { Self { vision: Some(part.or_at("vision_config")), ..self } }
    /// Has its text tower here in the files of its own code.
    pub const fn original_text(self, part: Part) -> Self { Self { original_text: Some(part), ..self } }
    /// Numbers a prompt by this rule.
    pub const fn ids(self, rule: &'static Rule) -> Self { Self { ids: Some(Ids::Rule(rule)), ..self } }
    /// Has rope keys for a rotation of its own.
    pub const fn own_rope(self) -> Self { Self { has_own_rope: true, ..self } }
    /// Has no rule for ids, for this reason.
    pub const fn no_ids(self, reason: &'static str) -> Self { Self { ids: Some(Ids::Refused(reason)), ..self } }
}

impl Container {
    /// Where a tower is in a file that has these keys.
    pub fn part(&self, tower: Tower, has: impl Fn(&str) -> bool) -> Option<Part> {
        match tower {
            Tower::Vision => self.vision,
            Tower::Text => {
                let mut places = self.text.into_iter().chain(self.original_text);
                places.find(|part| has(part.key)).or(self.text)
            }
        }
    }
}

/// A tower that is always of this type.
const fn own(model_type: &'static str) -> Part {
    Part {
        key: "",
        model_type: Some(model_type),
        is_open: false,
        defaults: "{}",
        always_inherits: false,
        may_be_flat: false,
        is_required: false,
    }
}

/// A tower that is of this type unless it names another.
const fn any(model_type: &'static str) -> Part {
    Part {
        is_open: true,
        ..own(model_type)
    }
}

/// A tower that has to be at this key, and has no usual type.
const fn typed_at(key: &'static str) -> Part {
    Part {
        model_type: None,
        ..any("").at(key).required()
    }
}

#[rustfmt::skip]
impl Part {
    /// Is under this key.
    pub const fn at(self, key: &'static str) -> Self { Self { key, ..self } }
    /// Has this config in a file that lacks it.
    pub const fn when_absent(self, json: &'static str) -> Self { Self { defaults: json, ..self } }
    /// The same, and it also fills the gaps of one that is there.
    pub const fn defaults(self, json: &'static str) -> Self { Self { defaults: json, always_inherits: true, ..self } }
    /// May have its keys in the enclosing config.
    pub const fn may_be_flat(self) -> Self { Self { may_be_flat: true, ..self } }
    /// Has no default, so a file without it lacks the tower.
    pub const fn required(self) -> Self { Self { is_required: true, ..self } }
}

impl Part {
    const fn or_at(self, key: &'static str) -> Self {
        if self.key.is_empty() {
            self.at(key)
        } else {
            self
        }
    }
}

#[rustfmt::skip]
pub static CONTAINERS: &[Container] = &[
    container("andesvl-aimv2-qwen3").text(any("qwen3").required()),
    container("apertus1p5").text(own("apertus1p5_text")),
    container("aria").text(own("aria_text")),
    container("audioflamingo3 internvl llava_onevision ovis2 qwen2_audio").text(any("qwen2")),
    container("aya_vision cohere2_vision").text(any("cohere2")),
    container("bailingmm").text(any("bailing_moe").at("llm_config").required()),
    container("chmv2").vision(any("dinov3_vit").at("backbone_config")
        .when_absent(r#"{"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 24, "num_register_tokens": 4}"#)),
    container("clvp").text(own("clvp_encoder")),
    container("cohere_asr_v2").text(own("cohere_asr_v2_decoder").at("decoder_config")),
    container("cohere_compass").text(own("cohere_compass_text")).vision(own("cohere_compass_vision"))
        .ids(&COHERE_COMPASS),
    container("colmodernvbert").text(any("modernvbert").at("vlm_config")),
    container("colpali").text(any("paligemma").at("vlm_config")),
    container("colqwen2").text(any("qwen2_vl").at("vlm_config")).vision(any("qwen2_vl").at("vlm_config"))
        .no_ids("transformers numbers its images as text, though the Qwen2-VL inside it does not"),
    container("cosmos3_edge").text(own("cosmos3_edge_text")).ids(&COSMOS3_EDGE),
    container("cosmos3_omni").text(any("qwen3_vl_text")).vision(own("qwen3_vl_vision")).ids(&QWEN3_VL),
    container("deepseek_ocr2").text(own("deepseek_ocr2_text")),
    container("deepseek_v41").text(own("deepseek_v41_text").may_be_flat()),
    container("deepseek_vl deepseek_vl_hybrid idefics3 janus llava llava_next llava_next_video perception_lm \
        smolvlm video_llava vipllava").text(any("llama")),
    container("deepseek_vl_v2 DeepseekOCR").text(any("deepseek_v2").at("language_config").required()),
    container("dia").text(own("dia_decoder").at("decoder_config")),
    container("diffusion_gemma").text(own("diffusion_gemma_text")).vision(any("gemma4_vision")),
    container("dots3_note").text(own("dots3_note_text").may_be_flat()).vision(own("dots3_note_vision_encoder")),
    container("embedding_gemma2").text(own("embedding_gemma2_text")).vision(any("gemma4_vision").required()),
    container("emu3").text(own("emu3_text_model")),
    container("ernie4_5_vl_moe").text(own("ernie4_5_vl_moe_text")).vision(own("ernie4_5_vl_moe_vision")).ids(&ERNIE_VL),
    container("exaone4_5").text(any("exaone4")).vision(own("exaone4_5_vision")),
    container("fast_vlm").text(any("qwen2")
        .when_absent(r#"{"hidden_size": 3584, "num_attention_heads": 28, "num_hidden_layers": 28}"#)),
    container("fish_qwen3_omni").text(any("fish_qwen3").required()),
    container("fun_asr_nano").text(any("qwen3")
        .when_absent(r#"{"hidden_size": 1024, "num_attention_heads": 16, "max_position_embeddings": 40960, "num_hidden_layers": 28}"#)),
    container("fuyu").text(any("persimmon").may_be_flat()),
    container("gemma3").text(own("gemma3_text")),
    container("gemma3n").text(own("gemma3n_text")),
    container("gemma4").text(own("gemma4_text")).vision(own("gemma4_vision").required()),
    container("gemma4_assistant").text(any("gemma4_text")),
    container("gemma4_unified").text(own("gemma4_unified_text")),
    container("gemma4_unified_assistant").text(any("gemma4_unified_text")),
    container("glm46v glmga").text(any("glm4v_text")).vision(any("glm4v_vision")).ids(&GLM46V),
    container("glm4v").text(own("glm4v_text")).vision(own("glm4v_vision")).ids(&GLM4V),
    container("glm4v_moe").text(own("glm4v_moe_text")).vision(own("glm4v_moe_vision")).ids(&GLM4V_MOE),
    container("glm5_next").text(own("glm5_next_text")).vision(own("glm5_next_vision")),
    container("glm_image").text(own("glm_image_text")),
    container("glm_ocr").text(own("glm_ocr_text")).vision(own("glm_ocr_vision")).ids(&GLM_OCR),
    container("glmasr").text(any("llama")
        .defaults(r#"{"hidden_size": 2048, "num_attention_heads": 16, "max_position_embeddings": 8192, "num_hidden_layers": 28}"#)),
    container("got_ocr2 pp_chart2table").text(any("qwen2")
        .when_absent(r#"{"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 24, "rope_theta": 1e6}"#)),
    container("granite4_vision").text(own("granite4_vision_text")),
    container("granite_docling").text(own("granite_docling_text")),
    container("granite_speech granite_speech_plus").text(any("granite")),
    container("hy_v4_vl").text(own("hy_v4_vl_text")).ids(&HY_V4_VL),
    container("hyperclovax_vision_v2").text(any("hyperclovax")).vision(own("qwen2_5_vl_vision")),
    container("idefics2").text(any("mistral")
        .when_absent(r#"{"max_position_embeddings": 32768}"#)),
    container("inkling2").vision(own("inkling2_vision")),
    container("inkling2_loop").vision(any("inkling2_vision")),
    container("internvl_chat").text(typed_at("llm_config")),
    container("jev minicpm_ocr minicpmv4_6").text(any("qwen3_5_text")).ids(&ALL_AS_TEXT),
    container("kimi_k25").text(any("deepseek_v3")).vision(own("kimi_k25_vision")),
    container("kimi_k3").text(any("kimi_linear")),
    container("kimi_vl").text(any("deepseek_v3").required()).vision(any("moonvit").required()),
    container("kugelaudio").text(any("qwen2").at("decoder_config").required()),
    container("lfm2_vl").text(any("lfm2")),
    container("lfm3_vl").text(any("lfm3")).vision(own("lfm3_vl_vision")),
    container("lighton_ocr").text(any("qwen3")
        .when_absent(r#"{"hidden_size": 1024, "num_attention_heads": 16, "max_position_embeddings": 40960, "num_hidden_layers": 28, "rope_theta": 1e6}"#))
        .vision(any("pixtral")
        .when_absent(r#"{"head_dim": 64, "patch_size": 14}"#)),
    container("llama4").text(own("llama4_text")).vision(own("llama4_vision_model")),
    container("llava_llama").text(any("llama").at("llm_cfg").required()),
    container("llava_onevision1_5").text(any("qwen3")).vision(own("llava_onevision1_5_vision")),
    container("locateanything").text(any("qwen2").required()).vision(typed_at("vision_config")),
    container("minicpmv4_7").text(any("qwen3_5_text")).no_ids("it lays the slices of an image out on one canvas"),
    container("minimax_m3_vl").text(own("minimax_m3_vl_text")).vision(own("minimax_m3_vl_vision")),
    container("mistral3").text(any("mistral")
        .when_absent(r#"{"hidden_size": 5120, "head_dim": 128, "num_hidden_layers": 40, "rope_theta": 1e9}"#))
        .vision(any("pixtral")
        .when_absent(r#"{"head_dim": 64, "patch_size": 14}"#)),
    container("mistral_large4").text(own("mistral_large4_text")).vision(any("pixtral")
        .when_absent(r#"{"hidden_size": 2048, "num_hidden_layers": 30, "patch_size": 14}"#)),
    container("mllama").text(own("mllama_text_model")),
    container("modernvbert").text(any("modernbert")),
    container("molmo2").text(own("molmo2_text")),
    container("molmo3").text(own("molmo3_text")),
    container("moondream1").text(any("phi")).original_text(any("phi-msft").at("phi_config")
        .defaults(r#"{"hidden_size": 2048, "num_attention_heads": 32, "max_position_embeddings": 2048, "num_hidden_layers": 24}"#)),
    container("moss_transcribe_diarize").text(any("qwen3")
        .when_absent(r#"{"hidden_size": 1024, "num_attention_heads": 16, "max_position_embeddings": 131072, "num_hidden_layers": 28, "rope_theta": 1e6}"#)),
    container("multi_modality").text(any("llama").at("language_config").required()),
    container("muse_glimmer").text(own("muse_glimmer_text")).vision(own("muse_glimmer_vision")),
    container("muse_spark").text(own("muse_spark_text")).vision(own("muse_spark_vision")),
    container("musicflamingo").text(any("qwen2")).own_rope(),
    container("nvembed").text(any("bidir_mistral").required()),
    container("omniasr").text(any("llama")
        .when_absent(r#"{"num_attention_heads": 8, "max_position_embeddings": 8192, "num_hidden_layers": 12}"#)),
    container("openvla").text(typed_at("text_config")),
    container("ovis2_5").text(any("qwen3")).original_text(any("qwen3").at("llm_config"))
        .vision(own("ovis2_5_vision")),
    container("paddleocr_vl").text(own("paddleocr_vl_text").may_be_flat()).vision(own("paddleocr_vl_vision"))
        .ids(&PADDLEOCR_VL),
    container("paligemma").text(any("gemma")
        .when_absent(r#"{"hidden_size": 2048, "num_attention_heads": 8, "num_hidden_layers": 18}"#)).ids(&PALIGEMMA),
    container("pe_audio pe_audio_video pe_video").text(any("modernbert")
        .defaults(r#"{"hidden_size": 1024, "num_attention_heads": 16, "num_hidden_layers": 22}"#)),
    container("qianfan_ocr").text(any("qwen3")),
    container("qwen2_5_omni").text(own("qwen2_5_omni_thinker").at("thinker_config"))
        .vision(own("qwen2_5_omni_thinker").at("thinker_config")),
    container("qwen2_5_omni_thinker").text(own("qwen2_5_omni_text")).vision(own("qwen2_5_omni_vision_encoder"))
        .ids(&QWEN2_5_OMNI),
    container("qwen2_5_vl").text(own("qwen2_5_vl_text").may_be_flat()).vision(own("qwen2_5_vl_vision"))
        .ids(&QWEN2_5_VL),
    container("qwen2_vl").text(own("qwen2_vl_text").may_be_flat()).vision(own("qwen2_vl_vision")).ids(&QWEN2_VL),
    container("qwen3_5").text(own("qwen3_5_text")).vision(own("qwen3_5_vision")).ids(&QWEN3_5),
    container("qwen3_5_moe").text(own("qwen3_5_moe_text")).vision(own("qwen3_5_moe_vision")).ids(&QWEN3_5),
    container("qwen3_asr").text(any("qwen3")
        .when_absent(r#"{"hidden_size": 2048, "num_attention_heads": 16, "max_position_embeddings": 65536, "num_hidden_layers": 28}"#))
        .original_text(own("qwen3_asr_thinker").at("thinker_config")),
    container("qwen3_asr_thinker").text(own("qwen3_asr_text").required()),
    container("qwen3_omni_moe").text(own("qwen3_omni_moe_thinker").at("thinker_config"))
        .vision(own("qwen3_omni_moe_thinker").at("thinker_config")),
    container("qwen3_omni_moe_thinker").text(own("qwen3_omni_moe_text")).vision(own("qwen3_omni_moe_vision_encoder"))
        .ids(&QWEN3_OMNI),
    container("qwen3_tts").text(own("qwen3_tts_talker").at("talker_config").required()),
    container("qwen3_vl").text(own("qwen3_vl_text")).vision(own("qwen3_vl_vision")).ids(&QWEN3_VL),
    container("qwen3_vl_moe").text(own("qwen3_vl_moe_text")).vision(own("qwen3_vl_moe_vision")).ids(&QWEN3_VL),
    container("qwen4").text(own("qwen4_text")).vision(own("qwen4_vision")).ids(&QWEN3_5),
    container("qwen4_exp").text(own("qwen4_exp_text")).vision(own("qwen4_exp_vision")).ids(&QWEN3_5),
    container("qwen4_moe").text(own("qwen4_moe_text")).vision(own("qwen4_moe_vision")).ids(&QWEN3_5),
    container("sam3").vision(own("sam3_vision_model")),
    container("sam3_lite_text sam3_tracker").vision(any("sam3_vision_model")),
    container("sam3_vision_model").vision(any("sam3_vit_model").at("backbone_config")),
    container("shieldgemma2").text(any("gemma3_text")),
    container("step3p7").text(own("step3p5")).vision(own("step3p5_vision")),
    container("t5gemma").text(own("t5_gemma_module").at("decoder")),
    container("t5gemma2").text(own("t5gemma2_decoder").at("decoder")),
    container("t5gemma2_encoder").text(own("t5gemma2_text")),
    container("ultravbert").text(any("ultrabert")),
    container("unlimited_ocr").text(own("unlimited_ocr_text")),
    container("vibevoice vibevoice_asr").text(any("qwen2")).original_text(any("qwen2").at("decoder_config")),
    container("video_llama_3").text(any("qwen2")).vision(own("video_llama_3_vision")),
    container("voxcpm voxcpm2").text(own("voxcpm_lm").at("lm_config").required()),
    container("voxtral").text(any("llama")
        .defaults(r#"{"hidden_size": 3072, "head_dim": 128, "max_position_embeddings": 131072, "num_hidden_layers": 30, "rope_theta": 1e8}"#)),
    container("voxtral_realtime").text(any("voxtral_realtime_text")
        .defaults(r#"{"hidden_size": 3072, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 131072, "num_hidden_layers": 26, "rope_theta": 1e6}"#)),
];
