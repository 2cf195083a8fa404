//! Frequencies that depend on length: no request changes another, and no cache goes stale unseen.

use candle_rope::{Delta, Positions};

use super::*;

/// Each type with the length that it was trained to.
const TYPES: [(&str, usize); 3] = [(DYNAMIC, 256), (LONGROPE, 64), (TWO_FACTORS, 64)];
/// LongRoPE whose attention factor also depends on the length.
const TWO_FACTORS: &str = r#""rope_type": "longrope", "original_max_position_embeddings": 64,
    "short_factor": [1, 1, 1, 1, 1, 1, 1, 2], "long_factor": [1, 2, 3, 4, 5, 6, 7, 8],
    "short_mscale": 1.1, "long_mscale": 1.3"#;
const ADVICE: [&str; 3] = ["with_seq_len(", "with_seq_lens(", "pinned("];

fn each_type(check: impl Fn(&RotaryEmbedding, usize) -> Result<()>) -> Result<()> {
    for (device, (parameters, trained)) in DEVICES.iter().flat_map(|d| TYPES.map(|x| (d, x))) {
        let rope = match parameters {
            TWO_FACTORS => {
                let json = format!(
                    r#"{{"model_type": "phimoe", "head_dim": {HEAD_DIM},
                        "max_position_embeddings": 256, "rope_parameters": {{{parameters}}}}}"#
                );
                RotaryEmbedding::new(&RopeConfig::from_json(&json)?, device)?
            }
            _ => embedding(parameters, device)?,
        };
        check(&rope, trained)?;
    }
    Ok(())
}

/// As a projection leaves it: `[batch, heads, tokens, dim]` over token-major memory.
fn projected(batch: usize, tokens: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    let x = noise(&[batch, tokens, 2, HEAD_DIM], 1, CPU)?.to_dtype(dtype)?;
    x.to_device(device)?.transpose(1, 2)
}

/// Holds each token of `got` to the same token alone, under an embedding pinned to its length.
fn assert_each_alone(
    rope: &RotaryEmbedding,
    (x, got): (&Tensor, &Tensor),
    tokens: impl IntoIterator<Item = (usize, usize)>,
) -> Result<()> {
    let (row_len, got) = (x.dim(2)?, got.to_device(CPU)?);
    let tolerance = if x.dtype() == DType::F64 { 1e-13 } else { 1e-6 };
    let mut pinned = std::collections::HashMap::new();
    for (index, (position, length)) in tokens.into_iter().enumerate() {
        let token = |x: &Tensor| {
            x.narrow(0, index / row_len, 1)?
                .narrow(2, index % row_len, 1)
        };
        let rope = (pinned.entry(length)).or_insert_with(|| rope.pinned(length).unwrap());
        let wanted = rope.at(position..position + 1)?.apply_one(&token(x)?)?;
        let error = distance(&token(&got)?, &wanted);
        assert!(error < tolerance, "token {index} is off by {error}");
    }
    Ok(())
}

#[test]
fn a_row_has_its_own_length() -> Result<()> {
    each_type(|rope, trained| {
        let x = projected(3, 2, DType::F32, rope.device())?;
        let rows = [[0, 3], [0, 999], [0, trained - 1]];
        let ids = Tensor::new(&rows.map(|row| row.map(|id| id as u32)), CPU)?;
        let got = rope.at(&ids)?.apply_one(&x)?;
        let tokens = rows.iter().flat_map(|row| row.map(|id| (id, row[1] + 1)));
        assert_each_alone(rope, (&x, &got), tokens)
    })
}

#[test]
fn stated_lengths_may_change_anywhere_in_a_batch() -> Result<()> {
    // Requests end inside a row, with a row and after several, and one has no token in this call.
    let requests = [
        (2, 10),
        (8, 999),
        (0, 7),
        (1, 20),
        (1, 30),
        (5, 300),
        (1, 999),
    ];
    let lengths = || (requests.iter()).flat_map(|&(tokens, length)| vec![length; tokens]);
    each_type(|rope, _| {
        let device = rope.device();
        let positions = || (0..18).map(|index| index % 7);
        let ids = Tensor::from_iter(positions().map(|id| id as u32), CPU)?.reshape((6, 3))?;
        for dtype in [DType::F32, DType::F64] {
            if dtype == DType::F64 && device.is_metal() {
                continue;
            }
            let x = projected(6, 3, dtype, device)?;
            for ids in [ids.clone(), ids.to_device(device)?] {
                let rotation = rope.at(Positions::from(&ids).with_seq_lens(&requests))?;
                let got = rotation.apply_one(&x)?;
                assert_each_alone(rope, (&x, &got), positions().zip(lengths()))?;
                let undone = rotation.inverse().apply_one(&got)?;
                assert!(distance(&undone, &x) < 1e-6);
            }
        }
        Ok(())
    })
}

