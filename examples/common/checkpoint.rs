//! A model's files, from a folder or from the Hugging Face hub.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};
use indicatif::ProgressBar;

use super::cli::progress_bar;
use super::settings::Settings;

pub struct Checkpoint {
    name: String,
    /// Without this, `name` is a folder.
    repository: Option<HFRepositorySync<RepoTypeModel>>,
}

impl Checkpoint {
    pub fn open(folder_or_hub_id: &str) -> Result<Self> {
        let name = folder_or_hub_id.to_owned();
        let starts_like_a_name = |part: &str| part.starts_with(char::is_alphanumeric);
        let repository = match name.split('/').collect::<Vec<_>>()[..] {
            _ if Path::new(&name).is_dir() => None,
            [owner, model] if starts_like_a_name(owner) && starts_like_a_name(model) => {
                Some(HFClientSync::new()?.model(owner, model))
            }
            _ => bail!("--model must be a folder or a hub id such as owner/name, got {name:?}"),
        };
        Ok(Self { name, repository })
    }

    /// The local path of `file`, downloaded if need be, or `None` if the model has no such file.
    fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let Some(repository) = &self.repository else {
            return Ok(Some(Path::new(&self.name).join(file)).filter(|path| path.exists()));
        };
        let progress = DownloadProgress(progress_bar(file, 0));
        match repository
            .download_file()
            .filename(file)
            .progress(progress)
            .send()
        {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => bail!(
                "{:?} is not a folder, and downloading its {file} from the hub failed: {error}",
                self.name
            ),
        }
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
        format!("the model {:?} has no {file}", self.name)
    }
}

/// Reads a UTF-8 file, without its byte order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {path:?}"))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

struct DownloadProgress(ProgressBar);

impl ProgressHandler for DownloadProgress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.0.set_length(*total_bytes),
            DownloadEvent::Progress { files } => files
                .iter()
                .for_each(|file| self.0.set_position(file.bytes_completed)),
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => self.0.set_position(*bytes_completed),
            DownloadEvent::Complete => self.0.finish_and_clear(),
        }
    }
}
