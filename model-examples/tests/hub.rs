//! Downloads and the cache, against a mock of the hub on loopback.

#[path = "../../tests/common/mod.rs"]
mod common;

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Output, Stdio};

use anyhow::Result;
use libtest_mimic::{Arguments, Trial};
use tempfile::TempDir;

const OLD: &str = "0123456789abcdef0123456789abcdef01234567";
const NEW: &str = "fedcba9876543210fedcba9876543210fedcba98";
const LLAMA: &str = "llama --cpu --model tiny/llama --max-tokens 4";
const TEMPLATE: &str = "chat_template.jinja";
const ERROR_PAGE: &[u8] = b"<html>Try again later.</html>";

macro_rules! named {
    ($($test:ident,)*) => { [$((stringify!($test), $test as fn() -> Result<()>)),*] };
}

/// Some sandboxes have no loopback, and Rust's own harness cannot ignore a test at run time.
fn main() -> ExitCode {
    let has_loopback = TcpListener::bind("127.0.0.1:0")
        .and_then(|listener| TcpStream::connect(listener.local_addr()?))
        .is_ok();
    let trials = named![
        a_model_that_has_run_before_asks_the_hub_nothing,
        a_download_that_fails_leaves_nothing_behind,
        a_commit_during_a_run_does_not_change_its_files,
        a_later_commit_leaves_a_cache_that_works_offline,
        a_commit_that_the_hub_has_lost_is_not_a_model_without_a_template,
        files_may_come_from_a_server_that_names_no_commit,
        hf_hub_offline_is_honoured,
        a_hub_that_is_out_of_reach_leaves_the_cache,
    ]
    .map(|(name, test)| {
        Trial::test(name, move || {
            Ok(test().map_err(|error| format!("{error:#}"))?)
        })
        .with_ignored_flag(!has_loopback)
    });
    libtest_mimic::run(&Arguments::from_args(), trials.into()).exit_code()
}

fn tiny_llama() -> PathBuf {
    common::fixtures().join("tiny_models/llama")
}

#[derive(Debug)]
struct Request {
    method: String,
    /// Both are empty in a request that is not for a file of the model.
    revision: String,
    file: String,
}

struct Response {
    status: u16,
    headers: String,
    /// What `content-length` claims.
    length: usize,
    body: Vec<u8>,
}

impl Response {
    fn new(status: u16, headers: &str, body: &[u8]) -> Self {
        Self {
            status,
            headers: headers.into(),
            length: body.len(),
            body: body.into(),
        }
    }

    /// The tiny Llama's file, from a hub whose newest commit is `main`.
    fn usual(request: &Request, main: &str) -> Self {
        let commit = request.revision.replace("main", main);
        let headers = format!("x-repo-commit: {commit}\r\netag: \"{}\"\r\n", request.file);
        match fs::read(tiny_llama().join(&request.file)) {
            Ok(content) => Self::new(200, &headers, &content),
            // As from some mirrors, this names no commit.
            Err(_) => Self::new(404, "", b""),
        }
    }
}

/// A cache, and a hub that answers only while a command runs.
struct Hub {
    cache: TempDir,
    listener: TcpListener,
}

