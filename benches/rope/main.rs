//! Times the op against a plain copy of the same bytes and against a peer, and prints one table.

mod cases;
mod timing;
mod workload;

use anyhow::Result;
use candle_core::Device;
use clap::Parser;

use cases::Case;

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
    println!(
        "| call | dtype | pairing | tokens | ours, µs | copy, µs | ours / copy | peer | peer, µs \
         | peer / ours |\n|---|---|---|--:|--:|--:|--:|---|--:|--:|"
    );
    for case in Case::all(&device) {
        let label = case.label();
        if !args.filters.iter().all(|filter| label.contains(filter)) {
            continue;
        }
        let (ours, peer_name, peer) = case.contestants(&device)?;
        let mut contestants = vec![ours, peer];
        contestants.extend(workload::copies(case.bytes(), &device)?);
        let times = timing::median_microseconds(&mut contestants, &device)?;
        let (ours, peer) = (times[0], times[1]);
        let copy = times[2..].iter().copied().fold(f64::INFINITY, f64::min);
        println!(
            "{label} {ours:.2} | {copy:.2} | {:.2} | {peer_name} | {peer:.2} | {:.2} |",
            ours / copy,
            peer / ours
        );
    }
    Ok(())
}
