//! Gives a new tensor its backward pass.
//!
//! With fixed angles and no norm, that is the forward kernel with the sine negated. Any other is
//! one pass of `cpu/backward/` on the CPU, and Candle's own ops on any other device.

mod node;
mod tensor_ops;

use candle_core::{Result, Shape, Storage, Tensor};

use super::output::into_tensor;
use super::{Job, Norm, Rotary, Table, cpu};
use crate::HeadLayout;

/// Makes a tensor of `result`, which is what the op made of `job`.
#[inline]
pub(super) fn output(
    job: &Job,
    result: (Storage, Shape),
    rotary: &Rotary,
    table: Table,
) -> Result<Tensor> {
    let is_tracked = job.src.track_op()
        || job.norm.is_some_and(|norm| norm.weight.track_op())
        || (job.rotates && table.is_learned());
    match is_tracked {
        true => node::record(job, result, rotary, table),
        false => Ok(into_tensor(result)),
    }
}

/// Each is present only if its tensor is tracked.
#[derive(Debug)]
pub(super) struct Gradients {
    pub src: Option<Tensor>,
    pub weight: Option<Tensor>,
    /// Of the cosines and then the sines, `[2, batch or 1, rows, pairs]`, in f32 or f64.
    pub table: Option<Tensor>,
}

/// The shape of [`Gradients::table`], for a table that a forward pass has read.
pub(super) fn gradient_dims(table: Table) -> [usize; 4] {
    let mut dims = [2, 1, 1, 1];
    let stated = table.tensors()[0].dims();
    dims[4 - stated.len()..].copy_from_slice(stated);
    dims
}

/// The arguments of one job's forward pass.
pub(super) struct Saved {
    src: Tensor,
    heads: Option<usize>,
    norm: Option<Norm>,
    rotates: bool,
    rotary: Rotary,
    /// A joined table, or else the cosines and the sines. They are tracked only if the job rotates.
    angles: (Tensor, Option<Tensor>),
}

impl Saved {
    pub fn new(job: &Job, rotary: &Rotary, table: Table) -> Result<Self> {
        let keep = |x: &Tensor| if job.rotates { x.clone() } else { x.detach() };
        let angles = match table {
            // A custom op has at most three arguments, so a weight leaves room only for one table.
            Table::Apart { cos, sin } if job.norm.is_none() => (keep(cos), Some(keep(sin))),
            _ => (keep(&table.joined(rotary.window)?), None),
        };
        Ok(Self {
            src: job.src.clone(),
            heads: job.heads,
            norm: job.norm.cloned(),
            rotates: job.rotates,
            rotary: *rotary,
            angles,
        })
    }

    fn table(&self) -> Table<'_> {
        match &self.angles {
            (table, None) => Table::Joined(table),
            (cos, Some(sin)) => Table::Apart { cos, sin },
        }
    }

    /// The tensors that get a gradient.
    fn tracked(&self) -> impl Iterator<Item = &Tensor> {
        let (weight, (cos, sin)) = (self.norm.as_ref().map(|norm| &norm.weight), &self.angles);
        let all = [Some(&self.src), weight, Some(cos), sin.as_ref()];
        all.into_iter().flatten().filter(|x| x.track_op())
    }

    /// The gradient of each [tracked](Self::tracked) tensor, from that of the job's result.
    fn backward(&self, gradient: &Tensor) -> Result<Vec<Tensor>> {
        if gradient.elem_count() == 0 {
            return self.tracked().map(Tensor::zeros_like).collect();
        }
        if self.norm.is_none() && !self.table().is_learned() {
            return Ok(vec![self.rotate_back(gradient)?]);
        }
        let Gradients { src, weight, table } =
            match gradient.device().is_cpu() && !wants_second_derivatives() {
                true => self.fused(cpu::Level::best()?, gradient)?,
                false => self.in_tensor_ops(gradient)?,
            };
        let mut all: Vec<_> = src.into_iter().chain(weight).collect();
        match (table, self.table()) {
            (Some(table), Table::Apart { cos, sin }) => {
                for (i, x) in [cos, sin].iter().enumerate().filter(|(_, x)| x.track_op()) {
                    all.push(table.get(i)?.reshape(x.shape())?.to_dtype(x.dtype())?);
                }
            }
            (table, _) => all.extend(table),
        }
        Ok(all)
    }

    /// The gradient of a source with no norm, under fixed angles.
    fn rotate_back(&self, gradient: &Tensor) -> Result<Tensor> {
        let (mut rotary, mut gradient) = (self.rotary.transposed(), gradient.clone());
        // A flat source has its tokens first, so this spares the reshape below a copy.
        if self.heads.is_some() && rotary.layout == HeadLayout::HeadsFirst {
            (rotary.layout, gradient) = (HeadLayout::TokensFirst, gradient.transpose(1, 2)?);
        }
        if self.rotates {
            let job = Job {
                is_gradient: true,
                ..Job::rotated("the gradient", &gradient)
            };
            [gradient] = super::rotate(&rotary, self.table(), [job])?;
        }
        gradient.reshape(self.src.shape())
    }

    /// The backward pass on the CPU, for a `gradient` that is not empty.
    pub fn fused(&self, level: cpu::Level, gradient: &Tensor) -> Result<Gradients> {
        let job = Job {
            heads: self.heads,
            norm: self.norm.as_ref(),
            rotates: self.rotates,
            ..Job::rotated("the input", &self.src)
        };
        cpu::backward::run(level, &self.rotary, self.table(), job, gradient)
    }
}

/// Whether Candle has been told to record the backward pass itself. The fused one records nothing.
fn wants_second_derivatives() -> bool {
    std::env::var_os("CANDLE_GRAD_DO_NOT_DETACH").is_some_and(|on| !on.is_empty() && on != "0")
}
