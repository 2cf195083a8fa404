//! The overlap test against listing every element.

use std::collections::HashSet;

use proptest::prelude::*;

use super::cases;
use crate::ops::overlap::{Overlap, RANK, View};

fn view() -> impl Strategy<Value = View> {
    let dims = prop::array::uniform5(prop_oneof![1 => Just(0), 30 => 1..4usize]);
    let strides = prop::array::uniform5(prop_oneof![0..6usize, 0..200usize]);
    (0..40usize, dims, strides).prop_map(|(offset, dims, strides)| View {
        offset,
        dims,
        strides,
    })
}

fn elements(view: &View) -> Vec<usize> {
    (0..RANK).fold(vec![view.offset], |so_far, d| {
        let along = |start: usize| (0..view.dims[d]).map(move |i| start + i * view.strides[d]);
        so_far.into_iter().flat_map(along).collect()
    })
}

fn verdict(overlaps: bool) -> Overlap {
    if overlaps { Overlap::Yes } else { Overlap::No }
}

proptest! {
    #![proptest_config(cases(5000))]

    #[test]
    fn agrees_with_brute_force(a in view(), b in view()) {
        let all = elements(&a);
        let distinct: HashSet<_> = all.iter().collect();
        prop_assert_eq!(a.overlaps_itself(), verdict(distinct.len() < all.len()));
        let shared = elements(&b).iter().any(|element| distinct.contains(element));
        prop_assert_eq!(a.overlaps(&b), verdict(shared));
    }
}

#[test]
fn decides_packed_qkv_of_any_size() {
    // A million tokens, or as many as 32 bits can address.
    let (tokens, width) = (if usize::BITS == 64 { 1 << 20 } else { 1 << 10 }, 48 * 128);
    let heads = |first: usize, count| View {
        offset: first * 128,
        dims: [64, count, tokens, 1, 128],
        strides: [tokens * width, 128, width, 0, 1],
    };
    assert_eq!(heads(0, 32).overlaps_itself(), Overlap::No);
    assert_eq!(heads(0, 32).overlaps(&heads(32, 8)), Overlap::No);
    assert_eq!(heads(0, 32).overlaps(&heads(31, 8)), Overlap::Yes);
}
