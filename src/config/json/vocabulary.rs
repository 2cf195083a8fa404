//! What a key is about, going by its name alone, in a file of any model.

use std::borrow::Cow;

use serde_json::Value;

use crate::config::field::Field;
use crate::config::limits::MAX_UNREAD;
use crate::config::section::Section;
use crate::config::spelling::is_near_miss;
use crate::config::value::{Object, printable};
use crate::convention::Tower;
use crate::error::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Topic {
    /// Something about RoPE, but none of those below.
    Rope,
    Theta,
    RopeType,
    /// The factor of a scaling.
    Factor,
    Fraction,
    RotaryDim,
    /// The rotated part of a head in latent attention.
    RotarySlice,
    TrainedLength,
    Interleaved,
    HalfSplit,
    UsesRope,
    UsesMrope,
    /// A switch that turns RoPE off, or replaces it.
    ReplacesRope,
    /// A flag for each layer, true where it is rotated.
    RotatedLayers,
    EmbeddingType,
    GlobalHeadDim,
    HeadDim,
    HiddenSize,
    HeadCount,
    LayerCount,
    LayerPattern,
}

#[rustfmt::skip]
static SPELLINGS: &[(Topic, &str)] = &[
    (Topic::Rope, "swa_head_dim axes_dims axes_dim max_period"),
    (Topic::Theta, "rope_theta theta rotary_emb_base rotary_base rope_base rope_freq_base rope_embedding_base \
        rope_freq_constant rope_base_freq rotary_theta rotary_embedding_base rope_theta_base position_embedding_base"),
    (Topic::RopeType, "rope_type rope_scaling_type"),
    (Topic::Factor, "rope_scaling_factor rope_scale_factor rope_factor rotary_scaling_factor rope_freq_scale \
        rope_condense_ratio compress_pos_emb"),
    (Topic::Fraction, "partial_rotary_factor rotary_pct rope_pct rotary_emb_fraction rotary_percent rotary_percentage \
        partial_rotary partial_rope_factor rotary_factor"),
    (Topic::RotaryDim, "rotary_dim rotary_embedding_dim"),
    (Topic::RotarySlice, "rope_dim rope_head_dim qk_rope_head_dim"),
    (Topic::TrainedLength, "original_max_position_embeddings"),
    (Topic::Interleaved, "rope_interleave rope_interleaved rope_traditional rotary_interleaved rotary_emb_interleaved"),
    (Topic::HalfSplit, "is_neox_style rope_is_neox_style use_neox_rotary_style use_hf_rope"),
    (Topic::UsesRope, "rope rotary use_rope use_rotary_pos_emb use_rotary_embedding use_rotary_embeddings"),
    (Topic::UsesMrope, "use_mrope"),
    (Topic::ReplacesRope, "alibi use_alibi no_rope"),
    (Topic::RotatedLayers, "use_rope_layers no_rope_layers"),
    (Topic::EmbeddingType, "position_embedding_type position_embedding"),
    (Topic::GlobalHeadDim, "global_head_dim"),
    (Topic::HeadDim, "head_dim kv_channels attention_head_dim attention_head_size head_size d_head d_kv dim_head"),
    (Topic::HiddenSize, "hidden_size n_embd n_embed d_model dim model_dim embed_dim vt_hidden_size"),
    (Topic::HeadCount, "num_attention_heads n_head n_heads num_heads attention_heads heads vt_num_attention_heads"),
    (Topic::LayerCount, "num_hidden_layers n_layer n_layers num_layers"),
    (Topic::LayerPattern, "layer_types hybrid_layer_pattern attn_type_list nope_layer_interval \
        cross_attention_layers full_attn_idxs attn_layer_indices"),
];

const ROPE_WORDS: &str = "rope mrope xdrope rotary ntk yarn theta";

/// What an object configures, going by its name.
#[derive(Clone, Copy, PartialEq)]
enum Part {
    Tower(Tower),
    /// Something that is no tower with a rotation of ours.
    Other,
    /// Something else beside a tower, but that might be the tower in a file which has no other.
    Unclear,
}

/// The words that tell. The first row that fits counts.
#[rustfmt::skip]
static PARTS: &[(Part, &str)] = &[
    (Part::Other, "projector connector adapter adaptor aligner perceiver resampler qformer tokenizer conditioners"),
    (Part::Tower(Tower::Text), "text llm language"),
    (Part::Tower(Tower::Vision), "vision visual vit image img video sam"),
    (Part::Other, "audio speech acoustic semantic whisper codec dac token2wav code2wav vq vae dit mask detr \
        quantization label2id id2label"),
    (Part::Unclear, "talker predictor depth encoder head grounding patch ffn mlp moe linear mamba ssm sparse \
        index indexer"),
    (Part::Tower(Tower::Text), "decoder"),
];

/// Why the objects below a section are searched.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// For keys that this tower, which has been found, does not read.
    Audit(Tower),
    /// For this tower, which is not in its place.
    Find(Tower),
}

/// Keys with a word for RoPE in them, which say nothing of the angles.
const IRRELEVANT_KEYS: &str = "flash_rotary qk_norm_before_rope";

/// The keys whose misspellings are refused.
const OFTEN_TYPED_KEYS: &str = "rope_theta rope_scaling rope_parameters partial_rotary_factor \
    original_max_position_embeddings rotary_dim rotary_pct rotary_emb_base rope_local_base_freq";

