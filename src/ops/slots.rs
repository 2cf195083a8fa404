//! The rules for the values of a paged cache's slots, wherever the host can see them.

use candle_core::{Device, Result, Tensor};

use super::check_upload;
use super::error::refuse;

/// The most slots of one call. A broadcast view could claim any number.
const MAX_SLOTS: usize = 1 << 26;

/// The slots of one forward pass in a paged cache, checked on the host and uploaded once.
///
/// Give it to [`Destination::mapped`](crate::Destination::mapped) in every layer. A slot that is
/// repeated or lies past the cache is then an error on every device.
#[derive(Clone, Debug)]
pub struct SlotMapping {
    /// Never lent outside the crate, since kernels trust that its values do not change.
    slots: Tensor,
    largest: Option<u64>,
}

impl SlotMapping {
    /// One slot for each token, in the order of `[batch, tokens]`, for caches on `device`.
    ///
    /// A slot is `block * block_size + offset`. A negative one skips its token, and any other may
    /// occur only once.
    pub fn new(slots: &[i64], device: &Device) -> Result<Self> {
        check_count(slots.len())?;
        let used = slots.iter().filter_map(|&slot| u64::try_from(slot).ok());
        check_distinct(used.clone())?;
        check_upload(device)?;
        // A GPU's allocator may refuse zero bytes.
        let stored = if slots.is_empty() { &[-1] } else { slots };
        Ok(Self {
            slots: Tensor::new(stored, device)?.narrow(0, 0, slots.len())?,
            largest: used.max(),
        })
    }

    pub(crate) fn tensor(&self) -> &Tensor {
        &self.slots
    }

    pub(super) fn check_fits(&self, blocks: usize, block_size: usize) -> Result<()> {
        check_slot(self.largest, blocks, block_size)
    }
}

pub(super) fn check_count(count: usize) -> Result<()> {
    if count > MAX_SLOTS {
        refuse!("rope: a call may have at most {MAX_SLOTS} slots, got {count}")
    }
    Ok(())
}

/// Refuses a slot that is past the cache, or that two tokens have. `used` has no skipped token.
pub(super) fn check(
    used: impl Iterator<Item = u64> + Clone,
    blocks: usize,
    block_size: usize,
) -> Result<()> {
    let capacity = blocks * block_size;
    let past = used.clone().find(|&slot| slot >= capacity as u64);
    check_slot(past, blocks, block_size)?;
    // With more slots than places, these already hold a repeat.
    check_distinct(used.take(capacity.saturating_add(1)))
}

fn check_slot(slot: Option<u64>, blocks: usize, block_size: usize) -> Result<()> {
    let capacity = blocks * block_size;
    match slot {
        Some(slot) if slot >= capacity as u64 => refuse!(
            "rope: a slot must be below {capacity} for a cache of {blocks} blocks of \
             {block_size}, got {slot}"
        ),
        _ => Ok(()),
    }
}

fn check_distinct(used: impl Iterator<Item = u64> + Clone) -> Result<()> {
    if used.clone().is_sorted_by(|a, b| a < b) {
        return Ok(());
    }
    // Slots come in runs that fill a block, so there are far fewer runs to sort than slots.
    let mut runs: Vec<[u64; 2]> = Vec::new();
    for slot in used {
        match runs.last_mut() {
            Some([_, end]) if *end == slot => *end += 1,
            _ => runs.push([slot, slot + 1]),
        }
    }
    runs.sort_unstable_by_key(|[start, _]| *start);
    match runs.windows(2).find(|two| two[1][0] < two[0][1]) {
        Some(two) => refuse!(
            "rope: each token must have a slot of its own, got {} more than once",
            two[1][0]
        ),
        None => Ok(()),
    }
}
