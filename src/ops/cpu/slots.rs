//! Reads the slots of a paged cache, and refuses bad ones before anything is written.

use std::ops::Range;

use candle_core::{DType, Result};

use crate::ops::error::refuse;
use crate::ops::plan::{Pages, Plan};

pub(super) struct Slots<'a> {
    pages: &'a Pages,
    storage: *const u8,
}

impl<'a> Slots<'a> {
    /// # Safety
    ///
    /// `storage` must hold the slots that `pages` describes for as long as this lives, and methods
    /// must be given only the plan of `pages`, and its batch rows and tokens.
    pub unsafe fn new(pages: &'a Pages, storage: *const u8) -> Self {
        Self { pages, storage }
    }

    /// `None` for a token that is skipped.
    fn get(&self, batch: usize, token: usize) -> Option<u64> {
        let Self { pages, storage } = *self;
        let index =
            pages.slot_offset + batch * pages.slot_batch_stride + token * pages.slot_token_stride;
        // SAFETY: the contract of `new`.
        let slot: i64 = unsafe {
            match pages.slot_dtype {
                DType::U32 => storage.cast::<u32>().add(index).read().into(),
                DType::I32 => storage.cast::<i32>().add(index).read().into(),
                DType::I64 => storage.cast::<i64>().add(index).read(),
                // The plan has no other dtype, and nothing is read on a guess.
                _ => return None,
            }
        };
        slot.try_into().ok()
    }

    /// The block and the place of the first of `tokens`, and how many of them follow on from there.
    #[inline(never)]
    pub fn run(&self, batch: usize, tokens: Range<usize>) -> Option<([usize; 2], usize)> {
        let (slot, size) = (self.get(batch, tokens.start)?, self.pages.block_size);
        let (block, place) = (slot as usize / size, slot as usize % size);
        let following = std::iter::zip(tokens, slot..).take(size - place).skip(1);
        let in_order = following.take_while(|&(token, next)| self.get(batch, token) == Some(next));
        Some(([block, place], 1 + in_order.count()))
    }

    /// Refuses a slot that is past the cache, or that two tokens have.
    #[inline(never)]
    pub fn check(&self, plan: &Plan) -> Result<()> {
        let Pages {
            blocks, block_size, ..
        } = *self.pages;
        let capacity = blocks * block_size;
        let rows = (0..plan.batch).map(|batch| (0..plan.tokens).map(move |t| self.get(batch, t)));
        // With more slots than places, these already hold a repeat.
        let slots = rows.flatten().flatten().take(capacity + 1);
        if let Some(slot) = slots.clone().find(|&slot| slot >= capacity as u64) {
            refuse!(
                "rope: a slot must be below {capacity} for a cache of {blocks} blocks of \
                 {block_size}, got {slot}"
            )
        }
        if slots.clone().is_sorted_by(|a, b| a < b) {
            return Ok(());
        }
        let mut sorted: Vec<_> = slots.collect();
        sorted.sort_unstable();
        match sorted.windows(2).find(|two| two[0] == two[1]) {
            Some(two) => refuse!(
                "rope: each token must have a slot of its own, got {} more than once",
                two[0]
            ),
            None => Ok(()),
        }
    }
}
