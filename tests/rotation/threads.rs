//! No mix of threads, argument orders and shared storage deadlocks or loses an update.

use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use candle_core::StorageRef;
use candle_core::utils::barrier_pool;

use super::*;

/// With 4 heads in f64, this is past the 2 MiB at which the op itself uses threads.
const MANY_TOKENS: usize = 4200;

fn large() -> Result<Tensor> {
    noise(&[1, 4, MANY_TOKENS, HEAD_DIM], 1, CPU)?.to_dtype(DType::F64)
}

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
    for (tokens, rounds) in [(1, 500), (MANY_TOKENS, 2)] {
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

/// This is where a thread stands when rayon gives it another task in the middle of a matmul.
#[test]
fn a_thread_that_reads_a_cache_reads_it_again_past_a_waiting_writer() -> Result<()> {
    let shift = embedding(DEFAULT, CPU)?.shift(1)?;
    let cache = noise(&[1, 1, 8, HEAD_DIM], 1, CPU)?;
    let (old, row) = (cache.narrow(2, 0, 4)?, cache.narrow(2, 7, 1)?);
    finish_all(vec![Box::new(move || {
        let (wanted, row_before) = (shift.apply_one(&old)?, row.force_contiguous()?);
        let (reading, _) = cache.storage_and_layout();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| shift.apply_one_in_place(&row));
            while !StorageRef::rwlock(&reading).is_locked_exclusive() {
                std::thread::yield_now();
            }
            let elsewhere = old.zeros_like()?;
            shift.apply_one_into(&old, &elsewhere)?;
            assert_eq!(distance(&elsewhere, &wanted), 0.0);
            assert_eq!(distance(&shift.apply_one(&old)?, &wanted), 0.0);

            // Matmuls pass the writer too, so only a moment with no reader lets it in.
            old.matmul(&old.t()?)?;
            assert_eq!(distance(&row, &row_before), 0.0);
            drop(reading);
            writer.join().unwrap()
        })?;
        assert_eq!(distance(&row, &shift.apply_one(&row_before)?), 0.0);
        Ok(())
    })])
}

#[test]
fn a_writer_gets_in_between_the_matmuls_of_a_reader() -> Result<()> {
    let rope = embedding(DEFAULT, CPU)?;
    let [keys, values] = [1, 2].map(|seed| noise(&[1, 1, 64, HEAD_DIM], seed, CPU).unwrap());
    let (shift, wanted) = (rope.shift(1)?, rope.shift(20)?.apply(&keys, &values)?);
    let writer_lives = Arc::new(());
    let (writer, read) = (
        Arc::downgrade(&writer_lives),
        (keys.clone(), values.clone()),
    );
    let attend = move || {
        let q = noise(&[1, 1, 4, HEAD_DIM], 3, CPU)?;
        while writer.strong_count() > 0 {
            q.matmul(&read.0.t()?)?.matmul(&read.1)?;
        }
        Ok(())
    };
    let write = repeat(20, (&keys, &values), move |keys, values| {
        let _keep = &writer_lives;
        std::thread::sleep(Duration::from_millis(1));
        shift.apply_in_place(keys, values)
    });
    finish_all(vec![Box::new(attend), write])?;
    assert!(distance(&keys, &wanted.0) + distance(&values, &wanted.1) < 1e-4);
    Ok(())
}

#[test]
fn a_large_call_needs_no_helper_to_arrive() -> Result<()> {
    let (shift, x) = (embedding(DEFAULT, CPU)?.shift(1)?, large()?);
    let wanted = shift.apply_one(&x)?;
    finish_all(vec![Box::new(move || {
        let pool = rayon_core::ThreadPoolBuilder::new().num_threads(2).build();
        let pool = pool.unwrap();
        // One of the pool's two threads is busy until the call on the other has returned.
        let ((started, has_started), (release, released)) = (channel(), channel::<()>());
        pool.spawn(move || {
            started.send(()).unwrap();
            released.recv().unwrap_err();
        });
        has_started.recv().unwrap();
        let got = pool.install(|| shift.apply_one(&x))?;
        drop(release);
        assert_eq!(distance(&got, &wanted), 0.0);
        Ok(())
    })])
}

#[test]
fn large_calls_on_one_tensor_run_inside_both_of_candle_s_pools() -> Result<()> {
    let (rope, x) = (embedding(DEFAULT, CPU)?, large()?);
    let calls = 4 + barrier_pool().n_workers() + 1;
    let wanted = rope.shift(calls as i64)?.apply_one(&x)?;
    let (shift, shared) = (rope.shift(1)?, x.clone());
    finish_all(vec![Box::new(move || {
        let rotate = || shift.apply_one_in_place(&shared).unwrap();
        rayon_core::scope(|scope| (0..4).for_each(|_| scope.spawn(|_| rotate())));
        barrier_pool().execute(|_| rotate());
        Ok(())
    })])?;
    assert!(distance(&x, &wanted) < 1e-10);
    Ok(())
}
