//! The short path for one token either does just what the general path does, or does nothing.

use std::cell::Cell;

use candle_core::{DType, Device, Result, Tensor, Var};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use crate::HeadLayout;
use crate::ops::cpu::{self, Level};
use crate::ops::{self, Channels, Job, Norm, Rotary, Table, Window};

const CASES: u32 = 1500;
const ROWS: usize = 4;

/// Decides each feature of a call in turn, so that the same choices build the same call again.
struct Choices<'a>(std::slice::Iter<'a, u8>);

impl Choices<'_> {
    fn below(&mut self, count: usize) -> usize {
        usize::from(*self.0.next().expect("enough choices")) % count
    }

    /// Whether to do something that the short path may have to decline, or that is wrong.
    fn rarely(&mut self) -> bool {
        self.below(128) == 127
    }

    /// A view of `dims` that skips some of its storage, which joins `storages`.
    fn tensor(
        &mut self,
        dims: &[usize],
        dtype: DType,
        storages: &mut Vec<Tensor>,
    ) -> Result<Tensor> {
        let (mut dims, dim) = (dims.to_vec(), self.below(dims.len()));
        dims[dim] += usize::from(self.rarely());
        let (mut whole, skipped) = (dims.clone(), self.below(3));
        whole[dim] += skipped;
        let seed = storages.len() * 1000;
        let values = (0..whole.iter().product()).map(|i: usize| ((i + seed) as f32).sin());
        let mut storage = Tensor::from_vec(values.collect(), whole, &Device::Cpu)?;
        storage = storage.to_dtype(if self.rarely() { DType::F16 } else { dtype })?;
        if self.rarely() {
            storage = Var::from_tensor(&storage)?.into_inner();
        }
        if self.rarely() && dims.len() > 1 {
            storage = storage.t()?.force_contiguous()?.t()?;
        }
        storages.push(storage.clone());
        let view = storage.narrow(dim, skipped, dims[dim])?;
        match self.rarely() {
            true => view.narrow(dim, 0, 1)?.broadcast_as(dims),
            false => Ok(view),
        }
    }
}

struct OwnedJob {
    src: Tensor,
    heads: Option<usize>,
    rotates: bool,
    norm: Option<Norm>,
    dst: Option<Tensor>,
    offset: Option<usize>,
}

struct Call {
    rotary: Rotary,
    /// One joined table, or cos and sin.
    angles: Vec<Tensor>,
    operands: Vec<OwnedJob>,
    storages: Vec<Tensor>,
}

impl Call {
    fn new(choices: &[u8]) -> Result<Self> {
        let (c, mut storages) = (&mut Choices(choices.iter()), Vec::new());
        let dtype = [DType::F32, DType::BF16, DType::F16, DType::F64][c.below(4)];
        let (pairs, start) = ([1, 6, 32, 44][c.below(4)], c.below(2) * 3);
        let channels = Channels {
            head_dim: start + 2 * pairs + c.below(2) * 5,
            start,
            pairs,
            block_pairs: [1, pairs, pairs.div_ceil(2)][c.below(3)],
        };
        let rotary = Rotary {
            channels,
            layout: [HeadLayout::HeadsFirst, HeadLayout::TokensFirst][c.below(2)],
            window: Window::Tokens {
                first: c.below(ROWS) + usize::from(c.rarely()) * ROWS,
                count: 1,
            },
            cos_scale: 1.1,
            sin_scale: -0.7,
        };
        let dims: &[usize] = &[2, 1, ROWS, pairs][c.below(3)..];
        let mut angles = Vec::new();
        for _ in 0..if dims.len() == 4 { 1 } else { 2 } {
            angles.push(
                c.tensor(dims, ops::table_dtype(dtype), &mut storages)?
                    .contiguous()?,
            );
        }
        let mut operands: Vec<OwnedJob> = Vec::new();
        for _ in 0..3 {
            let mut operand = Self::operand(c, &rotary, dtype, &mut storages)?;
            if let Some(earlier) = operands.last() {
                if c.rarely() {
                    operand.dst = Some(earlier.dst.as_ref().unwrap_or(&earlier.src).clone());
                } else if c.below(16) == 0 {
                    (operand.src, operand.heads) = (earlier.src.clone(), earlier.heads);
                }
            }
            operands.push(operand);
        }
        Ok(Self {
            rotary,
            angles,
            operands,
            storages,
        })
    }

