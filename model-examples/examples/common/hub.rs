//! A model's files on the Hugging Face hub, through the cache that its Python client also uses.
//!
//! All files come from one commit: the one that the cache has as `main`, or else the hub's.
//!
//! hf-hub checks the status of a download into a plain folder, but not of one into the cache, where
//! it would keep an error page for good. So a file arrives in a folder, and then moves to the cache.

use std::cell::{Cell, OnceCell};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow, ensure};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError, HFRepositorySync, RepoTypeModel};

use super::program::tell;
use super::progress::Progress;

pub struct Repository {
    hub: HFRepositorySync<RepoTypeModel>,
    /// The model's folder in the cache.
    folder: PathBuf,
    /// The model's folder of lock files, in which Python looks for no files of the model.
    locks: PathBuf,
    commit: OnceCell<String>,
    is_offline: Cell<bool>,
}

impl Repository {
    pub fn new(owner: &str, name: &str) -> Result<Self> {
        let (cache, model) = (
            hf_hub::resolve_cache_dir(),
            format!("models--{owner}--{name}"),
        );
        let folder = cache.join(&model);
        let cached = fs::read_to_string(folder.join("refs/main")).unwrap_or_default();
        let cached = Some(cached.trim().to_owned()).filter(|text| is_commit(text));
        // The client does not read this variable itself.
        let offline = std::env::var("HF_HUB_OFFLINE").unwrap_or_default();
        Ok(Self {
            hub: HFClientSync::new()?.model(owner, name),
            folder,
            locks: cache.join(".locks").join(model),
            commit: cached.map(OnceCell::from).unwrap_or_default(),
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
        let Some(commit) = self.commit(file)? else {
            return Ok(None);
        };
        let [path, mark_of_absence] =
            ["snapshots", ".no_exist"].map(|part| self.folder.join(part).join(commit).join(file));
        if !path.exists() && !mark_of_absence.exists() && !self.is_offline() {
            let lock = File::create(with_parents(&self.locks.join("download.lock"))?)?;
            lock.lock()?;
            // The name is fixed, so that the next run clears what a killed one left.
            let staging = self.locks.join("download");
            let outcome = self.download(file, commit, &staging, &path);
            let _ = fs::remove_dir_all(staging);
            outcome?;
            if !path.exists() && !self.is_offline() {
                File::create(with_parents(&mark_of_absence)?)?;
            }
        }
        Ok(path.exists().then_some(path))
    }

    /// The commit of this run. The hub names its newest in the answer about any file that it has.
    fn commit(&self, file: &str) -> Result<Option<&str>> {
        if self.commit.get().is_none() && !self.is_offline() {
            let commit = match self.hub.get_file_metadata().filepath(file).send() {
                Ok(metadata) => metadata.commit_hash,
                // The answer about a file in LFS comes from a server that knows no commits.
                Err(HFError::MalformedResponse { .. }) => {
                    self.hub.info().send()?.sha.unwrap_or_default()
                }
                Err(error) => return self.excuse(error).map(|()| None),
            };
            ensure!(
                is_commit(&commit),
                "the hub must name a commit of 40 hex digits, got {commit:?}"
            );
            self.commit.get_or_init(|| commit);
        }
        Ok(self.commit.get().map(String::as_str))
    }

    /// Puts the whole file at `path`, unless the model has none.
    fn download(&self, file: &str, commit: &str, staging: &Path, path: &Path) -> Result<()> {
        if path.exists() {
            // Another run held the lock, and has fetched it.
            return Ok(());
        }
        let announced = Arc::new(OnceLock::new());
        let request = self.hub.download_file().filename(file).revision(commit);
        let answer = (request.local_dir(staging))
            .progress(Transfer(Progress::new(file, 0), announced.clone()))
            .send();
        let (staged, expected) = match (answer, announced.get()) {
            (Err(error), None) => return self.excuse(error),
            (Err(error), Some(_)) => return Err(anyhow!("{error}")),
            (Ok(staged), expected) => (staged, expected.copied().unwrap_or(0)),
        };
        // A proxy's own page comes with a status of success.
        let got = staged.metadata()?.len();
        ensure!(
            got == expected || expected == 0,
            "it must have the {expected} bytes that the hub announced, got {got}"
        );
        fs::rename(staged, with_parents(path)?)?;
        let main = self.folder.join("refs/main");
        if !fs::read_to_string(&main).is_ok_and(|text| is_commit(text.trim())) {
            fs::write(with_parents(&main)?, commit)?;
        }
        Ok(())
    }

    /// Lets a run go on without a file if the hub says that there is none, or cannot be reached.
    fn excuse(&self, error: HFError) -> Result<()> {
        match error {
            // The client gives this for every 404, also one about the commit or from a CDN.
            HFError::EntryNotFound {
                context: Some(answer),
                ..
            } => match answer.error_code.as_deref() {
                None | Some("EntryNotFound") if answer.url.contains("/resolve/") => Ok(()),
                Some("RevisionNotFound") => Err(anyhow!(
                    "the hub no longer has the commit that is in the cache: delete {:?}",
                    self.folder
                )),
                code => Err(anyhow!("{} {}", answer.status, code.unwrap_or_default())),
            },
            // A cache that another tool filled does not record which files the model lacks.
            HFError::Request { source, .. } if source.is_connect() => {
                tell(format!("note: the hub is out of reach ({source})"));
                self.is_offline.set(true);
                Ok(())
            }
            error => Err(anyhow!("{error}")),
        }
    }
}

fn is_commit(text: &str) -> bool {
    text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Makes the folders that a new file needs.
fn with_parents(path: &Path) -> std::io::Result<&Path> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(path)
}

/// Shows a download, and keeps the size that the hub announces for a file that it has.
struct Transfer(Progress, Arc<OnceLock<u64>>);

impl ProgressHandler for Transfer {
    fn on_progress(&self, event: &ProgressEvent) {
        let (Self(bar, announced), ProgressEvent::Download(event)) = (self, event) else {
            return;
        };
        match event {
            DownloadEvent::Start { total_bytes, .. } => {
                bar.set_length(*announced.get_or_init(|| *total_bytes));
            }
            DownloadEvent::Progress { files } => files
                .iter()
                .for_each(|file| bar.set_position(file.bytes_completed)),
            DownloadEvent::AggregateProgress {
                bytes_completed, ..
            } => bar.set_position(*bytes_completed),
            DownloadEvent::Complete => {}
        }
    }
}
