//! In place, into a cache, pinned, shifted and undone.

use candle_rope::{HeadLayout, LayerEmbeddings};

use super::*;

#[test]
fn packed_qkv_is_rotated_in_place_and_v_is_untouched() -> Result<()> {
    for device in &*DEVICES {
        let rope = embedding(YARN, device)?.with_layout(HeadLayout::TokensFirst);
        let rotation = rope.at(&Tensor::new(&[0u32, 1, 2, 700, 41], device)?)?;
        let split =
            |qkv: Tensor| [(0, 4), (4, 2), (6, 2)].map(|(at, n)| qkv.narrow(1, at, n).unwrap());
        let [q, k, v] = split(noise(&[5, 8, HEAD_DIM], 1, device)?);
        let [old_q, old_k, old_v] = split(noise(&[5, 8, HEAD_DIM], 1, device)?);

        rotation.apply_in_place(&q, &k)?;
        let (wanted_q, wanted_k) = rotation.apply(&old_q, &old_k)?;
        assert_eq!(
            [
                distance(&q, &wanted_q),
                distance(&k, &wanted_k),
                distance(&v, &old_v)
            ],
            [0.0; 3]
        );
    }
    Ok(())
}

#[test]
fn the_rotary_slice_of_a_latent_head_is_rotated_in_place() -> Result<()> {
    for device in &*DEVICES {
        let rotation = embedding(DEFAULT, device)?.at(4..7)?;
        let dims = [1, 2, 3, 32 + HEAD_DIM];
        let (head, old) = (noise(&dims, 1, device)?, noise(&dims, 1, device)?);
        rotation.apply_one_in_place(&head.narrow(3, 32, HEAD_DIM)?)?;

        let wanted = rotation.apply_one(&old.narrow(3, 32, HEAD_DIM)?)?;
        assert_eq!(distance(&head.narrow(3, 32, HEAD_DIM)?, &wanted), 0.0);
        assert_eq!(
            distance(&head.narrow(3, 0, 32)?, &old.narrow(3, 0, 32)?),
            0.0
        );
    }
    Ok(())
}

#[test]
fn pinning_again_takes_the_new_length() -> Result<()> {
    let json = format!(
        r#"{{"head_dim": {HEAD_DIM}, "num_hidden_layers": 1, "max_position_embeddings": 256,
            "rope_parameters": {{{DYNAMIC}}}}}"#
    );
    let layers = LayerEmbeddings::new(&RopeConfig::from_json(&json)?, CPU)?;
    let (dynamic, longrope) = (embedding(DYNAMIC, CPU)?, embedding(LONGROPE, CPU)?);
    let x = noise(&[1, 1, 1, HEAD_DIM], 1, CPU)?;
    let rotated = |rope: &RotaryEmbedding| rope.at(9..10)?.apply_one(&x);
    for (first, second) in [(10, 1000), (1000, 10)] {
        for rope in [&dynamic, &longrope] {
            let (once, twice) = (rope.pinned(second)?, rope.pinned(first)?.pinned(second)?);
            assert_eq!(distance(&rotated(&twice)?, &rotated(&once)?), 0.0);
            assert!(distance(&rotated(&twice)?, &rotated(&rope.pinned(first)?)?) > 0.0);
        }
        let twice = layers.pinned(first)?.pinned(second)?;
        let wanted = rotated(&dynamic.pinned(second)?)?;
        assert_eq!(distance(&rotated(twice.get(0)?.unwrap())?, &wanted), 0.0);
    }
    Ok(())
}

#[test]
fn keys_move_within_one_cache() -> Result<()> {
    for device in &*DEVICES {
        let shift = embedding(DEFAULT, device)?.shift(-4)?;
        let cache = noise(&[1, 2, 8, HEAD_DIM], 1, device)?;
        let (kept, front) = (cache.narrow(2, 4, 4)?, cache.narrow(2, 0, 4)?);
        let wanted = shift.apply_one(&kept)?;
        shift.apply_one_into(&kept, &front)?;
        assert_eq!(distance(&front, &wanted), 0.0);
        assert_refused(
            shift.apply_one_into(&kept, &cache.narrow(2, 1, 4)?),
            &["overlap"],
        );
    }
    Ok(())
}

#[test]
fn shifted_keys_equal_keys_rotated_there_and_the_inverse_undoes_it() -> Result<()> {
    for device in &*DEVICES {
        let k = noise(&[1, 2, 3, HEAD_DIM], 1, device)?;
        for parameters in FIXED.into_iter().chain([DYNAMIC, LONGROPE]) {
            let rope = embedding(parameters, device)?.pinned(1000)?;
            let rotation = rope.at(100..103)?;
            let at_100 = rotation.apply_one(&k)?;
            assert!(
                distance(&rotation.inverse().apply_one(&at_100)?, &k) < 5e-7,
                "{parameters}"
            );

            let moved = rope.shift(-40)?.apply_one(&at_100)?;
            assert!(
                distance(&moved, &rope.at(60..63)?.apply_one(&k)?) < 1e-6,
                "{parameters}"
            );

            let moved = rope
                .shift(&Tensor::new(&[-100i64, 0, 5000], device)?)?
                .apply_one(&at_100)?;
            let wanted = rope
                .at(&Tensor::new(&[0u32, 101, 5102], device)?)?
                .apply_one(&k)?;
            assert!(distance(&moved, &wanted) < 1e-6, "{parameters}");
        }
    }
    Ok(())
}

#[test]
fn mrope_keys_shift_by_a_delta_for_each_axis() -> Result<()> {
    for device in &*DEVICES {
        let rope = embedding(MROPE, device)?;
        let k = noise(&[1, 2, 1, HEAD_DIM], 1, device)?;
        let ids = |ids: [i64; 3]| Tensor::from_slice(&ids, (3, 1, 1), device);
        let before = rope.at(&ids([50, 60, 70])?)?.apply_one(&k)?;
        for (shift, ends) in [
            (rope.shift(&ids([-50, 0, 9])?)?, [0, 60, 79]),
            (rope.shift(-40)?, [10, 20, 30]),
        ] {
            let wanted = rope.at(&ids(ends)?)?.apply_one(&k)?;
            assert!(distance(&shift.apply_one(&before)?, &wanted) < 1e-6);
        }
    }
    Ok(())
}

#[test]
fn frequencies_differ_exactly_when_the_rotations_do() -> Result<()> {
    let x = noise(&[1, 1, 1, HEAD_DIM], 1, CPU)?;
    let lengths = [10, 64, 65, 256, 257, 258];
    for (parameters, differing) in [(YARN, 0), (LONGROPE, 16), (DYNAMIC, 18)] {
        let rope = embedding(parameters, CPU)?;
        let rotated = |length| rope.pinned(length)?.at(9..10)?.apply_one(&x);
        let mut found = 0;
        for (a, b) in lengths.into_iter().flat_map(|a| lengths.map(|b| (a, b))) {
            let differ = distance(&rotated(a)?, &rotated(b)?) > 0.0;
            assert_eq!(
                rope.frequencies_differ(a, b),
                differ,
                "{parameters} at {a} and {b}"
            );
            assert!(!rope.pinned(300)?.frequencies_differ(a, b));
            found += usize::from(differ);
        }
        assert_eq!(found, differing, "{parameters}");
    }
    Ok(())
}
