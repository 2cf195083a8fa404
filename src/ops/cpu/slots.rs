//! Reads the slots of a paged cache, and refuses bad ones before anything is written.

use std::ops::Range;

use candle_core::{DType, Result};

use crate::ops::plan::{Pages, Plan};
use crate::ops::slots;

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
        // SAFETY: `storage` holds the slots in this dtype, and this is the index of one of them.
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

    /// The block and the place of a token, unless it is skipped or past the end of its row.
    #[inline]
    pub fn place(&self, batch: usize, token: usize, plan: &Plan) -> Option<[usize; 2]> {
        let slot = (token < plan.tokens).then(|| self.get(batch, token))?? as usize;
        Some([slot / self.pages.block_size, slot % self.pages.block_size])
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
        let pages = self.pages;
        if pages.is_checked {
            return Ok(());
        }
        let rows = (0..plan.batch).map(|batch| (0..plan.tokens).map(move |t| self.get(batch, t)));
        slots::check(rows.flatten().flatten(), pages.blocks, pages.block_size)
    }
}
