//! Any views of shared buffers give an error that changes nothing, or the result of `apply`.
#![no_main]

use arbitrary::Arbitrary;
use candle_core::{DType, Device, Result, Tensor};
use candle_rope::{Frequencies, HeadLayout, Pairing, RotaryEmbedding};

#[derive(Arbitrary, Debug)]
struct Input {
    dtype: u8,
    pairing: u8,
    pairs: u8,
    tokens_first: bool,
    position: u64,
    into: bool,
    sizes: [u8; 4],
    views: [View; 3],
}

#[derive(Arbitrary, Debug)]
struct View {
    buffer: bool,
    offset: u8,
    steps: [Step; 4],
}

#[derive(Arbitrary, Debug)]
enum Step {
    Keep,
    Transpose(u8, u8),
    Narrow(u8, u8, u8),
    Broadcast(u8),
    /// Replaces a dimension by windows that may overlap, and drops the first dimension.
    Unfold(u8, u8, u8),
}

impl View {
    fn of(&self, buffers: &[Tensor; 2], dims: [usize; 4]) -> Result<Tensor> {
        let flat = &buffers[usize::from(self.buffer)];
        let mut x = flat
            .narrow(0, self.offset.into(), dims.iter().product())?
            .reshape(&dims[..])?;
        let dim = |dim: u8| usize::from(dim % 4);
        for step in &self.steps {
            x = match *step {
                Step::Keep => x,
                Step::Transpose(a, b) => x.transpose(dim(a), dim(b))?,
                Step::Narrow(d, start, len) => x.narrow(dim(d), (start % 4).into(), len.into())?,
                Step::Broadcast(d) => x.narrow(dim(d), 0, 1)?.broadcast_as(x.shape())?,
                Step::Unfold(d, size, step) => x
                    .unfold(dim(d), size.max(1).into(), step.max(1).into())?
                    .narrow(0, 0, 1)?
                    .squeeze(0)?,
            };
        }
        Ok(x)
    }
}

fn values(x: &Tensor) -> Vec<f64> {
    if x.elem_count() == 0 {
        return Vec::new();
    }
    x.flatten_all()
        .and_then(|x| x.to_dtype(DType::F64)?.to_vec1())
        .unwrap()
}

fn run(input: &Input) -> Result<()> {
    let dtype = [DType::F32, DType::BF16, DType::F16, DType::F64][usize::from(input.dtype % 4)];
    let pairing = [
        Pairing::HalfSplit,
        Pairing::Interleaved,
        Pairing::HalfSplitPerAxis,
    ];
    let [a, b, c, d] = input.sizes.map(usize::from);
    let dims = [a % 3, b % 5, c % 5, d % 70];
    let len = 255 + dims.iter().product::<usize>();
    let buffer = || Tensor::arange(0f32, len as f32, &Device::Cpu)?.to_dtype(dtype);
    let buffers = [buffer()?, buffer()?];
    let [q, k, slot] = input.views.each_ref().map(|view| view.of(&buffers, dims));
    let (q, k, slot) = (q?, k?, slot?);

    let pairs = usize::from(input.pairs % 36);
    let frequencies = Frequencies::new(vec![0.37; pairs])?;
    let frequencies = frequencies.with_axes((0..pairs).map(|pair| pair % 2).collect())?;
    let pairing = pairing[usize::from(input.pairing % 3)];
    let rope = RotaryEmbedding::from_frequencies(frequencies, q.dim(3)?, pairing, &Device::Cpu)?;
    let layout = if input.tokens_first {
        HeadLayout::TokensFirst
    } else {
        HeadLayout::HeadsFirst
    };
    let tokens = q.dim(if input.tokens_first { 1 } else { 2 })?;
    let ids = Tensor::full(input.position as i64, (2, 1, tokens), &Device::Cpu)?;
    let rotation = rope.with_layout(layout).at(&ids)?;

    let before = buffers.each_ref().map(values);
    let wanted = rotation.apply(&q, &k);
    let got = if input.into {
        rotation.apply_into(&q, &k, &slot).map(|q| (q, slot))
    } else {
        rotation.apply_in_place(&q, &k).map(|()| (q, k))
    };
    match got {
        Ok((q, k)) => {
            let (wanted_q, wanted_k) = wanted.unwrap();
            assert_eq!(
                (values(&q), values(&k)),
                (values(&wanted_q), values(&wanted_k))
            );
        }
        Err(_) => assert_eq!(buffers.each_ref().map(values), before),
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    // An error is an acceptable answer; `run` asserts the rest.
    let _ = run(&input);
});
