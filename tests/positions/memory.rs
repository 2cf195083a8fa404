//! A builder takes little more memory than its result, and fails with an error when there is none.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::positions::{Grid, NextId, Patches};
use serde_json::json;

use crate::from_file::{numbering, tower};
use crate::{decoder, refused};

thread_local! {
    /// The bytes that this thread may still allocate.
    static BUDGET: Cell<usize> = const { Cell::new(usize::MAX) };
}

struct Budgeted;

#[global_allocator]
static ALLOCATOR: Budgeted = Budgeted;

// SAFETY: every block comes from `System` and goes back to it, and a null pointer reports failure.
unsafe impl GlobalAlloc for Budgeted {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some(left) = BUDGET.get().checked_sub(layout.size()) else {
            return std::ptr::null_mut();
        };
        BUDGET.set(left);
        // SAFETY: `GlobalAlloc::alloc` is only called with a layout whose size is not 0.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BUDGET.set(BUDGET.get().saturating_add(layout.size()));
        // SAFETY: `alloc` took this block from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

const SIDE: usize = 512;
const TOKENS: usize = SIDE * SIDE;

/// `build` has a result of so many bytes for each token.
#[track_caller]
fn check<T>(bytes: usize, build: impl Fn() -> Result<T>) {
    let within = |budget| {
        BUDGET.set(budget);
        let built = build().map(drop);
        BUDGET.set(usize::MAX);
        built
    };
    within(bytes * TOKENS * 5 / 4).unwrap();
    refused(within(bytes * TOKENS * 3 / 4), &["out of memory"]);
}

#[test]
fn prompts() -> Result<()> {
    let ones = Tensor::ones((), DType::I64, &Device::Cpu)?.broadcast_as((1, TOKENS))?;
    let (llama, qwen) = (decoder("llama", 1), decoder("qwen2_vl", 1));
    check(8, || {
        llama.prompt(&ones).with_attention_mask(&ones).positions()
    });
    check(24, || {
        qwen.prompt(&ones)
            .with_images([Grid::image(SIDE, SIDE)])
            .positions()
    });
    check(24, || qwen.decode_ids(&[NextId::new(0.)], 0..TOKENS));
    Ok(())
}

#[test]
fn patches_and_latents() -> Result<()> {
    let grid = Grid::image(SIDE, SIDE);
    // Windows also hold two orders of their blocks.
    for (model, bytes) in [
        ("qwen2_vl", 16),
        ("qwen2_5_vl", 18),
        ("gemma4_vision", 16),
        ("dinov3_vit", 8),
    ] {
        let tower = tower(json!({"model_type": model}))?;
        check(bytes, || tower.patches([grid]));
    }
    check(24, || Patches::new([grid]).windows(112, 14));
    let gemma = tower(json!({"model_type": "gemma4_vision"}))?;
    let xy = Tensor::ones((), DType::F32, &Device::Cpu)?.broadcast_as((1, TOKENS, 2))?;
    check(16, || gemma.patches_at(&xy));
    let flux = numbering(json!({"_class_name": "FluxTransformer2DModel"}))?;
    check(24, || flux.latents(&[grid], 0));
    Ok(())
}
