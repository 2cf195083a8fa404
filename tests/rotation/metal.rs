//! What only Metal has: copies that share their buffer, and fences between encoders.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use super::*;

#[test]
fn a_copy_is_known_to_be_the_same_memory() -> Result<()> {
    let device = Device::new_metal(0)?;
    let rope = embedding(DEFAULT, &device)?;
    let (rotation, q) = (rope.at(3..7)?, noise(&[1, 1, 4, HEAD_DIM], 1, &device)?);
    let before = values(&q);
    assert_refused(rotation.apply_in_place(&q, &q.copy()?), &["overlap"]);
    assert_eq!(values(&q), before);
    Ok(())
}

#[test]
fn rotating_a_copy_changes_the_original_unless_it_was_forced() -> Result<()> {
    let device = Device::new_metal(0)?;
    let rotation = embedding(DEFAULT, &device)?.at(3..7)?;
    let x = noise(&[1, 1, 4, HEAD_DIM], 1, &device)?;
    let (before, rotated) = (values(&x), values(&rotation.apply_one(&x)?));
    rotation.apply_one_in_place(&x.force_contiguous()?)?;
    assert_eq!(values(&x), before);
    rotation.apply_one_in_place(&x.copy()?)?;
    assert_eq!(values(&x), rotated);
    Ok(())
}

/// Candle's `synchronize` forgets the fences of every thread, so building must not call it.
#[test]
fn building_an_embedding_leaves_other_threads_in_order() -> Result<()> {
    let device = Device::new_metal(0)?;
    let rotation = embedding(DEFAULT, &device)?.at(3..7)?;
    let k = noise(&[1, 1, 4, HEAD_DIM], 1, &device)?;
    let wanted = values(&rotation.apply_one(&k)?);
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                embedding(DYNAMIC, &device).unwrap().pinned(8).unwrap();
            }
        });
        // One encoder fills the cache with zeros, and the next must wait before it writes k.
        let write = |_| {
            let cache = Tensor::zeros(k.shape(), DType::F32, &device)?;
            std::thread::sleep(Duration::from_micros(100));
            rotation.apply_one_into(&k, &cache).map(|()| cache)
        };
        let caches: Result<Vec<_>> = (0..500).map(write).collect();
        is_done.store(true, Ordering::Relaxed);
        assert!(caches?.iter().all(|cache| values(cache) == wanted));
        Ok(())
    })
}

#[test]
fn an_f64_destination_is_refused() -> Result<()> {
    let device = Device::new_metal(0)?;
    let x = noise(&[1, 1, 4, HEAD_DIM], 1, &device)?;
    let cache = Tensor::zeros(x.shape(), DType::F64, CPU)?.to_device(&device)?;
    let rotation = embedding(DEFAULT, &device)?.at(3..7)?;
    assert_refused(rotation.apply_one_into(&x, &cache), &["Metal has no f64"]);
    assert_eq!(values(&cache), [0.0; 4 * HEAD_DIM]);
    Ok(())
}
