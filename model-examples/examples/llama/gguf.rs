//! A model in GGUF files: its sizes, its quantized weights and its tokenizer.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use candle_core::Device;
use candle_core::quantized::gguf_file::{Content, Value};
use candle_core::quantized::tokenizer::TokenizerFromGguf;
use candle_core::quantized::{QMatMul, QTensor};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::digits::Digits;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::{AddedToken, Tokenizer};

use crate::common::chat::Chat;
use crate::common::decoder_config::{DecoderConfig, epsilon, kv_heads_of};
use crate::common::gguf_files;
use crate::common::settings::Settings;
use crate::common::weights::Weights;

/// The parts of a tensor's name in transformers, and in a GGUF file.
const NAMES: [(&str, &str); 15] = [
    ("model.embed_tokens", "token_embd"),
    ("model.norm", "output_norm"),
    ("lm_head", "output"),
    ("model.layers", "blk"),
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub struct Gguf {
    /// The first part has the metadata. None is kept open, since a model may have thousands.
    parts: Vec<(Content, PathBuf)>,
    device: Device,
}

impl Gguf {
    pub fn open(path: &Path, device: &Device) -> Result<Self> {
        let read = |part: PathBuf| {
            let content = Content::read(&mut BufReader::new(gguf_files::open(&part)?))
                .with_context(|| {
                    format!("Candle cannot load {part:?}, and has no IQ, TQ or MXFP4 weights")
                })?;
            Ok((content, part))
        };
        let parts = gguf_files::parts(path).into_iter().map(read);
        let gguf = Self {
            parts: parts.collect::<Result<_>>()?,
            device: device.clone(),
        };
        let (count, found) = (gguf.settings("split").get("count")?, gguf.parts.len());
        if let Some(count) = count.filter(|&count: &usize| count > found) {
            bail!("all {count} parts of {path:?} must be in its folder, got {found}")
        }
        Ok(gguf)
    }

    pub fn config(&self) -> Result<DecoderConfig> {
        let supported = ["llama", "mistral3", "qwen2", "qwen3", "smollm3"];
        let architecture = self
            .settings("general")
            .one_of("architecture", &supported)?;
        let keys = self.settings(architecture);
        keys.expect("expert_count", 0)?;
        keys.expect("attention.causal", true)?;
        let hidden_size = keys.size("embedding_length", None)?;
        let heads = keys.size("attention.head_count", None)?;
        let (content, _) = self.part_with("token_embd.weight")?;
        let embeddings = content.tensor_infos["token_embd.weight"].shape.dims2()?;
        Ok(DecoderConfig {
            vocab_size: embeddings.0,
            hidden_size,
            intermediate_size: keys.size("feed_forward_length", None)?,
            layers: keys.size("block_count", None)?,
            heads,
            kv_heads: kv_heads_of(&keys, "attention.head_count_kv", heads, heads)?,
            head_dim: keys.size("attention.key_length", hidden_size / heads)?,
            rms_norm_eps: epsilon(&keys, "attention.layer_norm_rms_epsilon", 1e-6)?,
            // The converter leaves out a head that is tied.
            tie_word_embeddings: true,
            has_head_norms: architecture == "qwen3",
            sliding_window: (keys.get("attention.sliding_window")?).filter(|&window| window > 0),
        })
    }

    /// Fills in what `chat` lacks from the file's own template and special tokens.
    pub fn complete(&self, mut chat: Chat) -> Result<Chat> {
        let template = self.settings("tokenizer").get("chat_template")?;
        chat.template = chat.template.or(template);
        let keys = self.settings("tokenizer.ggml");
        for (name, key) in [("bos_token", "bos_token_id"), ("eos_token", "eos_token_id")] {
            if let Some(text) = (keys.get(key)?).and_then(|id| chat.tokenizer.id_to_token(id)) {
                chat.named_tokens.entry(name).or_insert(text);
            }
        }
        for key in ["eos_token_id", "eot_token_id", "eom_token_id"] {
            chat.stop_tokens.extend(keys.get::<u32>(key)?);
        }
        Ok(chat)
    }

    /// Builds the tokenizer with Candle, for the kinds of word splitting that it can get right.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        let keys = self.settings("tokenizer.ggml");
        let (model, pre): (Option<String>, Option<String>) = (keys.get("model")?, keys.get("pre")?);
        let (model, pre) = (model.unwrap_or_default(), pre.unwrap_or_default());
        let candle_name = match (&*model, &*pre) {
            ("gpt2", "qwen2" | "deepseek-r1-qwen") => "qwen2",
            ("gpt2", "llama-bpe" | "llama-v3" | "llama3") => "llama3",
            ("gpt2", "gpt-2" | "smollm") => "gpt2",
            _ => bail!(
                "Candle cannot build this file's tokenizer (tokenizer.ggml.model {model:?}, \
                 tokenizer.ggml.pre {pre:?}): pass the original model's with --tokenizer"
            ),
        };
        let (first, _) = &self.parts[0];
        let mut metadata = first.metadata.clone();
        metadata.insert(
            "tokenizer.ggml.pre".into(),
            Value::String(candle_name.into()),
        );
        if candle_name == "llama3" {
            // llama.cpp implies both from the name.
            for key in [
                "tokenizer.ggml.ignore_merges",
                "tokenizer.ggml.add_bos_token",
            ] {
                metadata.entry(key.into()).or_insert(Value::Bool(true));
            }
        }
        // Candle would make user-defined tokens, such as <think>, special and so invisible.
        const USER_DEFINED: i32 = 4;
        let mut user_defined = Vec::new();
        if let Some(Value::Array(types)) = metadata.get_mut("tokenizer.ggml.token_type") {
            for (id, token_type) in (0..).zip(types) {
                if matches!(token_type, Value::I32(USER_DEFINED)) {
                    *token_type = Value::I32(1);
                    user_defined.push(id);
                }
            }
        }
        let mut tokenizer = Tokenizer::from_gguf(&Content {
            magic: first.magic,
            metadata,
            tensor_infos: Default::default(),
            tensor_data_offset: 0,
        })?;
        let texts = user_defined
            .iter()
            .filter_map(|&id| tokenizer.id_to_token(id));
        let added: Vec<_> = texts.map(|text| AddedToken::from(text, false)).collect();
        tokenizer
            .add_tokens(added)
            .map_err(|error| anyhow!(error))?;
        if candle_name == "gpt2" {
            // Candle would put a space before the text, and keep SmolLM's digits together.
            let digits = (pre == "smollm").then(|| Digits::new(true).into());
            let words = ByteLevel::default().add_prefix_space(false).into();
            let steps = digits.into_iter().chain([words]).collect();
            tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
        }
        Ok(tokenizer)
    }

    /// The keys under `prefix`. An array stands as a word, which no size accepts.
    fn settings(&self, prefix: &str) -> Settings {
        let prefix = format!("{prefix}.");
        let entries = self.parts[0].0.metadata.iter().filter_map(|(key, value)| {
            let value = match value {
                Value::Bool(flag) => (*flag).into(),
                Value::I32(number) => (*number).into(),
                Value::F32(number) => (*number).into(),
                Value::F64(number) => (*number).into(),
                Value::String(text) => text.as_str().into(),
                other => other.to_u64().map_or("not a count".into(), Into::into),
            };
            Some((key.strip_prefix(&prefix)?.to_owned(), value))
        });
        Settings::new(&prefix, entries.collect())
    }

    fn part_with(&self, name: &str) -> candle_core::Result<&(Content, PathBuf)> {
        let mut parts = self.parts.iter();
        let part = parts.find(|(content, _)| content.tensor_infos.contains_key(name));
        part.ok_or_else(|| candle_core::Error::msg(format!("the GGUF file has no tensor {name}")))
    }

    fn tensor(&self, name: &str, dims: &[usize]) -> candle_core::Result<QTensor> {
        let name = gguf_name(name);
        let (content, path) = self.part_with(&name)?;
        let found = content.tensor_infos[&name].shape.dims();
        if found != dims {
            candle_core::bail!("the tensor {name} must be {dims:?}, got {found:?}")
        }
        content.tensor(&mut File::open(path)?, &name, &self.device)
    }
}

impl Weights for Gguf {
    fn has(&self, name: &str) -> bool {
        self.part_with(&gguf_name(name)).is_ok()
    }

    fn vector(&self, name: &str, len: usize) -> candle_core::Result<candle_core::Tensor> {
        self.tensor(name, &[len])?.dequantize(&self.device)
    }

    fn matrix(&self, name: &str, (rows, columns): (usize, usize)) -> candle_core::Result<QMatMul> {
        QMatMul::from_qtensor(self.tensor(name, &[rows, columns])?)
    }
}

fn gguf_name(name: &str) -> String {
    let rename = |name: String, &(from, to)| name.replace::<&str>(from, to);
    NAMES.iter().fold(name.to_owned(), rename)
}