    fn operand(
        c: &mut Choices,
        rotary: &Rotary,
        dtype: DType,
        storages: &mut Vec<Tensor>,
    ) -> Result<OwnedJob> {
        let (heads, rotates) = ([2, 3, 2, 3, 11][c.below(5)], c.below(3) > 0);
        let dim = if rotates { rotary.channels.head_dim } else { 7 };
        let skip_batch = c.below(2);
        let split = |tokens, skip_batch| match rotary.layout {
            HeadLayout::HeadsFirst => vec![1, heads, tokens, dim],
            HeadLayout::TokensFirst => [1, tokens, heads, dim][skip_batch..].to_vec(),
        };
        let is_flat = c.below(2) == 0;
        let src = match is_flat {
            true => c.tensor(&[1, 1, heads * dim][skip_batch..], dtype, storages)?,
            false => c.tensor(&split(1, skip_batch), dtype, storages)?,
        };
        let (dst, offset) = match c.below(5) {
            0 => (None, None),
            1 => (Some(src.clone()), None),
            2 => (Some(c.tensor(src.dims(), dtype, storages)?), None),
            3 => {
                let dims = split(1, skip_batch ^ usize::from(c.below(8) == 0));
                (Some(c.tensor(&dims, dtype, storages)?), None)
            }
            _ => {
                let offset = c.below(ROWS) + usize::from(c.below(16) == 0);
                let dims = split(ROWS, c.below(2));
                (Some(c.tensor(&dims, dtype, storages)?), Some(offset))
            }
        };
        let weight_dtype = [dtype, DType::F32][c.below(2)];
        let across_heads = c.below(32) == 0;
        let len = dim * [1, heads][usize::from(across_heads) * c.below(2)];
        let norm = Norm {
            across_heads,
            weight: c.tensor(&[len], weight_dtype, storages)?,
            eps: 0.01,
            adds_one: c.below(2) == 0,
        };
        Ok(OwnedJob {
            src,
            heads: is_flat.then_some(heads),
            rotates,
            norm: (c.below(2) == 0).then_some(norm),
            dst,
            offset,
        })
    }

    fn table(&self) -> Table<'_> {
        match &self.angles[..] {
            [cos, sin] => Table::Apart { cos, sin },
            joined => Table::Joined(&joined[0]),
        }
    }

    fn jobs(&self) -> [Job<'_>; 3] {
        [0, 1, 2].map(|i| &self.operands[i]).map(|x| Job {
            heads: x.heads,
            norm: x.norm.as_ref(),
            rotates: x.rotates,
            dst: x.dst.as_ref(),
            offset: x.offset,
            ..Job::rotated("x", &x.src)
        })
    }
}

/// A shape, whether the tensor is tracked, and its bits.
type Content = (Vec<usize>, bool, Vec<u64>);

fn contents(tensors: &[Tensor]) -> Result<Vec<Content>> {
    let content = |x: &Tensor| {
        let values = x.to_dtype(DType::F64)?.flatten_all()?.to_vec1::<f64>()?;
        let bits = values.into_iter().map(f64::to_bits).collect();
        Ok((x.dims().to_vec(), x.track_op(), bits))
    };
    tensors.iter().map(content).collect()
}

/// Whether the short path took the call.
fn compare(level: Level, choices: &[u8]) -> Result<bool> {
    let (short, general) = (Call::new(choices)?, Call::new(choices)?);
    let mut new = [const { None }; 3];
    let is_taken =
        cpu::rotate_token(level, &short.rotary, short.table(), &short.jobs(), &mut new).is_some();
    if is_taken {
        let back_end = |plan: &_, buffers: &mut ops::Buffers| cpu::rotate(level, plan, buffers);
        let wanted = ops::rotate_with(&general.rotary, general.table(), general.jobs(), back_end)?;
        assert_eq!(
            contents(&ops::results(&short.jobs(), new))?,
            contents(&wanted)?
        );
    } else {
        assert!(new.iter().all(Option::is_none));
    }
    assert_eq!(contents(&short.storages)?, contents(&general.storages)?);
    Ok(is_taken)
}

#[test]
fn it_gives_the_general_path_s_bits_or_leaves_everything_as_it_was() {
    let (taken, levels) = (Cell::new(0), Level::available());
    let choices = (0..levels.len(), prop::collection::vec(any::<u8>(), 170));
    let outcome = TestRunner::new(super::cases(CASES)).run(&choices, |(level, choices)| {
        taken.set(taken.get() + u32::from(compare(levels[level].1, &choices)?));
        Ok(())
    });
    outcome.unwrap();
    assert!(
        (CASES / 3..CASES * 4 / 5).contains(&taken.get()),
        "{taken:?} were taken"
    );
}
