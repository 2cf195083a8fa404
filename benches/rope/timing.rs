//! Times several calls in turn, so that a change in the machine's speed touches all alike.

use std::time::{Duration, Instant};

use candle_core::{Device, Result};

const ROUNDS: usize = 21;
/// Long enough to hide the clock, and a GPU's wait at the end.
const SAMPLE: Duration = Duration::from_millis(3);
/// Long enough for the threads of the previous contestant to stop spinning.
const WARM_UP: Duration = Duration::from_millis(3);

pub type Call = Box<dyn FnMut() -> Result<()>>;

/// The median time of one call, for each contestant.
pub fn median_microseconds(contestants: &mut [Call], device: &Device) -> Result<Vec<f64>> {
    let mut samples = vec![Vec::new(); contestants.len()];
    for _ in 0..ROUNDS {
        for (call, samples) in contestants.iter_mut().zip(&mut samples) {
            seconds_per_call(call, WARM_UP, device)?;
            samples.push(1e6 * seconds_per_call(call, SAMPLE, device)?);
        }
    }
    let median =
        |mut samples: Vec<f64>| *samples.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
    Ok(samples.into_iter().map(median).collect())
}

fn seconds_per_call(call: &mut Call, at_least: Duration, device: &Device) -> Result<f64> {
    let (start, mut calls) = (Instant::now(), 0);
    while start.elapsed() < at_least {
        let batch = calls / 2 + 1;
        (0..batch).try_for_each(|_| call())?;
        device.synchronize()?;
        calls += batch;
    }
    Ok(start.elapsed().as_secs_f64() / f64::from(calls))
}
