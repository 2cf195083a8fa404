//! The backward pass of a norm, of learned angles, or of both, in one pass over memory.
//!
//! With `g` the gradient of the result, and `a` and `b` the two channels of a pair:
//!
//! ```text
//! unit   = x * factor, where factor = 1 / sqrt(mean(x²) + eps)
//! normed = unit * weight
//! back   = g, rotated by the opposite angle
//!
//! gradient of x       = factor * (back * weight - unit * mean(back * weight * unit))
//! gradient of weight += back * unit
//! gradient of cos    += g[a] * normed[a] + g[b] * normed[b]
//! gradient of sin    += g[b] * normed[a] - g[a] * normed[b]
//! ```
//!
//! With no norm, `normed` is `x` and the gradient of `x` is `back`. In the code, `of_x` is the
//! gradient of `x`, and so for the others.
//!
//! The tokens are cut into pieces by the shape alone, and threads share the pieces. A piece adds
//! the weight's gradient into a row of partial sums of its own, and those rows are then added in
//! order. All tokens that read one row of the table are in one piece, which adds straight into that
//! row's gradient. So no sum depends on the number of threads.

mod head;
mod piece;

use candle_core::{Device, Result, Tensor, WithDType, bail};
use half::{bf16, f16};

use super::level::Level;
use super::memory::addresses;
use super::threads::for_plan_ranges;
use super::vector::{Element, Float};
use crate::HeadLayout;
use crate::ops::autograd::{Gradients, gradient_dims};
use crate::ops::output::{Output, into_tensor, reserve};
use crate::ops::plan::{Format, Plan, Strides, buffer};
use crate::ops::requests::Requests;
use crate::ops::{Channels, Job, Norm, Rotary, Table};
use piece::{NormWork, Pieces, Work};

/// The gradients of `job`, which is not empty, from the `gradient` of its result.
pub(in crate::ops) fn run(
    level: Level,
    rotary: &Rotary,
    table: Table,
    job: Job,
    gradient: &Tensor,
) -> Result<Gradients> {
    let of_result = Job {
        rotates: job.rotates,
        ..Job::rotated("the gradient", gradient)
    };
    let plan = Plan::new(rotary, table, &[job, of_result])?;
    let [x, g] = [0, 1].map(|i| (plan.operands[i].heads, plan.operands[i].channels.head_dim));
    if x != g || plan.is_empty() {
        bail!(
            "rope: the gradient must have the heads of its input {:?}, got {:?}",
            job.src.dims(),
            gradient.dims()
        )
    }
    let call = Call {
        level,
        plan: &plan,
        rotary,
        job,
        table,
        gradient,
    };
    match plan.format {
        Format::F32 => call.run::<f32>(),
        Format::BF16 => call.run::<bf16>(),
        Format::F16 => call.run::<f16>(),
        Format::F64 => call.run::<f64>(),
    }
}

/// The plan's operands are the job's source and `gradient`, which have the same sizes.
struct Call<'a> {
    level: Level,
    plan: &'a Plan,
    rotary: &'a Rotary,
    job: Job<'a>,
    table: Table<'a>,
    gradient: &'a Tensor,
}

