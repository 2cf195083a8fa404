//! The tokenizer, the chat template and the tokens that end an answer.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::json;
use tokenizers::Tokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::checkpoint::{Checkpoint, read_text};
use super::settings::Settings;
use super::template::render;

/// Marks a place that no token may span. A command-line argument cannot contain it.
const TOKEN_BREAK: char = '\0';

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a token id or a list of them")]
enum TokenIds {
    One(u32),
    Many(Vec<u32>),
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a token's text, or an object with its content"
)]
enum TokenText {
    Plain(String),
    Added { content: String },
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "expected a template or a list of named templates"
)]
enum Templates {
    One(String),
    Named(Vec<NamedTemplate>),
}

#[derive(Deserialize)]
struct NamedTemplate {
    name: String,
    template: String,
}

pub struct Chat {
    pub tokenizer: Tokenizer,
    pub template: Option<String>,
    /// `bos_token` and its kin, which templates refer to by name.
    pub named_tokens: BTreeMap<&'static str, String>,
    pub stop_tokens: Vec<u32>,
}

impl Chat {
    /// A tokenizer with no template and no special tokens.
    pub fn new(tokenizer: Tokenizer) -> Self {
        Self {
            tokenizer,
            template: None,
            named_tokens: BTreeMap::new(),
            stop_tokens: Vec::new(),
        }
    }

    pub fn load(checkpoint: &Checkpoint, config: &Settings) -> Result<Self> {
        let tokenizer_config = checkpoint.optional_settings("tokenizer_config.json")?;
        let mut chat = Self::new(load_tokenizer(checkpoint, &tokenizer_config)?);
        chat.template = find_template(checkpoint, &tokenizer_config)?;

        for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            if let Some(TokenText::Plain(content) | TokenText::Added { content }) =
                tokenizer_config.get(name)?
            {
                chat.named_tokens.insert(name, content);
            }
        }

        let eos_token = chat.named_tokens.get("eos_token");
        let eos_id = eos_token.and_then(|text| chat.tokenizer.token_to_id(text));
        chat.stop_tokens.extend(eos_id);
        for settings in [
            config,
            &checkpoint.optional_settings("generation_config.json")?,
        ] {
            match settings.get("eos_token_id")? {
                Some(TokenIds::One(id)) => chat.stop_tokens.push(id),
                Some(TokenIds::Many(ids)) => chat.stop_tokens.extend(ids),
                None => {}
            }
        }
        Ok(chat)
    }

    /// Makes `text` safe to put in a message: where it spells a special token, such as the one that
    /// ends a turn, it will still be encoded as text.
    pub fn escape(&self, text: &str) -> String {
        let mut text = text.to_owned();
        let added_tokens = self.tokenizer.get_added_tokens_decoder();
        for token in added_tokens.values().filter(|token| token.special) {
            if let Some((second, _)) = token.content.char_indices().nth(1) {
                let (head, tail) = token.content.split_at(second);
                text = text.replace(&token.content, &format!("{head}{TOKEN_BREAK}{tail}"));
            }
        }
        text
    }

    /// Encodes one message from the user and the opening of the answer. `content` is what the
    /// template expects, a string or a list of parts, with its text passed through [`Self::escape`].
    pub fn encode_message(&self, content: serde_json::Value) -> Result<Vec<u32>> {
        let template = self
            .template
            .as_ref()
            .context("the model has no chat template")?;
        let mut variables = json!(self.named_tokens);
        variables["messages"] = json!([{ "role": "user", "content": content }]);
        variables["add_generation_prompt"] = json!(true);
        let text = render(template, variables).context("the chat template failed")?;

        let mut tokens = Vec::new();
        for piece in text.split(TOKEN_BREAK) {
            let add_special_tokens = false;
            let encoding = self.tokenizer.encode(piece, add_special_tokens);
            tokens.extend(encoding.map_err(|error| anyhow!(error))?.get_ids());
        }
        Ok(tokens)
    }
}

pub fn read_tokenizer(path: &Path) -> Result<Tokenizer> {
    let mut tokenizer =
        Tokenizer::from_bytes(read_text(path)?).map_err(|error| anyhow!("{path:?}: {error}"))?;
    // Some files still carry the length limits of their training run.
    tokenizer
        .with_padding(None)
        .with_truncation(None)
        .map_err(|error| anyhow!(error))?;
    Ok(tokenizer)
}

/// Reads tokenizer.json with the changes that transformers makes, so that results can be compared.
fn load_tokenizer(checkpoint: &Checkpoint, tokenizer_config: &Settings) -> Result<Tokenizer> {
    let mut tokenizer = read_tokenizer(&checkpoint.path("tokenizer.json")?)?;
    // transformers 5 gives this class GPT-2's word splitting, whatever the file says. For SmolLM2
    // that changes the spaces before digits, and moves perplexity by more than 1%.
    if tokenizer_config
        .get::<String>("tokenizer_class")?
        .as_deref()
        == Some("GPT2Tokenizer")
    {
        let add_prefix_space = tokenizer_config.get("add_prefix_space")?.unwrap_or(false);
        tokenizer.with_pre_tokenizer(Some(
            ByteLevel::default().add_prefix_space(add_prefix_space),
        ));
    }
    Ok(tokenizer)
}

/// transformers has kept the template in three places. This goes from the newest to the oldest.
fn find_template(checkpoint: &Checkpoint, tokenizer_config: &Settings) -> Result<Option<String>> {
    if let Some(template) = checkpoint.find_text("chat_template.jinja")? {
        return Ok(Some(template));
    }
    let of_processor = checkpoint
        .optional_settings("chat_template.json")?
        .get("chat_template")?;
    Ok(
        match of_processor.or(tokenizer_config.get("chat_template")?) {
            Some(Templates::One(template)) => Some(template),
            Some(Templates::Named(all)) => all
                .into_iter()
                .find(|each| each.name == "default")
                .map(|each| each.template),
            None => None,
        },
    )
}