impl Topic {
    pub fn of(key: &str) -> Option<Self> {
        let spelt = SPELLINGS.iter().find(|(_, names)| lists(names, key));
        let topic = spelt.map(|(topic, _)| *topic);
        let is_about_rope = || is_about_rope(key) && !lists(IRRELEVANT_KEYS, key);
        topic.or_else(|| is_about_rope().then_some(Self::Rope))
    }

    pub fn is_size(self) -> bool {
        matches!(self, Self::HeadDim | Self::HiddenSize | Self::HeadCount)
    }

    pub fn is_about_layers(self) -> bool {
        matches!(self, Self::LayerCount | Self::LayerPattern)
    }
}

/// The keys of a section that have a topic.
pub fn topics<'a>(section: &Section<'a>) -> impl Iterator<Item = (&'a str, Topic)> + use<'a> {
    let stated = section.object.iter().filter(|(_, value)| !value.is_null());
    stated.filter_map(|(key, _)| Some((key.as_str(), Topic::of(key)?)))
}

/// Whether a key or a dotted path has a word in it that stands for RoPE.
pub fn is_about_rope(path: &str) -> bool {
    has_word(path, ROPE_WORDS)
}

/// The rope key that this one is a misspelling of. `own` are further keys that the model reads.
pub fn meant_by(key: &str, own: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    let known: Vec<_> = OFTEN_TYPED_KEYS
        .split_ascii_whitespace()
        .chain(own)
        .collect();
    let meant = known.iter().find(|known| is_near_miss(key, known))?;
    let is_real = known.contains(&key) || SPELLINGS.iter().any(|(_, names)| lists(names, key));
    (!is_real).then_some(meant)
}

pub fn lists(names: &str, name: &str) -> bool {
    names.split_ascii_whitespace().any(|listed| listed == name)
}

pub fn has_word(name: &str, words: &str) -> bool {
    // Both `use_RoPE` and `ropeTheta` have the word `rope`.
    let is_joined = |a: &u8, b: &u8| !(a.is_ascii_lowercase() && b.is_ascii_uppercase());
    let is_listed = |own: &[u8]| {
        let mut words = words.split_ascii_whitespace();
        words.any(|word| word.as_bytes().eq_ignore_ascii_case(own))
    };
    let mut whole_words = name.split(['_', '.', '-', ' ']).map(str::as_bytes);
    whole_words.any(|own| is_listed(own) || own.chunk_by(is_joined).any(is_listed))
}

pub fn is_another_part(key: &str, purpose: Purpose) -> bool {
    let part = PARTS.iter().find(|(_, words)| has_word(key, words));
    part.is_some_and(|(part, _)| match (*part, purpose) {
        (Part::Tower(named), Purpose::Audit(tower) | Purpose::Find(tower)) => named != tower,
        (Part::Other, _) | (Part::Unclear, Purpose::Audit(_)) => true,
        (Part::Unclear, Purpose::Find(_)) => false,
    })
}

/// The keys with a topic in the objects below a section, at any depth.
///
/// It leaves out the objects in `skipped`, those that configure another part of the model,
/// and those with a topic of their own, which count as one value.
pub fn nested_keys<'a>(
    section: &Section<'a>,
    purpose: Purpose,
    skipped: &[&Object],
) -> Result<Vec<(Topic, Field<'a>)>> {
    let mut search = NestedSearch {
        section,
        purpose,
        skipped,
        path: section.path.clone(),
        found: Vec::new(),
    };
    search.object(section.object, false)?;
    Ok(search.found)
}

struct NestedSearch<'a, 's> {
    section: &'s Section<'a>,
    purpose: Purpose,
    skipped: &'s [&'s Object],
    path: String,
    found: Vec<(Topic, Field<'a>)>,
}

impl<'a> NestedSearch<'a, '_> {
    fn object(&mut self, object: &'a Object, is_nested: bool) -> Result<()> {
        let outer = self.path.len();
        for (key, value) in object.iter().filter(|(_, value)| !value.is_null()) {
            self.path += if outer == 0 { "" } else { "." };
            self.path += &printable(key);
            match Topic::of(key) {
                Some(topic) if is_nested => self.report(topic, value)?,
                None if holds_objects(value) && !is_another_part(key, self.purpose) => {
                    self.value(value)?
                }
                _ => {}
            }
            self.path.truncate(outer);
        }
        Ok(())
    }

    fn value(&mut self, value: &'a Value) -> Result<()> {
        let is_skipped = |object| self.skipped.iter().any(|&skip| std::ptr::eq(skip, object));
        match value {
            Value::Object(object) if !is_skipped(object) => self.object(object, true)?,
            Value::Array(items) => {
                let outer = self.path.len();
                for (index, item) in items.iter().enumerate().filter(|(_, x)| holds_objects(x)) {
                    self.path += &format!("[{index}]");
                    self.value(item)?;
                    self.path.truncate(outer);
                }
            }
            _ => {}
        }
        Ok(())
    }

    fn report(&mut self, topic: Topic, value: &'a Value) -> Result<()> {
        let path = self.path.clone();
        if self.found.len() == MAX_UNREAD {
            bail!(
                Limit: "a config may have at most {MAX_UNREAD} rope and size keys in objects that its \
                 model does not read, got more at {path}"
            )
        }
        let (value, origin) = (Cow::Borrowed(value), self.section.origin);
        self.found.push((
            topic,
            Field {
                value,
                path,
                origin,
            },
        ));
        Ok(())
    }
}

fn holds_objects(value: &Value) -> bool {
    value.is_object() || value.is_array()
}
