//! How `inspect` and `rotate` state what a file does not say of its position ids.

use anyhow::{Context, Result};
use candle_rope::ConfigReader;
use serde_json::{Map, Value};

use super::program::Hint;

pub const HINT: Hint = ("ConfigReader::numbering_key", "--numbering");

#[derive(clap::Args)]
pub struct NumberingFlag {
    /// Keys for position ids to lay over the file's, such as '{"image_token_id": 151655}'
    #[arg(long, value_name = "JSON")]
    numbering: Option<String>,
}

impl NumberingFlag {
    pub fn apply(&self, mut reader: ConfigReader) -> Result<ConfigReader> {
        let json = self.numbering.as_deref().unwrap_or("{}");
        let keys: Map<String, Value> = serde_json::from_str(json).context("--numbering")?;
        for (key, value) in keys {
            reader = reader.numbering_key(key, value);
        }
        Ok(reader)
    }
}
