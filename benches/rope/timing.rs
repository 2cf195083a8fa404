//! Times several calls in turn, so that a change in the machine's speed touches all alike.

use std::time::Duration;

use candle_core::{Device, Result};

use crate::Instant;

const ROUNDS: usize = 21;
/// Long enough to hide the clock, and for the threads of the previous contestant to stop spinning.
const CPU_SAMPLE: Duration = Duration::from_millis(3);
/// Each wait for a GPU empties its memory pool, so a sample must also hide filling that again.
const GPU_SAMPLE: Duration = Duration::from_millis(25);
/// A longer call does not feel what the previous contestant left in the caches, and needs no warm-up.
const LONG_MICROSECONDS: f64 = 30e3;

pub type Call = Box<dyn FnMut() -> Result<()>>;

/// The median time of one call, for each contestant.
pub fn median_microseconds(contestants: &mut [Call], device: &Device) -> Result<Vec<f64>> {
    let counts = (contestants.iter_mut())
        .map(|call| calls_per_sample(call, device))
        .collect::<Result<Vec<_>>>()?;
    let mut samples = vec![Vec::<f64>::new(); contestants.len()];
    for _ in 0..ROUNDS {
        for ((call, &count), samples) in contestants.iter_mut().zip(&counts).zip(&mut samples) {
            let is_long = samples.last().is_some_and(|&last| last > LONG_MICROSECONDS);
            if device.is_cpu() && !is_long {
                sample(call, count, device)?;
            }
            samples.push(1e6 * sample(call, count, device)?.as_secs_f64() / f64::from(count));
        }
    }
    Ok(samples.into_iter().map(median).collect())
}

fn median(mut samples: Vec<f64>) -> f64 {
    let middle = samples.len() / 2;
    *samples.select_nth_unstable_by(middle, f64::total_cmp).1
}

fn calls_per_sample(call: &mut Call, device: &Device) -> Result<u32> {
    let wanted = match device {
        Device::Cpu => CPU_SAMPLE,
        _ => GPU_SAMPLE,
    };
    // The first call may compile kernels, start threads and map memory.
    sample(call, 1, device)?;
    let mut count = 1;
    // A sample can be slow by chance, so the count stands only when two in a row are long enough.
    while sample(call, count, device)? < wanted || sample(call, count, device)? < wanted {
        count += count.div_ceil(2);
    }
    Ok(count)
}

fn sample(call: &mut Call, count: u32, device: &Device) -> Result<Duration> {
    let start = Instant::now();
    (0..count).try_for_each(|_| call())?;
    device.synchronize()?;
    Ok(start.elapsed())
}
