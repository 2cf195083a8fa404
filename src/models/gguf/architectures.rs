//! Every `general.architecture` of llama.cpp at commit f5e6915c, the further names that Ollama and
//! Microsoft publish files under, and how each rotates.

use super::row::Factors::{AllLayers, GlobalLayers, RequiredInGlobalLayers};
use super::row::SlidingBase::{Global, Own, OwnOrDefault, OwnOrGlobal};
use super::row::SlidingScaling::{Plain, Scaled, Unscaled};
use super::row::When::{NotCompressed, UnlessWindowIsZero, WithLayers, WithWindow};
use super::row::{Architecture, Scaling, Sections, Sliding, Spellings, Unrotated, Width};
use crate::models::shared::{BEAM_SCALE, ROTATES_OUTPUT};
use crate::query_scale::Growth;
use crate::{MropeLayout, Pairing};

const HALF: Architecture = Architecture::HALF;
const INTERLEAVED: Architecture = Architecture::INTERLEAVED;
const LLAMA: Architecture = INTERLEAVED.factors(AllLayers);
const LATENT: Architecture = INTERLEAVED.width(Width::Latent);
const CYCLIC: Architecture = HALF
    .sections(Sections::Required(MropeLayout::Cyclic))
    .spellings(SECTIONS);
const CONTIGUOUS: Architecture = CYCLIC.sections(Sections::Required(MropeLayout::Contiguous));
const GEMMA4: Architecture = HALF
    .sliding(FLAGS.turns(OwnOrDefault, Unscaled))
    .factors(RequiredInGlobalLayers);

const BETA_FAST: (&str, &str) = ("rope.scaling.yarn_beta_fast", "rope.scaling.beta_fast");
const BETA_SLOW: (&str, &str) = ("rope.scaling.yarn_beta_slow", "rope.scaling.beta_slow");
#[rustfmt::skip]
const GEMMA3: Spellings = &[BETA_FAST, BETA_SLOW, ("rope.freq_base", "rope.global.freq_base"),
    ("rope.freq_base_swa", "rope.local.freq_base"), ("rope.freq_base_swa", "rope.freq_base_local")];
#[rustfmt::skip]
const LAGUNA: Spellings = &[BETA_FAST, BETA_SLOW, ("rope.freq_base_swa", "rope.swa.freq_base"),
    ("rope.dimension_count_swa", "rope.swa.dimension_count"), ("rope.partial_rotary_factor_swa", "rope.swa.partial_rotary_factor")];
#[rustfmt::skip]
const MISTRAL3: Spellings = &[BETA_FAST, BETA_SLOW, ("rope.scaling.yarn_log_multiplier", "rope.scaling.mscale_all_dim"),
    ("attention.temperature_scale", "rope.scaling_beta")];
#[rustfmt::skip]
const SECTIONS: Spellings = &[("rope.dimension_sections", "rope.mrope_section"), ("rope.dimension_sections", "mrope_sections")];

const FLAGS: Sliding = Sliding::FLAGS;
const GLOBAL: &[Unrotated] = &[Unrotated::Global];
const LINEAR_ATTENTION: &[Unrotated] = &[Unrotated::Recurrent(Some(4))];

/// A draft model is built like its target: DeepSeek V4, Mistral Large 4, or any other.
#[rustfmt::skip]
const DFLASH: Architecture = HALF.factors(AllLayers).sections(Sections::TimeOnly).unrotated(BY_PATTERN).variants(&[
    (&["hyper_connection.count"], INTERLEAVED.scaling(Scaling::Never).width(Width::Trailing).reminder(ROTATES_OUTPUT)),
    (&["attention.kv_lora_rank", "rope.dimension_count"], MISTRAL_LARGE4),
    (&["attention.kv_lora_rank"], MISTRAL_LARGE4.width(Width::Leading)),
]);
const BY_PATTERN: &[Unrotated] = &[Unrotated::ByPattern];
const MISTRAL_LARGE4: Architecture = LATENT
    .factors(AllLayers)
    .scaling(Scaling::MistralLarge)
    .unrotated(BY_PATTERN);

