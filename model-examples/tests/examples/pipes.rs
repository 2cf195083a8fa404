//! The examples in a pipeline whose reader has left.

use std::io::{Error, ErrorKind, PipeWriter};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result};
use serde_json::json;

use crate::common;
use crate::support::{Model, fixture};

#[path = "../../../examples/common/program.rs"]
#[expect(dead_code, reason = "only the exit is tested")]
mod program;

fn closed_pipe() -> Result<PipeWriter> {
    let (_reader, writer) = std::io::pipe()?;
    Ok(writer)
}

fn example(name: &str, args: &[&str]) -> Command {
    let mut command = common::example(name);
    command.current_dir(fixture("llama")).args(args);
    command
}

#[test]
fn a_closed_stdout_ends_every_example_quietly() -> Result<()> {
    let (llama, qwen2_vl) = (Model::tiny("llama")?, Model::tiny("qwen2_vl")?);
    llama.write("text.txt", "some text to measure")?;
    for mut command in [
        llama.command(&["--prompt", "hello"]),
        llama.command(&["--perplexity", "text.txt"]),
        qwen2_vl.command(&["--prompt", "hello"]),
        example("inspect", &["config.json"]),
        example("inspect", &["config.json", "--json"]),
        example("rotate", &["--help"]),
    ] {
        let output = command.stdout(closed_pipe()?).output()?;
        let stderr = String::from_utf8(output.stderr)?;
        assert!(output.status.success(), "{command:?}: {stderr}");
        assert!(!stderr.contains("error"), "{command:?}: {stderr}");
    }
    Ok(())
}

#[test]
fn rotate_needs_no_reader_for_its_notes() -> Result<()> {
    let model = Model::tiny("llama")?;
    let unused = json!({ "rope_scaling": { "rope_type": "linear", "factor": 2, "beta_fast": 16 } });
    model.set("config.json", &unused)?;
    let mut rotate = common::example("rotate");
    rotate.args("--cpu --config config.json --input input.safetensors --output out".split(' '));
    rotate.current_dir(model.path(""));
    assert!(String::from_utf8(rotate.output()?.stderr)?.contains("note: "));
    assert!(rotate.stderr(closed_pipe()?).status()?.success());
    Ok(())
}

#[test]
fn any_other_broken_pipe_is_a_failure() {
    let download = Err(Error::from(ErrorKind::BrokenPipe)).context("cannot download");
    assert_eq!(program::exit(download, &[]), ExitCode::FAILURE);
}

#[test]
fn a_closed_stderr_changes_nothing() -> Result<()> {
    let model = Model::tiny("llama")?;
    for (args, status) in [(["--max-tokens", "2"], 0), (["--dtype", "bf16"], 1)] {
        let output = model.command(&args).stderr(closed_pipe()?).output()?;
        assert_eq!(output.status.code(), Some(status));
    }
    Ok(())
}
