//! What has to be known of an architecture, because its files do not say.

use crate::query_scale::Growth;
use crate::{MropeLayout, Pairing};

#[derive(Clone, Copy, Debug)]
pub struct Architecture {
    /// The pairing of the file's own channel order. With sections it is always half-split.
    pub pairing: Pairing,
    pub sections: Sections,
    pub width: Width,
    pub factors: Factors,
    pub scaling: Scaling,
    pub sliding: Option<Sliding>,
    /// A layer is not rotated if any of these says so.
    pub unrotated: &'static [Unrotated],
    /// Pairs of one of llama.cpp's keys and Ollama's name for it.
    pub spellings: Spellings,
    /// Whether its draft layers are all the layers that it has.
    pub is_all_drafts: bool,
    /// The converter writes neither the base nor the scaling.
    pub loses_base: bool,
    /// The converter writes an attention factor that is not the model's.
    pub loses_mscales: bool,
    /// Whether a file without a base is incomplete, as the model has never had 10000.
    pub needs_base: bool,
    /// The scale on q in its unrotated layers, unless the file states other numbers.
    pub unrotated_scale: Option<Growth>,
    /// The pairing of its sparse attention's indexer, which rotates the leading channels.
    pub indexer: Option<Pairing>,
    /// Rows that take this one's place in a file that has all of some keys.
    pub variants: &'static [(&'static [&'static str], Architecture)],
    /// What else the model rotates, besides q and k.
    pub reminder: Option<&'static str>,
}

pub type Spellings = &'static [(&'static str, &'static str)];

/// Whether `rope.dimension_sections` makes the rotation an MRoPE.
#[derive(Clone, Copy, Debug)]
pub enum Sections {
    Never,
    Optional,
    /// The same, but sections that give every pair to time leave it one axis.
    TimeOnly,
    Required(MropeLayout),
    /// The same, but these stand in for them in a head of twice as many channels.
    Usually(MropeLayout, [usize; 3]),
}

/// What `rope.dimension_count` means.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Width {
    /// The number of leading channels that rotate.
    Leading,
    /// The same, or else `rope.partial_rotary_factor` gives their share of the head.
    LeadingOrFraction,
    /// The number of trailing channels that rotate.
    Trailing,
    /// The size of the slice that latent attention rotates, which stands for the head.
    Latent,
    /// Twice the number of leading channels that rotate in the global layers.
    HalvedInGlobalLayers,
    /// Nothing: the whole head rotates.
    WholeHead,
}

/// Which layers divide their frequencies by the factor tensors.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Factors {
    Never,
    AllLayers,
    GlobalLayers,
    RequiredInGlobalLayers,
}

/// How the `rope.scaling` keys are read.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scaling {
    /// llama.cpp reads the type, the factor, the trained length and `attn_factor`.
    Usual,
    /// It also reads YaRN's betas.
    Betas,
    /// As `Betas`, and a `yarn_attn_factor` of 1 is neutral.
    Laguna,
    /// As `Usual`, but the base is 1e6 by default, and Ollama leaves out the factor of 8.
    Gemma3,
    /// As `Usual`, but the converter multiplies ChatGLM2-6B-32K's base by its linear factor.
    ChatGlm,
    /// As `Usual`, but Ollama leaves out the type, and YaRN's ramp is not truncated.
    GptOss,
    /// It also reads the betas, and `yarn_log_multiplier` as `mscale_all_dim`.
    Mistral,
    /// It also reads `yarn_log_multiplier` as `mscale_all_dim`.
    MistralLarge,
    /// `yarn_log_multiplier` is a tenth of `mscale_all_dim`, and the softmax is scaled.
    DeepSeek,
    /// The same, but engines disagree on whether the softmax is scaled.
    Mistral4,
    /// As `DeepSeek`, with `mscale` taken to equal `mscale_all_dim`.
    DeepSeek2,
    /// The same as `DeepSeek`, but llama.cpp ignores `yarn_log_multiplier`.
    Glm,
    /// It reads the betas, `beta_fast` defaults to 8, and it reads `yarn_ext_factor`.
    Grok,
    /// `rope.scaling.alpha` raises the base.
    Alpha,
    /// Global layers have `attention.compress_rope_freq_base`, and YaRN with a magnitude of 1.
    Compressed,
    /// None is read.
    Never,
    /// None is read, and the base is always 10000.
    NorBase,
}

/// Which layers have a sliding window, and how they rotate.
#[derive(Clone, Copy, Debug)]
pub struct Sliding {
    pub when: When,
    /// One layer in so many is global. With no period, the file must give a flag for each layer.
    pub period: Option<usize>,
    /// Whether the global layer is the first of each period, and not the last.
    pub global_first: bool,
    pub base: SlidingBase,
    pub scaling: SlidingScaling,
}