impl Hub {
    fn new() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        listener.set_nonblocking(true)?;
        let cache = TempDir::new()?;
        Ok(Self { cache, listener })
    }

    /// With a cache that another tool has filled at the commit `OLD`.
    fn with_cached_model() -> Result<Self> {
        let hub = Self::new()?;
        let snapshot = hub.path(&format!("snapshots/{OLD}"));
        fs::create_dir_all(&snapshot)?;
        fs::create_dir(hub.path("refs"))?;
        fs::write(hub.path("refs/main"), OLD)?;
        for entry in tiny_llama().read_dir()? {
            let entry = entry?;
            fs::write(snapshot.join(entry.file_name()), fs::read(entry.path())?)?;
        }
        Ok(hub)
    }

    fn path(&self, file: &str) -> PathBuf {
        self.cache.path().join("models--tiny--llama").join(file)
    }

    fn command(&self, command_line: &str) -> Result<Command> {
        let mut words = command_line.split(' ');
        let mut command = common::example(words.next().unwrap());
        // Neither the user's token nor a proxy may take part. Windows needs its other variables.
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("HF_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        let endpoint = format!("http://{}", self.listener.local_addr()?);
        command
            .args(words)
            .env("NO_PROXY", "127.0.0.1")
            .env("HF_HOME", self.cache.path())
            .env("HF_HUB_CACHE", self.cache.path())
            .env("HF_ENDPOINT", endpoint);
        Ok(command)
    }

    fn serve(
        &self,
        command: &mut Command,
        mut respond: impl FnMut(&Request) -> Response,
    ) -> Result<(Output, Vec<Request>)> {
        let command = command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let (mut child, mut requests) = (command.spawn()?, Vec::new());
        while child.try_wait()?.is_none() {
            match self.listener.accept() {
                Ok((stream, _)) => requests.push(answer(stream, &mut respond)?),
                Err(_) => std::thread::sleep(std::time::Duration::from_millis(2)),
            }
        }
        Ok((child.wait_with_output()?, requests))
    }

    /// Expects success from a hub that works, and returns stdout and the requests.
    fn run(&self, command_line: &str, main: &str) -> Result<(Vec<u8>, Vec<Request>)> {
        let usual = |request: &Request| Response::usual(request, main);
        let (output, requests) = self.serve(&mut self.command(command_line)?, usual)?;
        assert!(output.status.success(), "{output:?}");
        Ok((output.stdout, requests))
    }
}

fn answer(mut stream: TcpStream, respond: impl FnOnce(&Request) -> Response) -> Result<Request> {
    stream.set_nonblocking(false)?;
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let lines: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let words: Vec<_> = lines[0].split(' ').collect();
    let place = words[1].strip_prefix("/tiny/llama/resolve/");
    let (revision, file) = place.and_then(|x| x.split_once('/')).unwrap_or_default();
    let request = Request {
        method: words[0].into(),
        revision: revision.into(),
        file: file.into(),
    };
    let response = respond(&request);
    write!(
        stream,
        "HTTP/1.1 {} Mock\r\nconnection: close\r\ncontent-length: {}\r\n{}\r\n",
        response.status, response.length, response.headers
    )?;
    if request.method == "GET" {
        stream.write_all(&response.body)?;
    }
    Ok(request)
}

/// The names of the files under `folder`.
fn names_under(folder: &Path) -> Result<BTreeSet<String>> {
    let mut names = BTreeSet::new();
    for entry in folder.read_dir()? {
        let entry = entry?;
        match entry.path().is_dir() {
            true => names.extend(names_under(&entry.path())?),
            false => names.extend(entry.file_name().into_string()),
        }
    }
    Ok(names)
}

fn answer_from_the_folder() -> Result<Vec<u8>> {
    let mut llama = common::example("llama");
    llama.args(["--cpu", "--max-tokens", "4", "--model"]);
    Ok(llama.arg(tiny_llama()).output()?.stdout)
}

fn a_model_that_has_run_before_asks_the_hub_nothing() -> Result<()> {
    let expected = answer_from_the_folder()?;
    for hub in [Hub::new()?, Hub::with_cached_model()?] {
        let (text, requests) = hub.run(LLAMA, OLD)?;
        assert!(text == expected && !requests.is_empty());
        let (text, requests) = hub.run(LLAMA, OLD)?;
        assert!(text == expected && requests.is_empty(), "{requests:?}");
        assert!(hub.run("inspect tiny/llama", OLD)?.1.is_empty());
    }
    Ok(())
}

fn a_download_that_fails_leaves_nothing_behind() -> Result<()> {
    let expected = answer_from_the_folder()?;
    for file in ["config.json", TEMPLATE, "model.safetensors"] {
        let hub = Hub::new()?;
        // 200 is a proxy's own page, and `None` a connection that breaks.
        for status in [Some(403), Some(404), Some(501), Some(200), None] {
            let (output, _) = hub.serve(&mut hub.command(LLAMA)?, |request| {
                let mut response = Response::usual(request, OLD);
                match status {
                    _ if request.method != "GET" || request.file != file => {}
                    Some(status) => response = Response::new(status, "", ERROR_PAGE),
                    None => response.body.truncate(100),
                }
                response
            })?;
            let stderr = String::from_utf8(output.stderr)?;
            assert_eq!(output.status.code(), Some(1), "{status:?}: {stderr}");
            assert!(stderr.contains(&format!("its {file} from")), "{stderr}");
            let left = names_under(hub.cache.path())?;
            assert!(!left.iter().any(|name| name.contains(file)), "{left:?}");
        }
        assert_eq!(hub.run(LLAMA, OLD)?.0, expected);
    }
    Ok(())
}

