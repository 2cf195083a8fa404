//! Counts what the calling thread takes from the heap.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_rope::{Destination, HeadNorm, Operand};

use super::*;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

// SAFETY: the system allocator does the work, and the counter allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().wrapping_add(layout.size()));
        // SAFETY: the caller's contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The bytes that a second call allocates, when all that is set up once has been.
pub(super) fn bytes_allocated(call: impl Fn() -> Result<()>) -> Result<usize> {
    call()?;
    let before = ALLOCATED.get();
    call()?;
    Ok(ALLOCATED.get() - before)
}

#[test]
fn only_new_tensors_allocate() -> Result<()> {
    let rope = embedding(YARN, CPU)?;
    for tokens in [1, 256] {
        let qk = noise(&[1, tokens, 40, HEAD_DIM], 1, CPU)?.transpose(1, 2)?;
        let (q, k) = (qk.narrow(1, 0, 32)?, qk.narrow(1, 32, 8)?);
        let cache = noise(&[1, 8, 300, HEAD_DIM], 2, CPU)?.narrow(2, 7, tokens)?;
        assert_eq!(
            bytes_allocated(|| rope.at(0..tokens)?.apply_in_place(&q, &k))?,
            0
        );
        assert_eq!(
            bytes_allocated(|| rope.at(0..tokens)?.apply_one_into(&k, &cache))?,
            0
        );
        let norm = HeadNorm::rms(&noise(&[HEAD_DIM], 3, CPU)?, 1e-6)?;
        let pages = noise(&[20, 16, 8, HEAD_DIM], 4, CPU)?;
        let slots = Tensor::arange(3, 3 + tokens as i64, CPU)?;
        let operands = [
            Operand::rotated(&q)
                .with_norm(&norm)
                .to(Destination::view(&q)),
            Operand::rotated(&k)
                .with_norm(&norm)
                .to(Destination::view(&cache)),
            Operand::copied(&k).to(Destination::paged(&pages, &slots)),
        ];
        assert_eq!(
            bytes_allocated(|| rope.at(0..tokens)?.run(operands).map(drop))?,
            0
        );

        let (flat, whole) = (
            noise(&[1, tokens, 8 * HEAD_DIM], 5, CPU)?,
            noise(&[1, 8, 300, HEAD_DIM], 6, CPU)?,
        );
        let step = [Operand::rotated(&flat)
            .with_heads(8)
            .to(Destination::at(&whole, 7))];
        assert_eq!(
            bytes_allocated(|| rope.at(0..tokens)?.run(step).map(drop))?,
            0
        );

        let new_q = 4 * q.elem_count();
        let into = bytes_allocated(|| rope.at(0..tokens)?.apply_into(&q, &k, &cache).map(drop))?;
        assert!(
            (new_q..new_q + 512).contains(&into),
            "{into} bytes for a q of {new_q}"
        );
    }
    Ok(())
}
