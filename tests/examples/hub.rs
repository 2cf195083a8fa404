//! A model in the hub's cache runs with no network.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;

use crate::common;
use crate::support::{assert_refused, fixture};

const REVISION: &str = "0123456789abcdef0123456789abcdef01234567";
const ABSENT: [&str; 2] = ["chat_template.json", "generation_config.json"];

/// A cache that holds the tiny Llama as `tiny/llama`, and a hub that never answers.
struct Hub {
    cache: TempDir,
    listener: TcpListener,
}

impl Hub {
    fn new(known_absent: &[&str]) -> Result<Self> {
        let cache = TempDir::new()?;
        let write = |path: String, content: &[u8]| {
            let path = cache.path().join("models--tiny--llama").join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content))
        };
        write("refs/main".into(), REVISION.as_bytes())?;
        for entry in fixture("llama").read_dir()? {
            let entry = entry?;
            let name = entry.file_name().into_string().unwrap();
            write(
                format!("snapshots/{REVISION}/{name}"),
                &fs::read(entry.path())?,
            )?;
        }
        for name in known_absent {
            write(format!(".no_exist/{REVISION}/{name}"), b"")?;
        }
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        Ok(Self { cache, listener })
    }

    fn command(&self, command_line: &str) -> Result<Command> {
        let mut words = command_line.split(' ');
        let mut command = common::example(words.next().unwrap());
        command
            .args(words)
            .env_clear()
            .env("HF_HOME", self.cache.path())
            .env("HF_HUB_CACHE", self.cache.path())
            .env(
                "HF_ENDPOINT",
                format!("http://{}", self.listener.local_addr()?),
            )
            .envs(std::env::vars().filter(|(name, _)| name.ends_with("PATH")));
        Ok(command)
    }

    fn was_asked(&self) -> bool {
        self.listener.accept().is_ok()
    }
}

const LLAMA: &str = "llama --cpu --model tiny/llama --max-tokens 1";

/// Returns stderr.
fn succeed(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    let stderr = String::from_utf8(output.stderr)?;
    assert!(output.status.success(), "{stderr}");
    Ok(stderr)
}

#[test]
fn a_model_that_has_run_before_asks_the_hub_nothing() -> Result<()> {
    let hub = Hub::new(&ABSENT)?;
    succeed(&mut hub.command(LLAMA)?)?;
    succeed(&mut hub.command("inspect tiny/llama")?)?;
    assert!(!hub.was_asked());
    Ok(())
}

#[test]
fn hf_hub_offline_is_honoured() -> Result<()> {
    let hub = Hub::new(&[])?;
    succeed(hub.command(LLAMA)?.env("HF_HUB_OFFLINE", "1"))?;
    let mut other = hub.command("inspect tiny/other")?;
    other.env("HF_HUB_OFFLINE", "1");
    assert_refused(other, &["tiny/other", "config.json", "offline"]);
    assert!(!hub.was_asked());
    Ok(())
}

#[test]
fn a_hub_that_is_out_of_reach_leaves_the_cache() -> Result<()> {
    let hub = Hub::new(&[])?;
    let mut command = hub.command(LLAMA)?;
    drop(hub.listener);
    assert_eq!(succeed(&mut command)?.matches("out of reach").count(), 1);
    Ok(())
}