fn a_commit_during_a_run_does_not_change_its_files() -> Result<()> {
    let (hub, mut mains) = (Hub::new()?, [OLD].into_iter());
    let moving = |request: &Request| Response::usual(request, mains.next().unwrap_or(NEW));
    let (output, requests) = hub.serve(&mut hub.command(LLAMA)?, moving)?;
    assert!(output.status.success(), "{output:?}");
    assert!(requests[1..].iter().all(|request| request.revision == OLD));
    assert_eq!(fs::read_to_string(hub.path("refs/main"))?, OLD);
    Ok(())
}

fn a_later_commit_leaves_a_cache_that_works_offline() -> Result<()> {
    let hub = Hub::new()?;
    hub.run("inspect tiny/llama", OLD)?;
    let (_, requests) = hub.run(LLAMA, NEW)?;
    assert!(requests.iter().all(|request| request.revision == OLD));
    assert_eq!(hub.path("snapshots").read_dir()?.count(), 1);
    let offline = hub.command(LLAMA)?.env("HF_HUB_OFFLINE", "1").output()?;
    assert_eq!(offline.stdout, answer_from_the_folder()?);
    Ok(())
}

fn a_commit_that_the_hub_has_lost_is_not_a_model_without_a_template() -> Result<()> {
    let hub = Hub::with_cached_model()?;
    fs::remove_file(hub.path(&format!("snapshots/{OLD}/{TEMPLATE}")))?;
    let lost = |_: &Request| Response::new(404, "x-error-code: RevisionNotFound\r\n", b"");
    let (output, _) = hub.serve(&mut hub.command(LLAMA)?, lost)?;
    let stderr = String::from_utf8(output.stderr)?;
    assert!(
        !output.status.success() && stderr.contains("delete"),
        "{stderr}"
    );
    fs::remove_dir_all(hub.path(""))?;
    assert_eq!(hub.run(LLAMA, NEW)?.0, answer_from_the_folder()?);
    Ok(())
}

fn files_may_come_from_a_server_that_names_no_commit() -> Result<()> {
    let hub = Hub::new()?;
    let info = format!(r#"{{"id": "tiny/llama", "sha": "{OLD}"}}"#);
    let (output, _) = hub.serve(&mut hub.command(LLAMA)?, |request| match &*request.file {
        "" => Response::new(200, "", info.as_bytes()),
        _ => Response {
            headers: "etag: \"1\"\r\n".into(),
            ..Response::usual(request, OLD)
        },
    })?;
    assert_eq!(output.stdout, answer_from_the_folder()?, "{output:?}");
    Ok(())
}

fn hf_hub_offline_is_honoured() -> Result<()> {
    let hub = Hub::with_cached_model()?;
    let mut command = hub.command(LLAMA)?;
    let usual = |request: &Request| Response::usual(request, OLD);
    let (output, requests) = hub.serve(command.env("HF_HUB_OFFLINE", "1"), usual)?;
    assert!(output.status.success() && requests.is_empty());
    let mut other = hub.command("inspect tiny/other")?;
    let error = String::from_utf8(other.env("HF_HUB_OFFLINE", "1").output()?.stderr)?;
    let words = ["error: ", "tiny/other", "config.json", "offline"];
    assert!(words.iter().all(|word| error.contains(word)), "{error}");
    Ok(())
}

fn a_hub_that_is_out_of_reach_leaves_the_cache() -> Result<()> {
    let hub = Hub::with_cached_model()?;
    let mut command = hub.command(LLAMA)?;
    drop(hub.listener);
    let output = command.output()?;
    let stderr = String::from_utf8(output.stderr)?;
    assert!(output.status.success(), "{stderr}");
    assert_eq!(stderr.matches("out of reach").count(), 1);
    Ok(())
}
