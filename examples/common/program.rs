//! What every example does first and last: choose a device, and report how it ended.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use candle_core::Device;
use candle_rope::KernelPath;

#[derive(clap::Args)]
pub struct DeviceFlag {
    /// Use the CPU even when built with the cuda or metal feature
    #[arg(long)]
    cpu: bool,
}

impl DeviceFlag {
    pub fn open(&self) -> Result<Device> {
        let device = match self.cpu {
            false if cfg!(feature = "cuda") => Device::new_cuda(0),
            false if cfg!(feature = "metal") => Device::new_metal(0),
            _ => Ok(Device::Cpu),
        };
        let device = device.context("cannot open the GPU (--cpu runs without it)")?;
        if let KernelPath::Portable { reason, .. } = KernelPath::of(&device)? {
            tell(format!("warning: RoPE runs without its kernels: {reason}"));
        }
        Ok(device)
    }
}

/// A call that the library's errors may recommend, and what stands for it on the command line.
pub type Hint = (&'static str, &'static str);

/// Ends the program, with one line on stderr if it failed.
pub fn exit(outcome: Result<()>, hints: &[Hint]) -> ExitCode {
    let Some(error) = outcome.err().filter(|error| !is_closed_stdout(error)) else {
        return ExitCode::SUCCESS;
    };
    // Under RUST_BACKTRACE, Candle adds further lines to its messages.
    let message = format!("{error:#}");
    let mut line = message.lines().next().unwrap_or_default().to_owned();
    for (call, here) in hints {
        line = line.replacen(call, &format!("{call} (here, {here})"), 1);
    }
    tell(format!("error: {line}"));
    ExitCode::FAILURE
}

/// Whether the reader of stdout has left, as `head` does once it has enough. Only writes to stdout
/// fail with a bare `io::Error`: a download's broken pipe comes with its context, and is a failure.
fn is_closed_stdout(error: &anyhow::Error) -> bool {
    let outermost = error.chain().next().and_then(|error| error.downcast_ref());
    outermost.is_some_and(|error: &io::Error| error.kind() == ErrorKind::BrokenPipe)
}

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic when nobody reads that.
pub fn tell(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}