pub const NO_ROPE: &str = "has no RoPE";

const fn period(period: usize) -> Sliding {
    Sliding::period(period)
}

/// Each row has the names that share it.
#[rustfmt::skip]
const ROTATED: &[(&str, Architecture)] = &[
    // Every layer rotates alike.
    ("bailingmoe2 bitnet bitnet-25 bitnet-b1.58 codeshell dbrx dots1 dream eurobert falcon-h1 \
      grovemoe hrm_text hunyuan-moe hy_v3 jais2 jina-bert-v3 llada-moe minimax-m2 minimax-m3 nemotron \
      nomic-bert nomic-bert-moe olmoe openelm pangu-embedded qwen qwen2 qwen2moe qwen3 qwen3moe rnd1 \
      seed_oss starcoder2 talkie vllm-decision2 zaya1", HALF),
    ("falcon gemma gptneox orion phi2 plamo stablelm", HALF.loses_base()),
    ("arctic bailingmoe chameleon command-r deepseek ernie4_5 ernie4_5-moe internlm2 llada \
      maincoder moshi neo-bert olmo pockettts tiny-voca xverse", INTERLEAVED),
    ("arcee eagle3 granitemoe llama llama-embed minicpm nanbeige", LLAMA),
    ("apertus exaone phi3", HALF.factors(AllLayers)),
    ("phimoe", HALF.factors(AllLayers).loses_mscales()),
    ("mistral3", LLAMA.scaling(Scaling::Mistral).spellings(MISTRAL3)),
    ("chatglm", INTERLEAVED.scaling(Scaling::ChatGlm)),
    ("grok", HALF.scaling(Scaling::Grok)),
    ("k2-horizon", HALF.scaling(Scaling::Betas)),
    ("hunyuan-dense", HALF.scaling(Scaling::Alpha)),
    ("cogvlm", HALF.scaling(Scaling::NorBase)),
    ("deepseek2-ocr deepseekocr", HALF.scaling(Scaling::Never).width(Width::WholeHead)),

    // Latent attention.
    ("hy_v4 plm", LATENT),
    ("deepseek2 glm4moelite", LATENT.scaling(Scaling::DeepSeek2)),
    ("deepseek32", LATENT.scaling(Scaling::DeepSeek).indexer(Pairing::HalfSplit)),
    ("xing4_0", LATENT.scaling(Scaling::DeepSeek)),
    ("mistral4", LATENT.scaling(Scaling::Mistral4)),
    ("glm-dsa", LATENT.scaling(Scaling::Glm).indexer(Pairing::Interleaved)),
    ("minicpm3", HALF.width(Width::Latent).factors(AllLayers).loses_base()),
    ("mistral-large4", MISTRAL_LARGE4),
    ("bailingmoe3", LATENT.sections(Sections::Optional).unrotated(&[Unrotated::WithoutKeys])),
    ("dots3note", LATENT.sliding(FLAGS.turns(Own, Scaled))),

    // MRoPE.
    ("paddleocr qwen25vl qwen2vl", CONTIGUOUS),
    ("glmocr", CONTIGUOUS.width(Width::LeadingOrFraction)),
    ("qwen3tts", CYCLIC),
    ("qwen3vl qwen3vlmoe", CYCLIC.sections(Sections::Usually(MropeLayout::Cyclic, [24, 20, 20]))),
    ("clef qwen35 qwen35moe qwen4exp", CYCLIC.unrotated(LINEAR_ATTENTION)),
    ("glm4", INTERLEAVED.sections(Sections::Optional)),
    ("glm4moe", HALF.sections(Sections::Optional)),
    ("hunyuan_vl", HALF.sections(Sections::Optional).scaling(Scaling::Alpha)),

    // Sliding layers have a rotation of their own.
    ("gemma2", HALF.sliding(period(2).turns(OwnOrGlobal, Scaled)).loses_base()),
    ("gpt-oss gptoss", HALF.sliding(period(2).turns(OwnOrGlobal, Scaled)).scaling(Scaling::GptOss)),
    ("spark2_5", HALF.sliding(FLAGS.turns(OwnOrGlobal, Scaled))),
    ("gemma3", HALF.sliding(period(6).when(WithWindow).turns(OwnOrDefault, Unscaled)).scaling(Scaling::Gemma3).spellings(GEMMA3)),
    ("gemma3n", HALF.sliding(period(5).turns(OwnOrDefault, Unscaled)).spellings(GEMMA3)),
    ("gemma-embedding gemma-embedding2", HALF.sliding(period(6).turns(OwnOrDefault, Unscaled))),
    ("gemma4", GEMMA4),
    ("gemma4-assistant", GEMMA4.all_drafts()),
    ("mimo2", HALF.sliding(FLAGS.turns(OwnOrDefault, Unscaled))),
    ("modern-bert", HALF.sliding(period(3).global_first().when(WithWindow).turns(OwnOrDefault, Unscaled)).unrotated(&[Unrotated::DecisionHead])),
    ("plamo3", HALF.sliding(period(8).when(WithWindow).turns(OwnOrDefault, Unscaled))),
    ("olmo2 olmo3", HALF.sliding(period(4).when(WithWindow).turns(Global, Plain))),
    ("mellum", HALF.sliding(period(4).when(WithWindow).turns(OwnOrGlobal, Plain))),
    ("laguna", HALF.sliding(period(4).global_first().when(WithWindow).turns(OwnOrGlobal, Plain)).scaling(Scaling::Laguna).width(Width::LeadingOrFraction).spellings(LAGUNA)),
    ("step35", HALF.sliding(FLAGS.turns(OwnOrDefault, Unscaled)).factors(GlobalLayers).width(Width::HalvedInGlobalLayers).needs_base()),
    ("deepseek4 deepseek41", INTERLEAVED.sliding(FLAGS.when(NotCompressed).turns(Global, Plain)).scaling(Scaling::Compressed).width(Width::Trailing).reminder(ROTATES_OUTPUT)),
    ("lfm3", HALF.sliding(FLAGS.turns(Own, Unscaled)).factors(RequiredInGlobalLayers).unrotated(&[Unrotated::WithoutKeys])),

    // Only sliding layers rotate.
    ("cohere2 limite", INTERLEAVED.sliding(period(4)).unrotated(GLOBAL)),
    ("cohere2moe", INTERLEAVED.sliding(period(4).global_first()).unrotated(&[Unrotated::GlobalAfterDense])),
    ("exaone-moe", HALF.factors(AllLayers).sliding(period(4)).unrotated(GLOBAL)),
    ("exaone4", HALF.factors(AllLayers).sliding(period(4).when(WithLayers(64))).unrotated(GLOBAL)),
    ("kolibri1 maion-coder", HALF.sliding(FLAGS).unrotated(GLOBAL)),
    ("maple", HALF.sliding(FLAGS.turns(OwnOrGlobal, Scaled)).unrotated(GLOBAL)),
    ("beam", HALF.sliding(FLAGS.turns(OwnOrGlobal, Scaled)).unrotated(GLOBAL).unrotated_scale(BEAM_SCALE)),
    ("muse-glimmer", INTERLEAVED.sliding(period(4).turns(OwnOrGlobal, Unscaled)).unrotated(GLOBAL)),
    ("muse-spark", INTERLEAVED.sliding(FLAGS.turns(Own, Unscaled)).unrotated(GLOBAL)),

    // Other layers are left out.
    ("dflash", DFLASH),
    ("smollm3", INTERLEAVED.unrotated(&[Unrotated::EveryFourth])),
    ("afmoe", HALF.sliding(period(4).when(WithWindow).turns(OwnOrGlobal, Scaled)).unrotated(&[Unrotated::EveryFourth])),
    ("llama4", LLAMA.sliding(period(4).when(UnlessWindowIsZero).turns(OwnOrGlobal, Scaled)).unrotated(&[Unrotated::EveryFourthIfSliding]).unrotated_scale(Growth::llama4(0.1, 8192))),
    ("smallthinker", HALF.sliding(period(4).global_first().when(WithWindow).turns(OwnOrGlobal, Scaled)).unrotated(&[Unrotated::FirstOfFourIfSliding])),
    ("domynedge flint", HALF.sliding(FLAGS).unrotated(&[Unrotated::ByRequiredPattern])),
    ("granite_swa", LLAMA.sliding(FLAGS).unrotated(&[Unrotated::ByPattern])),
    ("ricursive", HALF.sliding(period(5).turns(OwnOrGlobal, Scaled)).unrotated(&[Unrotated::ByPatternOrGlobal])),
    ("granite", LLAMA.unrotated(&[Unrotated::AllUnlessFinetuned])),
    ("graniteswitch", INTERLEAVED.unrotated(&[Unrotated::AllUnlessFinetuned])),
    ("granitehybrid", LLAMA.unrotated(&[Unrotated::AllUnlessFinetuned, Unrotated::WithoutKeys])),
    ("baichuan", INTERLEAVED.unrotated(&[Unrotated::AllUnlessLayers(32)])),
    ("deci", LLAMA.unrotated(&[Unrotated::WithoutKeys])),
    ("mllama", LLAMA.unrotated(&[Unrotated::CrossAttention])),
    ("lfm2 lfm2moe", HALF.unrotated(&[Unrotated::WithoutKeys, Unrotated::DecisionHead])),
    ("plamo2", HALF.unrotated(&[Unrotated::WithoutKeys])),
    ("qwen3next", HALF.unrotated(LINEAR_ATTENTION)),
    ("minimax-01", HALF.unrotated(&[Unrotated::Recurrent(Some(8))])),
    ("clover_moe", HALF.unrotated(&[Unrotated::Recurrent(None)])),
    ("zonos3", INTERLEAVED.unrotated(&[Unrotated::Recurrent(None)])),
];