impl Call<'_> {
    fn run<T: Element<Float: WithDType> + WithDType>(&self) -> Result<Gradients> {
        let Self {
            plan, job, table, ..
        } = *self;
        let channels = plan.operands[0].channels;
        let pieces = Pieces::new(plan, table.is_learned());
        let weights = job.norm.map(|norm| read_weights(norm, channels));
        let weights: Vec<T::Float> = weights.transpose()?.unwrap_or_default();
        let mut partial_sums = zeros::<T::Float>(pieces.count * weights.len())?;
        let table_dims @ [_, table_batch, rows, pairs] = gradient_dims(table);
        let plane = table_batch * rows * pairs;
        let first_row = self.rotary.window.rows().start * pairs;
        let of_table = table.is_learned().then(|| zeros::<T::Float>(2 * plane));
        let new_src = || Output::new(job.src.shape().clone(), plan.format, &Device::Cpu);
        let of_src = job.src.track_op().then(new_src);
        let (mut of_src, mut of_table) = (of_src.transpose()?, of_table.transpose()?);

        let mut requests = Requests::new();
        requests.read(buffer::SRC[0], job.src);
        requests.read(buffer::SRC[1], self.gradient);
        requests.read(buffer::TABLE, table.tensors()[0]);
        requests.read(buffer::SIN, table.tensors()[1]);
        if let Some(of_src) = &mut of_src {
            requests.fill(buffer::DST[0], of_src);
        }
        requests.lock(|buffers| {
            let addresses = addresses(buffers);
            let angles = [
                (buffer::TABLE, plan.cos_offset),
                (buffer::SIN, plan.sin_offset),
            ];
            let work = Work {
                plan,
                pieces,
                x: addresses.of::<T>(buffer::SRC[0]),
                g: addresses.of(buffer::SRC[1]),
                angles: angles.map(|(buffer, at)| {
                    addresses
                        .of::<T::Float>(buffer)
                        .cast_const()
                        .wrapping_add(at)
                }),
                of_x: addresses.of(buffer::DST[0]),
                of_x_strides: self.new_strides(),
                of_angles: (of_table.as_mut().map(Vec::as_mut_ptr))
                    .map(|start| [0, plane].map(|at| start.wrapping_add(at + first_row))),
                norm: job.norm.map(|norm| NormWork {
                    weights: &weights,
                    eps: Float::nearest(norm.eps),
                    partial_sums: partial_sums.as_mut_ptr(),
                }),
            };
            // The pass reads two tensors where the forward pass reads one.
            let bytes = job.src.elem_count().saturating_mul(2 * size_of::<T>());
            // SAFETY: the plan's tensors are locked, and lie inside their storage. The plan checked
            // the length of the weight. The buffers that are written are new and have the sizes that
            // `Work` asks for, and no two ranges share a piece.
            for_plan_ranges(plan, pieces.count, bytes, |pieces| unsafe {
                work.run(self.level, pieces)
            });
            Ok(())
        })?;

        // SAFETY: the pieces have written every channel of every head.
        let of_src = of_src.map(|output| into_tensor(unsafe { output.assume_written() }));
        let weight = job.norm.map(|norm| &norm.weight).filter(|x| x.track_op());
        let of_weight = weight.map(|weight| add_rows(&partial_sums, weight, channels));
        let of_table = of_table.map(|values| Tensor::from_vec(values, &table_dims, &Device::Cpu));
        Ok(Gradients {
            src: of_src,
            weight: of_weight.transpose()?,
            table: of_table.transpose()?,
        })
    }

    /// Those of a contiguous tensor with the source's shape.
    fn new_strides(&self) -> Strides {
        let (operand, tokens) = (&self.plan.operands[0], self.plan.tokens);
        let (heads, dim) = (operand.heads, operand.channels.head_dim);
        let (head, token) = match (self.job.heads, self.rotary.layout) {
            (None, HeadLayout::HeadsFirst) => (tokens * dim, dim),
            _ => (dim, heads * dim),
        };
        Strides {
            offset: 0,
            batch: heads * tokens * dim,
            head,
            token,
            channel: 1,
        }
    }
}

fn zeros<F: Float>(len: usize) -> Result<Vec<F>> {
    let mut zeros = reserve(len)?;
    zeros.resize(len, 0.0.into());
    Ok(zeros)
}

/// Where the kernel keeps element `i` of a weight. It keeps the weights of interleaved pairs as if
/// they were half-split, so that it loads them with no shuffle.
fn weight_index(i: usize, channels: Channels) -> usize {
    let Channels {
        head_dim,
        start,
        pairs,
        block_pairs,
    } = channels;
    match (i % head_dim).checked_sub(start) {
        Some(c) if block_pairs == 1 && c < 2 * pairs => i - c + c % 2 * pairs + c / 2,
        _ => i,
    }
}

/// What each channel is scaled by, at its [`weight_index`].
fn read_weights<F: Float + WithDType>(norm: &Norm, channels: Channels) -> Result<Vec<F>> {
    let mut weights = zeros(norm.weight.elem_count())?;
    let stated = norm.weight.detach().to_dtype(F::DTYPE)?.to_vec1::<F>()?;
    let offset = F::nearest(norm.adds_one.into());
    for (i, weight) in stated.into_iter().enumerate() {
        weights[weight_index(i, channels)] = (weight + offset).without_payload();
    }
    Ok(weights)
}

/// The gradient of `weight`, from each piece's row of partial sums.
fn add_rows<F: Float + WithDType>(
    rows: &[F],
    weight: &Tensor,
    channels: Channels,
) -> Result<Tensor> {
    let width = weight.elem_count();
    let mut sums = zeros::<f64>(width)?;
    for row in rows.chunks_exact(width) {
        for (sum, &partial) in sums.iter_mut().zip(row) {
            *sum += partial.into();
        }
    }
    let in_order = (0..width).map(|i| F::nearest(sums[weight_index(i, channels)]));
    Tensor::from_iter(in_order, &Device::Cpu)?.to_dtype(weight.dtype())
}
