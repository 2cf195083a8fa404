//! A model's files, from a folder or from the Hugging Face hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;

use super::hub::Repository;
use super::settings::Settings;

pub struct Checkpoint {
    name: String,
    /// Without this, `name` is a folder.
    repository: Option<Repository>,
}

impl Checkpoint {
    /// `argument` is how errors refer to the name.
    pub fn open(argument: &str, folder_or_hub_id: &str) -> Result<Self> {
        let name = folder_or_hub_id.to_owned();
        let starts_like_a_name = |part: &str| part.starts_with(char::is_alphanumeric);
        let repository = match name.split('/').collect::<Vec<_>>()[..] {
            _ if Path::new(&name).is_dir() => None,
            [owner, model] if starts_like_a_name(owner) && starts_like_a_name(model) => {
                Some(Repository::new(owner, model)?)
            }
            _ => bail!("{argument} must be a folder or a hub id such as owner/name, got {name:?}"),
        };
        Ok(Self { name, repository })
    }

    /// The local path of `file`, downloaded if need be, or `None` if the model has no such file.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let Some(repository) = &self.repository else {
            return Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.exists()));
        };
        repository.find(file).with_context(|| {
            let name = &self.name;
            format!("{name:?} is not a folder, and downloading its {file} from the hub failed")
        })
    }

    pub fn path(&self, file: &str) -> Result<PathBuf> {
        self.find(file)?.with_context(|| self.lacks(file))
    }

    pub fn find_text(&self, file: &str) -> Result<Option<String>> {
        self.find(file)?.as_deref().map(read_text).transpose()
    }

    pub fn text(&self, file: &str) -> Result<String> {
        read_text(&self.path(file)?)
    }

    /// The keys of a JSON file, or none if the model has no such file.
    pub fn optional_settings(&self, file: &str) -> Result<Settings> {
        Settings::parse(file, self.find_text(file)?.as_deref().unwrap_or("{}"))
    }

    /// The weights, from one file or from the shards that an index lists.
    pub fn weights(&self, dtype: DType, device: &Device) -> Result<VarBuilder<'static>> {
        let paths = match self.find("model.safetensors")? {
            Some(path) => vec![path],
            None => self.shards()?,
        };
        // SAFETY: the files must not change while they are mapped. This program only reads them,
        // and unmaps them once the model is loaded.
        unsafe { VarBuilder::from_mmaped_safetensors(&paths, dtype, device) }
            .with_context(|| format!("cannot read the weights of {:?}", self.name))
    }

    fn shards(&self) -> Result<Vec<PathBuf>> {
        const INDEX: &str = "model.safetensors.index.json";
        let index = self.find_text(INDEX)?;
        let index = index.with_context(|| self.lacks(&format!("model.safetensors or {INDEX}")))?;
        let file_of_tensor: BTreeMap<String, String> =
            Settings::parse(INDEX, &index)?.require("weight_map")?;
        let files: BTreeSet<String> = file_of_tensor.into_values().collect();
        let shard = |file: &String| {
            ensure!(
                Path::new(file).file_name() == Some(file.as_ref()),
                "{INDEX}: weight_map must name files beside it, got {file:?}"
            );
            self.path(file)
        };
        files.iter().map(shard).collect()
    }

    fn lacks(&self, file: &str) -> String {
        let is_offline = self.repository.as_ref().is_some_and(Repository::is_offline);
        let place = if is_offline {
            " in the cache, and this run is offline"
        } else {
            ""
        };
        format!("the model {:?} has no {file}{place}", self.name)
    }
}

/// Reads a UTF-8 file, without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
