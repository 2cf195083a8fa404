//! No mix of threads, argument orders and shared storage deadlocks or loses an update.

use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use super::*;

/// Runs each job on a thread of its own. The wait only turns a deadlock into a failure.
fn finish_all(jobs: Vec<Box<dyn FnOnce() -> Result<()> + Send>>) -> Result<()> {
    let (sender, receiver) = channel();
    let count = jobs.len();
    for job in jobs {
        let sender = sender.clone();
        std::thread::spawn(move || sender.send(job()));
    }
    drop(sender);
    (0..count).try_for_each(|_| match receiver.recv_timeout(Duration::from_secs(300)) {
        Ok(result) => result,
        Err(RecvTimeoutError::Timeout) => panic!("deadlock"),
        Err(RecvTimeoutError::Disconnected) => panic!("a job panicked"),
    })
}

/// `rounds` calls of `step` on two tensors.
fn repeat(
    rounds: usize,
    (a, b): (&Tensor, &Tensor),
    step: impl Fn(&Tensor, &Tensor) -> Result<()> + Send + 'static,
) -> Box<dyn FnOnce() -> Result<()> + Send> {
    let (a, b) = (a.clone(), b.clone());
    Box::new(move || (0..rounds).try_for_each(|_| step(&a, &b)))
}

#[test]
fn every_in_place_turn_counts_in_either_argument_order() -> Result<()> {
    let rope = embedding(DEFAULT, CPU)?;
    // The second size is past the point where the op itself uses threads.
    for (tokens, rounds) in [(1, 500), (1100, 3)] {
        let wide = |heads| noise(&[1, heads, tokens, HEAD_DIM], 1, CPU)?.to_dtype(DType::F64);
        let packed = wide(4)?;
        for (a, b) in [
            (wide(2)?, wide(2)?),
            (packed.narrow(1, 0, 2)?, packed.narrow(1, 2, 2)?),
        ] {
            let wanted = rope.shift(8 * rounds as i64)?.apply(&a, &b)?;
            let mut jobs = Vec::new();
            for pair in [(&a, &b), (&b, &a)].repeat(4) {
                let (writer, reader) = (rope.shift(1)?, rope.shift(1)?);
                jobs.push(repeat(rounds, pair, move |a, b| {
                    writer.apply_in_place(a, b)
                }));
                jobs.push(repeat(rounds, pair, move |a, b| {
                    reader.apply(a, b).map(drop)
                }));
            }
            finish_all(jobs)?;
            assert!(distance(&a, &wanted.0) + distance(&b, &wanted.1) < 1e-10);
        }
    }
    Ok(())
}

#[test]
fn candle_ops_that_lock_in_their_own_order_run_alongside() -> Result<()> {
    let shift = embedding(DEFAULT, CPU)?.shift(1)?;
    let (a, b) = (
        noise(&[1, 1, 1, HEAD_DIM], 1, CPU)?,
        noise(&[1, 1, 1, HEAD_DIM], 2, CPU)?,
    );
    for copied in [(&a, &b), (&b, &a)] {
        let mut jobs = vec![repeat(5000, copied, |to, from| to.slice_set(from, 0, 0))];
        for pair in [(&a, &b), (&b, &a)] {
            let (in_place, into) = (shift.clone(), shift.clone());
            jobs.push(repeat(2000, pair, move |a, b| {
                in_place.apply_in_place(a, b)
            }));
            jobs.push(repeat(2000, pair, move |a, b| into.apply_one_into(a, b)));
        }
        finish_all(jobs)?;
    }
    Ok(())
}
