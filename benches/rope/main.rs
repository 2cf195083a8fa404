//! Times the op against a plain copy of the same bytes and against a peer, and prints one table.

mod caches;
mod cases;
mod company;
mod drop_in;
mod layer;
mod row;
mod timing;
mod training;
mod workload;

use std::time::Instant;

use anyhow::{Result, ensure};
use candle_core::Device;
use candle_rope::KernelPath;
use clap::Parser;

use caches::{Conversion, Move};
use cases::Case;
use company::Threads;
use drop_in::DropIn;
use layer::{AcrossHeads, Layer};
use row::Row;
use training::Training;

/// An allocator that keeps its pages, so that a large new tensor takes no page faults.
#[cfg(with_mimalloc)]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Parser)]
#[command(about = "Times candle-rope against a copy and a peer, and prints a Markdown table")]
struct Args {
    /// Runs only the rows that contain all of these, such as `"in place" bf16 " 512 "`.
    filters: Vec<String>,
    /// Stays on the CPU in a GPU build.
    #[arg(long)]
    cpu: bool,
    /// Passed by `cargo bench`.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let device = match args.cpu {
        false if cfg!(feature = "cuda") => Device::new_cuda(0)?,
        false if cfg!(feature = "metal") => Device::new_metal(0)?,
        _ => Device::Cpu,
    };
    let rows = boxed(Case::all(&device))
        .chain(boxed(Layer::all(&device)))
        .chain(boxed(AcrossHeads::all(&device)))
        .chain(boxed(DropIn::all()))
        .chain(boxed(Conversion::all()))
        .chain(boxed(Move::all()))
        .chain(boxed(Training::all(&device)))
        .chain(boxed(Threads::all().filter(|_| device.is_cpu())));
    println!("{}", row::HEADER);
    for row in rows {
        let label = row.label();
        if args.filters.iter().all(|filter| label.contains(filter)) {
            let times = row.measure(&device)?;
            require_kernels(&device)?;
            println!("{label} {}", times.cells());
        }
    }
    Ok(())
}

fn boxed(rows: impl IntoIterator<Item: Row + 'static>) -> impl Iterator<Item = Box<dyn Row>> {
    rows.into_iter().map(|row| Box::new(row) as _)
}

/// The portable path's times must not pass for those of the kernels.
fn require_kernels(device: &Device) -> Result<()> {
    if let KernelPath::Portable { reason, .. } = KernelPath::of(device)? {
        let is_asked = std::env::var_os("CANDLE_ROPE_GPU").is_some_and(|path| path == "portable");
        ensure!(is_asked, "the kernels are not in use, because {reason}");
    }
    Ok(())
}
