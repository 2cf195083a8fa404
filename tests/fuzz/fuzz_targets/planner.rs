//! Any views of shared buffers give an error that changes nothing, or the result in new tensors.
#![no_main]

use arbitrary::Arbitrary;
use candle_core::{DType, Device, Result, Tensor};
use candle_rope::{
    Destination, Frequencies, HeadLayout, HeadNorm, Operand, Pairing, RotaryEmbedding,
};

#[derive(Arbitrary, Debug)]
struct Input {
    dtype: u8,
    pairing: u8,
    pairs: u8,
    tokens_first: bool,
    position: u64,
    sizes: [u8; 4],
    operands: [Plan; 3],
}

#[derive(Arbitrary, Debug)]
struct Plan {
    source: View,
    is_copied: bool,
    /// Whether its heads are joined into one dimension, if they come last.
    is_flat: bool,
    /// Where in the first buffer its weight begins.
    norm: Option<u8>,
    is_across_heads: bool,
    target: Target,
}

#[derive(Arbitrary, Debug)]
enum Target {
    New,
    InPlace,
    View(View),
    /// A cache, and the offset in it.
    At(View, u8),
    /// With the slots, and the run that channels are packed in.
    Pages(View, [i8; 8], Option<u8>),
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

/// As bits, with one for all NaNs.
fn values(x: &Tensor) -> Vec<u64> {
    if x.elem_count() == 0 {
        return Vec::new();
    }
    let values = x
        .flatten_all()
        .and_then(|x| x.to_dtype(DType::F64)?.to_vec1());
    let bits = |value: f64| {
        if value.is_nan() {
            u64::MAX
        } else {
            value.to_bits()
        }
    };
    values.unwrap().into_iter().map(bits).collect()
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
    let sources = input
        .operands
        .iter()
        .map(|plan| plan.source.of(&buffers, dims));
    let sources = sources.collect::<Result<Vec<_>>>()?;
    let q = &sources[0];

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
    let token_dim = if input.tokens_first { 1 } else { 2 };
    let tokens = q.dim(token_dim)?;
    let ids = Tensor::full(input.position as i64, (2, 1, tokens), &Device::Cpu)?;
    let rotation = rope.with_layout(layout).at(&ids)?;

    let (mut norms, mut inputs, mut targets) = (Vec::new(), Vec::new(), Vec::new());
    for (plan, source) in input.operands.iter().zip(&sources) {
        let norm = |at: u8| {
            let rms = |len| HeadNorm::rms(&buffers[0].narrow(0, at.into(), len)?, 0.1);
            match plan.is_across_heads {
                true => {
                    rms(source.dim(3 - token_dim)? * source.dim(3)?).map(HeadNorm::across_heads)
                }
                false => rms(source.dim(3)?),
            }
        };
        norms.push(plan.norm.map(norm).transpose()?);
        inputs.push(match plan.is_flat && input.tokens_first {
            true => (source.flatten_from(2)?, Some(source.dim(2)?)),
            false => (source.clone(), None),
        });
        targets.push(match &plan.target {
            Target::New => None,
            Target::InPlace => inputs.last().map(|(source, _)| (source.clone(), None)),
            Target::View(view) | Target::At(view, _) => Some((view.of(&buffers, dims)?, None)),
            Target::Pages(view, slots, run) => {
                let mut cache = view.of(&buffers, dims)?;
                if let Some(run) = run.map(|run| usize::from(run % 8) + 1) {
                    cache = cache.unfold(3, run, run)?;
                }
                let slots = Tensor::new(&slots.map(|slot| i64::from(slot % 9)), &Device::Cpu)?;
                Some((cache, Some(slots.narrow(0, 0, q.dim(0)? * tokens)?)))
            }
        });
    }
    let operands = [0, 1, 2].map(|i| {
        let (source, heads) = &inputs[i];
        let operand = match input.operands[i].is_copied {
            true => Operand::copied(source),
            false => Operand::rotated(source),
        };
        let operand = heads.map_or(operand, |heads| operand.with_heads(heads));
        norms[i]
            .as_ref()
            .map_or(operand, |norm| operand.with_norm(norm))
    });

    let offsets = input.operands.each_ref().map(|plan| match plan.target {
        Target::At(_, offset) => Some(usize::from(offset % 5)),
        _ => None,
    });

    let before = buffers.each_ref().map(values);
    let wanted = rotation.run(operands);
    let got = rotation.run([0, 1, 2].map(|i| match &targets[i] {
        None => operands[i],
        Some((view, None)) => operands[i].to(match offsets[i] {
            Some(offset) => Destination::at(view, offset),
            None => Destination::view(view),
        }),
        Some((cache, Some(slots))) => operands[i].to(Destination::paged(cache, slots)),
    }));
    let Ok(got) = got else {
        assert_eq!(buffers.each_ref().map(values), before);
        return Ok(());
    };
    for (i, (got, wanted)) in got.iter().zip(wanted.unwrap()).enumerate() {
        let Some((_, Some(slots))) = &targets[i] else {
            let written = match offsets[i] {
                Some(offset) => &got.narrow(token_dim, offset, tokens)?,
                None => got,
            };
            assert_eq!(values(written), values(&wanted));
            continue;
        };
        let by_token = wanted.transpose(1, token_dim)?;
        let (stored, wanted) = (values(got), values(&by_token));
        let width = wanted.len() / slots.elem_count().max(1);
        for (token, slot) in slots.to_vec1::<i64>()?.into_iter().enumerate() {
            if let Ok(slot) = usize::try_from(slot) {
                assert_eq!(
                    stored[slot * width..][..width],
                    wanted[token * width..][..width]
                );
            }
        }
    }
    // A move in the last cache gives what it gives in a contiguous copy, or changes nothing.
    if let Some((cache, Some(slots))) = &targets[2]
        && cache.elem_count() > 0
    {
        let before = buffers.each_ref().map(values);
        let copy = cache.force_contiguous()?.flatten_from(3)?;
        match rotation.apply_in_cache(Destination::paged(cache, slots)) {
            Ok(()) => {
                rotation
                    .apply_in_cache(Destination::paged(&copy, slots))
                    .unwrap();
                assert_eq!(values(cache), values(&copy));
            }
            Err(_) => assert_eq!(buffers.each_ref().map(values), before),
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    // An error is an acceptable answer; `run` asserts the rest.
    let _ = run(&input);
});
