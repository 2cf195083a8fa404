//! A model's files on the Hugging Face hub, through the cache that its Python client also uses.

use std::cell::Cell;
use std::path::PathBuf;

use anyhow::Result;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

use super::program::tell;
use super::progress::Progress;

pub struct Repository {
    hub: HFRepositorySync<RepoTypeModel>,
    is_offline: Cell<bool>,
}

impl Repository {
    pub fn new(owner: &str, name: &str) -> Result<Self> {
        // The client does not read this variable itself.
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
        Ok(Self {
            hub: HFClientSync::new()?.model(owner, name),
            is_offline: Cell::new(matches!(
                &*offline.to_lowercase(),
                "1" | "on" | "yes" | "true"
            )),
        })
    }

    pub fn is_offline(&self) -> bool {
        self.is_offline.get()
    }

    /// The path of `file`, or `None` if the model has none. The hub is asked only what the cache
    /// cannot answer, so a model that has run once runs again with no network.
    pub fn find(&self, file: &str) -> Result<Option<PathBuf>> {
        let request = || self.hub.download_file().filename(file);
        let answer = match request().local_files_only(true).send() {
            Err(HFError::LocalEntryNotFound { .. }) if !self.is_offline() => {
                request().progress(Progress::new(file, 0)).send()
            }
            answer => answer,
        };
        match answer {
            Ok(path) => Ok(Some(path)),
            Err(HFError::LocalEntryNotFound { .. }) => Ok(None),
            Err(HFError::EntryNotFound { .. }) => {
                self.record_absence(file);
                Ok(None)
            }
            // A cache that another tool filled does not record which files the model lacks.
            Err(HFError::Request { source, .. }) if source.is_connect() => {
                tell(format!("note: the hub is out of reach ({source})"));
                self.is_offline.set(true);
                Ok(None)
            }
            Err(error) => anyhow::bail!("{error}"),
        }
    }

    /// The client leaves this mark in the cache only if the answer names a revision, which those of
    /// some mirrors do not. If it cannot be written, the next run just asks again.
    fn record_absence(&self, file: &str) -> Option<()> {
        let config = self.hub.download_file().filename("config.json");
        let config = config.local_files_only(true).send().ok()?;
        let (revision, root) = (config.parent()?.file_name()?, config.ancestors().nth(3)?);
        let folder = root.join(".no_exist").join(revision);
        std::fs::create_dir_all(&folder).ok()?;
        std::fs::write(folder.join(file), "").ok()
    }
}

impl ProgressHandler for Progress {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else {
            return;
        };
        match event {
            DownloadEvent::Start { total_bytes, .. } => self.set_length(*total_bytes),
            DownloadEvent::Progress { files } => files
                .iter()
                .for_each(|file| self.set_position(file.bytes_completed)),
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => self.set_position(*bytes_completed),
            DownloadEvent::Complete => {}
        }
    }
}