#[test]
fn stated_lengths_must_cover_the_ids_under_any_type() -> Result<()> {
    for parameters in [DEFAULT, DYNAMIC] {
        let rope = embedding(parameters, CPU)?;
        let at = |requests| rope.at(Positions::per_row(&[0, 9], 2).with_seq_lens(requests));
        for requests in [
            &[(3, 9)][..],
            &[(2, 9), (3, 20)],
            &[],
            &[(usize::MAX, 9), (5, 9)],
        ] {
            assert_refused(at(requests), &["with_seq_lens", "add up", "[2, 2]"]);
        }
        at(&[(2, 9), (2, 20)])?;
    }
    Ok(())
}

#[test]
fn a_stale_cache_is_refused_until_the_length_is_stated() -> Result<()> {
    each_type(|rope, trained| {
        // Up to the trained length nothing has to be said.
        rope.at(trained - 1..trained)?;
        rope.at(0..trained + 50)?;

        let x = projected(1, 1, DType::F32, rope.device())?;
        let (ids, offsets) = (Tensor::new(&[trained as i64], CPU)?, [trained]);
        for positions in [
            Positions::from(trained),
            Positions::from(trained..trained + 1),
            Positions::per_row(&offsets, 1),
            Positions::from(&ids),
        ] {
            assert_refused(rope.apply(&x, &x, positions.clone()), &ADVICE);
            let pinned = rope.pinned(999)?.apply(&x, &x, positions.clone())?.0;
            for stated in [
                positions.clone().with_seq_len(999),
                positions.with_seq_lens(&[(1, 999)]),
            ] {
                assert_eq!(distance(&rope.apply(&x, &x, stated)?.0, &pinned), 0.0);
            }
        }
        Ok(())
    })
}

#[test]
fn a_long_cache_goes_on_only_while_its_frequencies_last() -> Result<()> {
    embedding(LONGROPE, CPU)?.at(65..66)?;
    assert_refused(embedding(DYNAMIC, CPU)?.at(300..301), &ADVICE);
    Ok(())
}

#[test]
fn a_packed_row_past_the_trained_length_needs_its_boundaries() -> Result<()> {
    each_type(|rope, trained| {
        let x = projected(1, 4, DType::F32, rope.device())?;
        rope.at(&Tensor::new(&[trained as u32 - 1, 0, 1, 2], CPU)?)?;
        for (row, requests) in [
            ([998, 0, 1, 2], [(1, 999), (3, 3)]),
            ([0, 1, 2, 998], [(3, 3), (1, 999)]),
        ] {
            let ids = Tensor::new(&row.map(|id| id as u32), CPU)?;
            assert_refused(rope.at(&ids), &ADVICE);
            let got = (rope.at(Positions::from(&ids).with_seq_lens(&requests))?).apply_one(&x)?;
            let tokens = row.map(|id| (id, if id < 3 { 3 } else { 999 }));
            assert_each_alone(rope, (&x, &got), tokens)?;
        }
        Ok(())
    })
}

#[test]
fn ids_on_a_gpu_need_a_length() -> Result<()> {
    each_type(|rope, _| {
        let ids = Tensor::new(&[3u32], rope.device())?;
        match rope.device().is_cpu() {
            true => drop(rope.at(&ids)?),
            false => assert_refused(rope.at(&ids), &ADVICE),
        }
        rope.at(Positions::from(&ids).with_seq_len(9)).map(drop)
    })
}

#[test]
fn keys_are_equal_just_where_frequencies_are() -> Result<()> {
    each_type(|rope, trained| {
        let lengths = [1, trained, trained + 1, 999];
        for (a, b) in lengths.into_iter().flat_map(|a| lengths.map(|b| (a, b))) {
            let (first, second) = (rope.pinned(a)?, rope.pinned(b)?);
            let are_alike = first.frequencies() == second.frequencies();
            assert_eq!(rope.frequency_key(a) == rope.frequency_key(b), are_alike);
            assert_eq!(first.frequency_key(b), rope.frequency_key(a));
        }
        Ok(())
    })
}

#[test]
fn a_shift_needs_the_length_that_the_keys_have() -> Result<()> {
    each_type(|rope, _| {
        assert_refused(rope.shift(-5), &["with_seq_len", "pinned"]);
        let x = projected(1, 3, DType::F32, rope.device())?;
        for length in [20, 999] {
            let at = |start| Positions::from(start..start + 3).with_seq_len(length);
            let (keys, wanted) = (
                rope.at(at(9))?.apply_one(&x)?,
                rope.at(at(4))?.apply_one(&x)?,
            );
            let stated = rope.shift(Delta::from(-5).with_seq_len(length))?;
            for shift in [stated, rope.pinned(length)?.shift(-5)?] {
                assert!(distance(&shift.apply_one(&keys)?, &wanted) < 1e-6);
            }
        }
        Ok(())
    })
}
