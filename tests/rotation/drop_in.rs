//! `rotary_emb` against candle-nn's, and angles that leave or enter the crate as cos and sin.

use candle_core::{D, Var};
use candle_nn::rotary_emb as theirs;
use candle_rope::{
    HeadLayout, HeadNorm, Operand, Pairing, Positions, Rotation, rotary_emb as ours,
};

use super::*;

type Function = fn(&Tensor, &Tensor, &Tensor) -> Result<Tensor>;

/// Ours, theirs, and the shape of 2 sequences of 5 tokens with 3 heads.
const FUNCTIONS: [(Function, Function, [usize; 4]); 3] = [
    (ours::rope, theirs::rope, [2, 3, 5, HEAD_DIM]),
    (ours::rope_i, theirs::rope_i, [2, 3, 5, HEAD_DIM]),
    (ours::rope_thd, theirs::rope_thd, [2, 5, 3, HEAD_DIM]),
];
const PAIRS: usize = HEAD_DIM / 2;

fn wide(dims: &[usize], seed: usize) -> Result<Tensor> {
    noise(dims, seed, CPU)?.to_dtype(DType::F64)
}

/// The same values with the last two dimensions swapped in memory.
fn strided(x: &Tensor) -> Result<Tensor> {
    x.t()?.contiguous()?.t()
}

/// candle-nn's result in f64, from tables of the one form that it always reads rightly.
fn reference(function: Function, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let plain = |x: &Tensor| x.to_dtype(DType::F64)?.contiguous();
    let rows = |x: &Tensor| plain(&x.narrow(D::Minus2, 0, 5)?.broadcast_as((2, 5, PAIRS))?);
    function(&plain(x)?, &rows(cos)?, &rows(sin)?)
}

#[test]
fn results_are_candle_nn_s_for_every_form_of_table() -> Result<()> {
    let (short, long): (&[usize], &[usize]) = (&[5, PAIRS], &[9, PAIRS]);
    let (each, each_long): (&[usize], &[usize]) = (&[2, 5, PAIRS], &[2, 7, PAIRS]);
    let tables = [
        (short, short),
        (long, long),
        (long, short),
        (each, each),
        (each_long, each_long),
        (each_long, each),
        (long, each),
    ];
    // Half a unit in the last place of a value below 2, and then the error of f32 itself.
    let half_ulp = |bits| 0.5f64.powi(bits) + 3e-7;
    let dtypes = [
        (DType::F64, 1e-15),
        (DType::F32, 3e-7),
        (DType::F16, half_ulp(11)),
        (DType::BF16, half_ulp(8)),
    ];
    for ((ours, theirs, dims), (dtype, bound)) in
        FUNCTIONS.into_iter().flat_map(|f| dtypes.map(|d| (f, d)))
    {
        let made = |dims: &[usize], seed| noise(dims, seed, CPU)?.to_dtype(dtype);
        for (cos, sin) in tables {
            let (x, cos, sin) = (made(&dims, 1)?, made(cos, 2)?, made(sin, 3)?);
            let wanted = reference(theirs, &x, &cos, &sin)?;
            let got = ours(&x, &cos, &sin)?;
            assert!(got.is_contiguous() && got.dtype() == dtype);
            assert!(
                distance(&got, &wanted) <= bound,
                "{dtype:?} {cos:?} {sin:?}"
            );
            assert_eq!(
                distance(&ours(&strided(&x)?, &strided(&cos)?, &sin)?, &got),
                0.0
            );
            assert_eq!(distance(&ours(&x, &cos, &strided(&sin)?)?, &got), 0.0);
        }
        // Rows from an offset, as a model takes them, which every device reads where they are.
        let (x, cos, sin) = (made(&dims, 1)?, made(long, 2)?, made(long, 3)?);
        let wanted = reference(theirs, &x, &cos.narrow(0, 3, 5)?, &sin.narrow(0, 1, 5)?)?;
        for device in DEVICES
            .iter()
            .filter(|device| dtype != DType::F64 || !device.is_metal())
        {
            let [x, cos, sin] = [&x, &cos, &sin].map(|x| x.to_device(device).unwrap());
            let got = ours(&x, &cos.narrow(0, 3, 5)?, &sin.narrow(0, 1, 5)?)?;
            assert!(distance(&got, &wanted) <= bound, "{dtype:?} on {device:?}");
        }
    }
    Ok(())
}