/// The rest, each with what follows its name in the error.
#[rustfmt::skip]
const REFUSED: &[(&str, &str)] = &[
    ("arwkv7 bert bloom glm5-next glm5next gpt2 inkling2 inkling2_loop jais jamba jina-bert-v2 kimi-k3 \
      kimi-k31 kimi-linear kokoro mamba mamba2 metis16 mpt nemotron_h nemotron_h_moe nemotron_h_omni \
      refact rwkv6 rwkv6qwen2 rwkv7 starcoder t5 t5encoder wavtokenizer-dec", NO_ROPE),
    ("gptj", "cannot be loaded by llama.cpp, so its channel order is not settled"),
    ("sensenova_u1", "has two bases within one head"),
];

/// Files that hold weights, but not the sizes and keys of a rotation.
#[rustfmt::skip]
const WITHOUT_SETTINGS: &[(&str, &str)] = &[
    ("clip", "a projector"),
    ("aura cosmos flux hidream hyvid ltxv lumina2 qwen_image sd1 sd3 sdxl wan", "a diffusion model"),
];

/// What a file of this architecture is, if it says nothing of a rotation.
pub fn without_settings(name: &str) -> Option<&'static str> {
    look_up(WITHOUT_SETTINGS, name).map(|(_, what)| *what)
}

/// The name, as a string that outlives the file, and its row.
pub fn find(name: &str) -> Option<(&'static str, &'static Architecture)> {
    look_up(ROTATED, name)
}

pub fn why_refused(name: &str) -> Option<&'static str> {
    look_up(REFUSED, name).map(|(_, why)| *why)
}

#[cfg(test)]
pub fn count() -> usize {
    ROTATED
        .iter()
        .flat_map(|(names, _)| names.split(' '))
        .count()
}

fn look_up<T>(table: &'static [(&str, T)], name: &str) -> Option<(&'static str, &'static T)> {
    table.iter().find_map(|(names, row)| {
        let name = names.split(' ').find(|known| *known == name)?;
        Some((name, row))
    })
}
