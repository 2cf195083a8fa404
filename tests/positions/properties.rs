//! What must hold for every grid and every mask.

use candle_core::Tensor;
use candle_rope::positions::{Grid, Patches};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::{axes, decoder, row};

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn text_has_the_ids_of_its_mask_on_every_axis(mask in vec(0..2u32, 0..40)) {
        let before = |token: usize| mask[..token].iter().sum::<u32>();
        let counted: Vec<i64> = (0..mask.len()).map(|at| (before(at) * mask[at]).into()).collect();
        let positions = (decoder("qwen2_vl", 2).prompt(&row(&mask).zeros_like()?))
            .with_attention_mask(&row(&mask))
            .positions()?;
        prop_assert_eq!(axes(positions.ids()), vec![counted; 3]);
        prop_assert_eq!(positions.next_ids()[0].get(), f64::from(before(mask.len())));
    }

    #[test]
    fn decoding_continues_as_more_text_would(
        (frames, rows, columns) in (1..6usize, 1..5usize, 1..5usize),
        words in 0..4usize,
        seconds in 0.1..3f32,
    ) {
        let positions = |words_after| {
            let tokens = [vec![0; words], vec![2; frames * rows * columns], vec![0; words_after]];
            decoder("qwen2_5_vl", 1).prompt(&row(&tokens.concat()))
                .with_videos([Grid::video(frames, rows, columns)])
                .with_seconds_per_frame([seconds])
                .positions()
        };
        let (short, long) = (positions(0)?, positions(3)?);
        let continued = Tensor::cat(&[short.ids(), &short.decode_ids(0..3)?], 2)?;
        prop_assert_eq!(axes(&continued), axes(long.ids()));
    }

    #[test]
    fn each_window_is_one_square_and_the_order_can_be_undone(
        sizes in vec((1..3usize, 1..7usize, 1..7usize), 1..4),
        merge in 1..4usize,
        side in 1..5usize,
    ) {
        let grid = |(frames, rows, columns)| Grid::video(frames, rows * merge, columns * merge);
        let grids: Vec<_> = sizes.into_iter().map(grid).collect();
        let patches = Patches::new(grids).with_merge_size(merge);
        let windows = patches.windows(side * merge * 14, 14)?;

        for ids in axes(windows.ids()) {
            for bounds in windows.boundaries().windows(2) {
                let window_of = |id: i64| id / (side * merge) as i64;
                let first = window_of(ids[bounds[0]]);
                prop_assert!(ids[bounds[0]..bounds[1]].iter().all(|&id| window_of(id) == first));
            }
        }
        let reorder = |ids: &Tensor, order: &Tensor| {
            ids.reshape((2, (), merge * merge))?.index_select(order, 1)?.reshape((2, 1, ()))
        };
        let ids = patches.ids()?;
        prop_assert_eq!(axes(&reorder(&ids, windows.block_order())?), axes(windows.ids()));
        prop_assert_eq!(axes(&reorder(windows.ids(), windows.inverse_block_order())?), axes(&ids));
    }
}