#[test]
fn what_candle_nn_refuses_for_its_shape_or_dtype_is_refused() -> Result<()> {
    for (ours, theirs, dims) in FUNCTIONS {
        let (x, good) = (noise(&dims, 1, CPU)?, noise(&[5, PAIRS], 2, CPU)?);
        for (bad, mention) in [
            (noise(&[4, PAIRS], 3, CPU)?, "[4, 8]"),
            (noise(&[5, PAIRS - 1], 3, CPU)?, "[5, 7]"),
            (noise(&[3, 5, PAIRS], 3, CPU)?, "[3, 5, 8]"),
            (noise(&[PAIRS], 3, CPU)?, "[8]"),
            (good.to_dtype(DType::F16)?, "F16"),
        ] {
            assert!(theirs(&x, &bad, &good).is_err());
            assert_refused(ours(&x, &bad, &good), &["cos", mention]);
            assert_refused(ours(&x, &good, &bad), &["sin", mention]);
        }
        assert_refused(ours(&x.get(0)?, &good, &good), &["4 dimensions"]);
        let whole = |x: &Tensor| x.to_dtype(DType::U32);
        assert_refused(ours(&whole(&x)?, &whole(&good)?, &whole(&good)?), &["U32"]);
        let empty = x.narrow(0, 0, 0)?;
        assert_eq!(ours(&empty, &good, &good)?.dims(), empty.dims());
    }
    Ok(())
}

/// Tracks one input at a time, so that each is enough to have the call recorded.
fn assert_gradients(
    inputs: [Tensor; 3],
    call: impl Fn([&Tensor; 3]) -> Result<Tensor>,
) -> Result<()> {
    for (which, input) in inputs.iter().enumerate() {
        let loss = |changed: &Tensor| {
            let mut inputs = inputs.each_ref();
            inputs[which] = changed;
            let y = call(inputs)?;
            wide(y.dims(), 9)? * y
        };
        let var = Var::from_tensor(input)?;
        let tracked = loss(&var)?;
        assert!(distance(&tracked, &loss(input)?) < 1e-12);
        let gradient = tracked.backward()?.get(&var).unwrap().clone();
        for seed in 10..13 {
            let step = (wide(input.dims(), seed)? * 1e-6)?;
            // The difference of two sums would be mostly their rounding errors.
            let change =
                ((loss(&(input + &step)?)? - loss(&(input - &step)?)?)? / 2.0)?.sum_all()?;
            let error = distance(&(&gradient * step)?.sum_all()?, &change);
            assert!(error < 1e-13, "input {which}: {error} in {change}");
        }
    }
    Ok(())
}

#[test]
fn gradients_reach_x_cos_and_sin() -> Result<()> {
    for (ours, _, dims) in FUNCTIONS {
        for table in [&[7, PAIRS][..], &[2, 7, PAIRS]] {
            let inputs = [wide(&dims, 1)?, wide(table, 2)?, wide(table, 3)?];
            assert_gradients(inputs, |[x, cos, sin]| ours(x, cos, sin))?;
        }
    }
    Ok(())
}

#[test]
fn half_precision_gradients_are_those_of_f32_rounded() -> Result<()> {
    let gradients = |dtype| -> Result<Vec<Tensor>> {
        let var = |dims: &[usize], seed| {
            Var::from_tensor(
                &noise(dims, seed, CPU)?
                    .to_dtype(DType::BF16)?
                    .to_dtype(dtype)?,
            )
        };
        let vars = [
            var(&FUNCTIONS[0].2, 1)?,
            var(&[7, PAIRS], 2)?,
            var(&[7, PAIRS], 3)?,
        ];
        let found = ours::rope(&vars[0], &vars[1], &vars[2])?
            .sum_all()?
            .backward()?;
        vars.iter()
            .map(|var| found.get(var).unwrap().to_dtype(DType::BF16))
            .collect()
    };
    for (got, wanted) in std::iter::zip(gradients(DType::BF16)?, gradients(DType::F32)?) {
        assert_eq!(distance(&got, &wanted), 0.0);
    }
    Ok(())
}

