//! What a call of three operands can be, and how one is drawn at random.

use candle_core::DType;
use proptest::prelude::*;
use proptest::sample::select;

use crate::HeadLayout;
use crate::ops::Channels;
use crate::ops::tests::samples::{DTYPES, Memory, channels, memory};

#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    pub channels: Channels,
    pub layout: HeadLayout,
    pub batch: usize,
    pub tokens: usize,
    pub operands: [OperandCase; 3],
    /// Whether cos and sin are two tensors in the case's dtype, as the drop-in is given them.
    pub angles_are_apart: bool,
}

#[derive(Clone, Debug)]
pub struct OperandCase {
    pub heads: usize,
    /// The head size of one that is only copied.
    pub copied: Option<usize>,
    /// Whether the source has its heads in its last dimension, as a projection leaves them.
    pub is_flat: bool,
    pub memory: Memory,
    pub weight: Option<Weight>,
    pub target: Target,
    /// Of a view or of pages, where it is not the case's.
    pub stored: Option<Stored>,
}

#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub dtype: DType,
    pub scale: Option<f32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Weight {
    pub is_f32: bool,
    pub adds_one: bool,
    pub across_heads: bool,
    pub offset: usize,
    pub stride: usize,
}

#[derive(Clone, Debug)]
pub enum Target {
    New,
    InPlace,
    View(Memory),
    /// A longer cache, from this token on.
    At(Memory, usize),
    Pages(Pages),
}

#[derive(Clone, Debug)]
pub struct Pages {
    pub block_size: usize,
    /// Of `[blocks, block_size, heads, dim / x, x]`.
    pub order: Vec<usize>,
    /// Ignored unless it divides the head.
    pub x: Option<usize>,
    pub slot_dtype: DType,
    pub is_shuffled: bool,
    pub slots_are_flat: bool,
}

prop_compose! {
    pub fn pages()(
        block_size in select(&[1, 3, 16][..]),
        order in prop_oneof![
            2 => Just(vec![0, 1, 2, 3, 4]),
            2 => Just(vec![0, 2, 3, 1, 4]),
            1 => Just(vec![0, 2, 3, 4, 1]),
            1 => Just(vec![0, 1, 2, 3, 4]).prop_shuffle(),
        ],
        x in prop::option::of(select(&[1, 2, 4, 8, 8, 16][..])),
        slot_dtype in select(&[DType::U32, DType::I32, DType::I64][..]),
        is_shuffled: bool,
        slots_are_flat: bool,
    ) -> Pages {
        Pages { block_size, order, x, slot_dtype, is_shuffled, slots_are_flat }
    }
}

fn stored() -> impl Strategy<Value = Stored> {
    // The scales put values of about 1 past fp8's largest, in its middle and among its subnormals.
    let fp8 = select(&[0.001, 0.125, 0.3, 50.0][..]).prop_map(|scale| (DType::F8E4M3, Some(scale)));
    let float = select(&DTYPES[..]).prop_map(|dtype| (dtype, None));
    prop_oneof![2 => float, 1 => fp8].prop_map(|(dtype, scale)| Stored { dtype, scale })
}

prop_compose! {
    fn operand()(
        heads in 1..4usize,
        copied in prop::option::weighted(0.3, select(&[1, 5, 24, 64, 136][..])),
        is_flat in prop::bool::weighted(0.3),
        memory in memory(),
        weight in prop::option::weighted(0.6, (any::<[bool; 3]>(), 0..8usize)),
        target in prop_oneof![
            1 => Just(Target::New),
            1 => Just(Target::InPlace),
            1 => memory().prop_map(Target::View),
            1 => (memory(), 0..6usize).prop_map(|(memory, offset)| Target::At(memory, offset)),
            2 => pages().prop_map(Target::Pages),
        ],
        stored in prop::option::weighted(0.6, stored()),
    ) -> OperandCase {
        let stored = stored.filter(|_| !matches!(target, Target::New | Target::InPlace));
        let weight = weight.map(|([is_f32, adds_one, across_heads], place)| Weight {
            is_f32,
            adds_one,
            across_heads,
            offset: usize::from(place == 0),
            stride: 1 + usize::from(place == 1),
        });
        OperandCase { heads, copied, is_flat, memory, weight, target, stored }
    }
}

prop_compose! {
    /// The operands are boxed, since in a debug build their trees would overflow a test's stack.
    pub fn case()(
        dtype in select(&DTYPES[..]),
        channels in channels(),
        layout in select(&[HeadLayout::HeadsFirst, HeadLayout::TokensFirst][..]),
        batch in 1..3usize,
        tokens in prop_oneof![4 => 1..4usize, 1 => 9..12usize],
        operands in [operand().boxed(), operand().boxed(), operand().boxed()],
        angles_are_apart in prop::bool::weighted(0.3),
    ) -> Case {
        Case { dtype, channels, layout, batch, tokens, operands, angles_are_apart }
    }
}
