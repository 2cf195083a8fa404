//! A model in the hub's cache runs with no network.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use anyhow::Result;
use tempfile::TempDir;

use crate::common;
use crate::support::{assert_refused, fixture};

const REVISION: &str = "0123456789abcdef0123456789abcdef01234567";

/// A cache that holds the tiny Llama as `tiny/llama`, and a hub that answers only when told to.
struct Hub {
    cache: TempDir,
    listener: TcpListener,
}

impl Hub {
    fn new() -> Result<Self> {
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

    /// Answers a request, if one is waiting, with a bare "not found".
    fn was_asked(&self) -> Result<bool> {
        let Ok((mut stream, _)) = self.listener.accept() else {
            return Ok(false);
        };
        stream.set_nonblocking(false)?;
        let lines = BufReader::new(&stream).lines().map_while(Result::ok);
        lines.take_while(|line| !line.is_empty()).for_each(drop);
        write!(
            stream,
            "HTTP/1.1 404 Not Found\r\nconnection: close\r\n\r\n"
        )?;
        Ok(true)
    }

    /// Expects success, and returns the number of requests.
    fn serve(&self, command: &mut Command) -> Result<usize> {
        let (mut child, mut requests) = (
            command
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?,
            0,
        );
        while child.try_wait()?.is_none() {
            requests += usize::from(self.was_asked()?);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        assert!(child.wait()?.success());
        Ok(requests)
    }
}

const LLAMA: &str = "llama --cpu --model tiny/llama --max-tokens 1";

#[test]
fn a_model_that_has_run_before_asks_the_hub_nothing() -> Result<()> {
    let probe = TcpListener::bind("127.0.0.1:0")?;
    if let Err(error) = TcpStream::connect(probe.local_addr()?) {
        eprintln!("not checked: this machine has no loopback for the mock hub ({error})");
        return Ok(());
    }
    let hub = Hub::new()?;
    assert!(hub.serve(&mut hub.command(LLAMA)?)? > 0);
    assert_eq!(hub.serve(&mut hub.command(LLAMA)?)?, 0);
    assert_eq!(hub.serve(&mut hub.command("inspect tiny/llama")?)?, 0);
    Ok(())
}

#[test]
fn hf_hub_offline_is_honoured() -> Result<()> {
    let hub = Hub::new()?;
    assert_eq!(
        hub.serve(hub.command(LLAMA)?.env("HF_HUB_OFFLINE", "1"))?,
        0
    );
    let mut other = hub.command("inspect tiny/other")?;
    other.env("HF_HUB_OFFLINE", "1");
    assert_refused(other, &["tiny/other", "config.json", "offline"]);
    Ok(())
}

#[test]
fn a_hub_that_is_out_of_reach_leaves_the_cache() -> Result<()> {
    let hub = Hub::new()?;
    let mut command = hub.command(LLAMA)?;
    drop(hub.listener);
    let output = command.output()?;
    let stderr = String::from_utf8(output.stderr)?;
    assert!(output.status.success(), "{stderr}");
    assert_eq!(stderr.matches("out of reach").count(), 1);
    Ok(())
}