#[test]
fn learned_angles_get_gradients_through_every_kind_of_operand() -> Result<()> {
    let norm = HeadNorm::rms(&wide(&[HEAD_DIM], 4)?, 0.1)?.with_unit_offset();
    for (layout, pairing) in [
        (HeadLayout::HeadsFirst, Pairing::HalfSplit),
        (HeadLayout::TokensFirst, Pairing::Interleaved),
    ] {
        for dims in [&[2, 5, 3 * HEAD_DIM][..], &[5, 3 * HEAD_DIM]] {
            let inputs = [wide(dims, 1)?, wide(&[5, 6], 2)?, wide(&[5, 6], 3)?];
            assert_gradients(inputs, |[x, cos, sin]| {
                let rotation = Rotation::from_cos_sin(cos, sin, HEAD_DIM, pairing)?;
                let [q, k, v] = rotation.with_layout(layout).inverse().run([
                    Operand::rotated(x).with_heads(3),
                    Operand::rotated(x).with_heads(3).with_norm(&norm),
                    Operand::copied(x).with_heads(3),
                ])?;
                (q * k)? + v
            })?;
        }
    }
    Ok(())
}

#[test]
fn cos_sin_gives_candle_nn_the_rotation_itself() -> Result<()> {
    for parameters in [DEFAULT, YARN, DYNAMIC, LONGROPE, MROPE] {
        let rope = embedding(parameters, CPU)?;
        let rows = rope.at(Positions::per_row(&[3, 900], 5).with_seq_len(905))?;
        for (rotation, dims) in [
            (rope.at(7..12)?, &[5, PAIRS][..]),
            (
                rope.at(Positions::from(700..705).with_seq_len(705))?
                    .inverse(),
                &[5, PAIRS],
            ),
            (rows, &[2, 5, PAIRS]),
        ] {
            for (dtype, bound) in [(DType::F32, 1e-6), (DType::F64, 1e-14)] {
                let x = noise(&FUNCTIONS[0].2, 1, CPU)?.to_dtype(dtype)?;
                let (cos, sin) = rotation.cos_sin(dtype)?;
                assert_eq!((cos.dims(), sin.dims()), (dims, dims));
                assert!(distance(&theirs::rope(&x, &cos, &sin)?, &rotation.apply_one(&x)?) < bound);
            }
        }
    }
    Ok(())
}

#[test]
fn cos_sin_is_a_copy_in_the_dtype_asked_for() -> Result<()> {
    let rope = embedding(DEFAULT, CPU)?;
    let rotation = rope.at(1..3)?;
    let (cos, sin) = rotation.cos_sin(DType::F32)?;
    let before = values(&cos);
    assert_eq!(
        distance(
            &rotation.cos_sin(DType::BF16)?.0,
            &cos.to_dtype(DType::BF16)?
        ),
        0.0
    );
    cos.slice_set(&sin, 0, 0)?;
    assert_eq!(values(&rope.at(1..3)?.cos_sin(DType::F32)?.0), before);
    assert_eq!(rope.shift(4)?.cos_sin(DType::F16)?.0.dims(), [1, PAIRS]);
    assert_eq!(rope.at(256..256)?.cos_sin(DType::F16)?.1.dims(), [0, PAIRS]);
    assert_refused(rotation.cos_sin(DType::I64), &["dtype", "I64"]);
    Ok(())
}

#[test]
fn a_rotation_follows_its_variables_and_their_views_through_a_step() -> Result<()> {
    let x = wide(&[1, 2, 5, HEAD_DIM], 1)?;
    let rotation =
        |cos: &Tensor, sin: &Tensor| Rotation::from_cos_sin(cos, sin, HEAD_DIM, Pairing::HalfSplit);
    for dtype in [DType::F64, DType::F32, DType::BF16] {
        let angles = |rows, seed| wide(&[rows, PAIRS], seed)?.to_dtype(dtype);
        let (cos, long_sin) = (
            Var::from_tensor(&angles(5, 2)?)?,
            Var::from_tensor(&angles(9, 3)?)?,
        );
        let (x, sin) = (x.to_dtype(dtype)?, long_sin.narrow(0, 2, 5)?);
        let learned = rotation(&cos, &sin)?;
        let both = [learned.inverse(), learned];
        for seed in [4, 6] {
            let now = rotation(&cos.detach(), &sin.detach())?;
            for (learned, now) in std::iter::zip(&both, [now.inverse(), now]) {
                let y = learned.apply_one(&x)?;
                assert_eq!(distance(&y, &now.apply_one(&x)?), 0.0);
                assert_eq!(
                    distance(&learned.cos_sin(dtype)?.1, &now.cos_sin(dtype)?.1),
                    0.0
                );
                assert!(y.backward()?.get(&long_sin).is_some());
            }
            cos.set(&angles(5, seed)?)?;
            long_sin.set(&angles(9, seed + 1)?)?;
        }
        cos.set(&(angles(5, 2)? * f64::NAN)?)?;
        assert_refused(both[1].apply_one(&x), &["finite", "NaN"]);
    }
    Ok(())
}