/// Which files of an architecture have sliding layers.
#[derive(Clone, Copy, Debug)]
pub enum When {
    Always,
    /// `attention.sliding_window` is above 0.
    WithWindow,
    /// `attention.sliding_window` is above 0 or missing.
    UnlessWindowIsZero,
    WithLayers(usize),
    /// All do, in the layers whose entry in `attention.compress_ratios` is 0.
    NotCompressed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlidingBase {
    Global,
    /// `rope.freq_base_swa`, or else the global base.
    OwnOrGlobal,
    /// `rope.freq_base_swa`, or else 10000.
    OwnOrDefault,
    /// `rope.freq_base_swa`, which is required.
    Own,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SlidingScaling {
    /// Like the global layers.
    Scaled,
    /// Only `attn_factor` applies.
    Unscaled,
    /// Not even that.
    Plain,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unrotated {
    /// Layers 3, 7, 11 and so on.
    EveryFourth,
    /// The same, but only the last layer if none slides, as llama.cpp has it for Llama 4.
    EveryFourthIfSliding,
    /// Layers 0, 4, 8 and so on, if the file has sliding layers.
    FirstOfFourIfSliding,
    /// The global layers, if the file has sliding layers.
    Global,
    /// The global layers from `leading_dense_block_count` on.
    GlobalAfterDense,
    /// Those that `attention.rope_pattern` leaves out, if the file has it.
    ByPattern,
    ByRequiredPattern,
    /// The same, or the global layers in a file without the pattern.
    ByPatternOrGlobal,
    /// Those whose indices are in `attention.cross_attention_layers`.
    CrossAttention,
    /// The last `decision.block_count`, which are the head of a classifier.
    DecisionHead,
    /// Those with no key heads.
    WithoutKeys,
    /// Those in `attention.recurrent_layers`, or else all but one in `full_attention_interval`,
    /// which has this default.
    Recurrent(Option<usize>),
    /// All, if `rope.scaling.finetuned` is false.
    AllUnlessFinetuned,
    /// All, unless the model has so many layers.
    AllUnlessLayers(usize),
}

impl Unrotated {
    /// Whether the layers that it leaves out have softmax self-attention.
    pub fn skips_self_attention(self) -> bool {
        !matches!(
            self,
            Self::CrossAttention | Self::WithoutKeys | Self::Recurrent(_)
        )
    }
}

impl Architecture {
    pub const HALF: Self = Self {
        pairing: Pairing::HalfSplit,
        sections: Sections::Never,
        width: Width::Leading,
        factors: Factors::Never,
        scaling: Scaling::Usual,
        sliding: None,
        unrotated: &[],
        spellings: &[],
        is_all_drafts: false,
        loses_base: false,
        loses_mscales: false,
        needs_base: false,
        unrotated_scale: None,
        indexer: None,
        variants: &[],
        reminder: None,
    };

    pub const INTERLEAVED: Self = Self {
        pairing: Pairing::Interleaved,
        ..Self::HALF
    };

    /// For a file of which only the pairing is known. It uses whatever the file has.
    pub const UNKNOWN: Self = Self::HALF
        .factors(Factors::AllLayers)
        .unrotated(&[Unrotated::ByPattern]);
}

/// Each sets the field of its name, or switches it on.
#[rustfmt::skip]
impl Architecture {
    pub const fn sections(self, sections: Sections) -> Self { Self { sections, ..self } }
    pub const fn width(self, width: Width) -> Self { Self { width, ..self } }
    pub const fn factors(self, factors: Factors) -> Self { Self { factors, ..self } }
    pub const fn scaling(self, scaling: Scaling) -> Self { Self { scaling, ..self } }
    pub const fn sliding(self, sliding: Sliding) -> Self { Self { sliding: Some(sliding), ..self } }
    pub const fn unrotated(self, unrotated: &'static [Unrotated]) -> Self { Self { unrotated, ..self } }
    pub const fn spellings(self, spellings: Spellings) -> Self { Self { spellings, ..self } }
    pub const fn all_drafts(self) -> Self { Self { is_all_drafts: true, ..self } }
    pub const fn loses_base(self) -> Self { Self { loses_base: true, ..self } }
    pub const fn loses_mscales(self) -> Self { Self { loses_mscales: true, ..self } }
    pub const fn needs_base(self) -> Self { Self { needs_base: true, ..self } }
    pub const fn unrotated_scale(self, growth: Growth) -> Self { Self { unrotated_scale: Some(growth), ..self } }
    pub const fn indexer(self, pairing: Pairing) -> Self { Self { indexer: Some(pairing), ..self } }
    pub const fn variants(self, variants: &'static [(&'static [&'static str], Self)]) -> Self { Self { variants, ..self } }
    pub const fn reminder(self, reminder: &'static str) -> Self { Self { reminder: Some(reminder), ..self } }
}

impl Sliding {
    /// The file has a flag for each layer, and sliding layers rotate like the rest.
    pub const FLAGS: Self = Self {
        when: When::Always,
        period: None,
        global_first: false,
        base: SlidingBase::Global,
        scaling: SlidingScaling::Scaled,
    };

    pub const fn period(period: usize) -> Self {
        Self {
            period: Some(period),
            ..Self::FLAGS
        }
    }

    pub const fn when(self, when: When) -> Self {
        Self { when, ..self }
    }

    pub const fn global_first(mut self) -> Self {
        self.global_first = true;
        self
    }

    pub const fn turns(self, base: SlidingBase, scaling: SlidingScaling) -> Self {
        Self {
            base,
            scaling,
            ..self
        }
    }
}
