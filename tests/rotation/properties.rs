//! What makes it a rotary embedding.

use candle_rope::{Frequencies, Pairing, Rotation};

use super::*;

fn dot(a: &Tensor, b: &Tensor) -> f64 {
    std::iter::zip(values(a), values(b))
        .map(|(a, b)| a * b)
        .sum()
}

fn at(rope: &RotaryEmbedding, position: usize, x: &Tensor) -> Result<Tensor> {
    rope.at(position..position + 1)?.apply_one(x)
}

#[test]
fn the_worked_example() -> Result<()> {
    let json = include_str!("../fixtures/worked_example.json");
    let vectors: [Vec<f32>; 2] = serde_json::from_str(json).unwrap();
    let config = RopeConfig::from_json(r#"{"head_dim": 64, "rope_theta": 10000}"#)?;
    let config = config.with_pairing(Pairing::Interleaved)?;
    for device in &*DEVICES {
        let rope = RotaryEmbedding::new(&config, device)?;
        let [q, k] = vectors
            .each_ref()
            .map(|x| Tensor::from_slice(x, (1, 1, 1, 64), device).unwrap());
        for (m, n, score) in [(5, 2, -8.2811), (105, 102, -8.2811), (5, 4, -11.4563)] {
            let (q, k) = (at(&rope, m, &q)?, at(&rope, n, &k)?);
            assert!(
                (dot(&q, &k) - score).abs() < 5e-5,
                "({m}, {n}): {}",
                dot(&q, &k)
            );
            assert!((dot(&q, &q).sqrt() - 8.3705).abs() < 5e-5);
        }
    }
    Ok(())
}

#[test]
fn scores_depend_only_on_distance_and_lengths_are_kept() -> Result<()> {
    for (device, parameters) in DEVICES.iter().flat_map(|device| FIXED.map(|p| (device, p))) {
        let rope = embedding(parameters, device)?;
        let (q, k) = (
            noise(&[1, 1, 1, HEAD_DIM], 1, device)?,
            noise(&[1, 1, 1, HEAD_DIM], 2, device)?,
        );
        let near = dot(&at(&rope, 7, &q)?, &at(&rope, 0, &k)?);
        for start in [1, 252, 100_000, 1 << 24, 1 << 40] {
            let (far_q, far_k) = (at(&rope, start + 7, &q)?, at(&rope, start, &k)?);
            assert!(
                (dot(&far_q, &far_k) - near).abs() < 2e-6,
                "{parameters} at {start}"
            );
            let growth = (dot(&far_q, &far_q) / dot(&q, &q)).sqrt();
            assert!(
                (growth - rope.attention_factor()).abs() < 3e-7,
                "{parameters} at {start}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_huge_advertised_length_keeps_a_small_cache_and_exact_angles() -> Result<()> {
    let json = r#"{"head_dim": 128, "rope_theta": 5e5, "max_position_embeddings": 10485760}"#;
    let config = RopeConfig::from_json(json)?;
    let build = || RotaryEmbedding::new(&config, CPU);
    assert!(allocations::bytes_allocated(|| build().map(drop))? < 17 << 20);

    // The last row of a cache of 16 MiB, and the last position of the model.
    let rope = build()?;
    for position in [32_767, 10_485_759] {
        let (cos, sin) = rope.at(position..position + 1)?.cos_sin(DType::F32)?;
        let (cos, sin) = (values(&cos), values(&sin));
        for (pair, frequency) in rope.frequencies().inv_freq().iter().enumerate() {
            let angle = position as f64 * frequency;
            assert!(
                (cos[pair] - angle.cos()).abs() < 2e-7 && (sin[pair] - angle.sin()).abs() < 2e-7
            );
        }
    }
    Ok(())
}

#[test]
fn f64_inputs_get_f64_angles_inside_and_outside_the_cache() -> Result<()> {
    for device in DEVICES.iter().filter(|device| !device.is_metal()) {
        let rope = embedding(DEFAULT, device)?;
        let unit: Vec<f64> = [[1.0; 8], [0.0; 8]].concat();
        let x = Tensor::from_vec(unit, (1, 1, 1, HEAD_DIM), device)?;
        for position in [200, 1 << 24] {
            let rotated = values(&at(&rope, position, &x)?);
            for (pair, frequency) in rope.frequencies().inv_freq().iter().enumerate() {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                assert!((rotated[pair] - cos).hypot(rotated[pair + 8] - sin) < 1e-15);
            }
        }
    }
    Ok(())
}

#[test]
fn agrees_with_candle_nn_and_with_its_own_tables_handed_back() -> Result<()> {
    use candle_nn::rotary_emb::{rope, rope_i};

    let x = noise(&[2, 3, 5, HEAD_DIM], 1, CPU)?;
    let frequencies = embedding(DEFAULT, CPU)?.frequencies().clone();
    for pairing in [Pairing::HalfSplit, Pairing::Interleaved] {
        let ours = RotaryEmbedding::from_frequencies(frequencies.clone(), HEAD_DIM, pairing, CPU)?;
        let (cos, sin) = ours.at(9..14)?.cos_sin(DType::F32)?;
        let got = ours.at(9..14)?.apply_one(&x)?;
        let theirs = if pairing == Pairing::HalfSplit {
            rope
        } else {
            rope_i
        };
        assert!(distance(&got, &theirs(&x, &cos, &sin)?) < 3e-7);

        let by_hand = Rotation::from_cos_sin(&cos, &sin, HEAD_DIM, pairing)?;
        assert_eq!(distance(&got, &by_hand.apply_one(&x)?), 0.0);
        assert!(distance(&got, &by_hand.apply_one(&x.to_dtype(DType::F64)?)?) < 3e-7);
    }
    Ok(())
}

#[test]
fn half_split_per_axis_is_half_split_within_each_block() -> Result<()> {
    for device in &*DEVICES {
        let both = Frequencies::new(vec![1.0, 0.1, 1.0, 0.1])?.with_axes(vec![0, 0, 1, 1])?;
        let both = RotaryEmbedding::from_frequencies(both, 8, Pairing::HalfSplitPerAxis, device)?;
        let one = Frequencies::new(vec![1.0, 0.1])?;
        let one = RotaryEmbedding::from_frequencies(one, 4, Pairing::HalfSplit, device)?;
        let x = noise(&[1, 2, 1, 8], 1, device)?;
        let got = both
            .at(&Tensor::new(&[[[3u32]], [[11]]], device)?)?
            .apply_one(&x)?;
        for (block, position) in [(0, 3), (4, 11)] {
            let wanted = at(&one, position, &x.narrow(3, block, 4)?)?;
            assert_eq!(distance(&got.narrow(3, block, 4)?, &wanted), 0.0);
        }
    }
    Ok(())
}

#[test]
#[ignore = "takes 5 GiB"]
fn more_than_two_to_the_31_elements() -> Result<()> {
    let (tokens, heads) = ((1 << 17) + 1, 1024);
    for device in &*DEVICES {
        let rope = embedding(DEFAULT, device)?.with_layout(candle_rope::HeadLayout::TokensFirst);
        let token = noise(&[1, heads, HEAD_DIM], 1, CPU)?
            .to_dtype(DType::BF16)?
            .to_device(device)?;
        let large = rope
            .at(0..tokens)?
            .apply_one(&token.broadcast_as((tokens, heads, HEAD_DIM))?)?;
        assert!(large.elem_count() > 1 << 31);
        let shift = rope.shift(5)?;
        shift.apply_one_in_place(&large)?;
        for position in [0, tokens / 2, tokens - 1] {
            let wanted = shift.apply_one(&at(&rope, position, &token)?)?;
            // A shift by nothing copies the token out, so that only it is downloaded.
            let got = rope.shift(0)?.apply_one(&large.narrow(0, position, 1)?)?;
            assert_eq!(distance(&got, &wanted), 0.0);
        }
    }
    Ok(())
}
