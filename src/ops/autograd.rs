//! Gives a new tensor its backward pass.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, D, Layout, MetalStorage, Result, Shape, Storage,
    Tensor, bail,
};

use super::output::into_tensor;
use super::{Job, Table, Turn, table_dtype};

/// Makes a tensor of `result`, which is what the op made of `job`.
#[inline]
pub(super) fn output(
    job: &Job,
    result: (Storage, Shape),
    turn: &Turn,
    table: Table,
) -> Result<Tensor> {
    if !job.src.track_op() && !job.norm.is_some_and(|norm| norm.weight.track_op()) {
        return Ok(into_tensor(result));
    }
    tracked(job, result.0, turn, table)
}

#[inline(never)]
fn tracked(job: &Job, result: Storage, turn: &Turn, table: Table) -> Result<Tensor> {
    let (src, table) = (job.split_source(turn.layout)?, table.joined(turn.window)?);
    let rotated = Rotated {
        result: Mutex::new(Some(result)),
        turn: job.turns.then_some((*turn, table)),
    };
    match job.norm {
        None => src.apply_op1(rotated),
        Some(norm) => src.apply_op2(
            &norm.weight,
            Normed {
                rotated,
                eps: norm.eps,
                adds_one: norm.adds_one,
            },
        ),
    }
}

/// Only a custom op can join Candle's graph, and it has one output. So this one's forward pass
/// hands over a result that is already there, and all operands still share a launch.
struct Rotated {
    result: Mutex<Option<Storage>>,
    /// With its table. An operand that is only copied has none.
    turn: Option<(Turn, Tensor)>,
}

/// The same after a norm, whose weight is the second argument.
struct Normed {
    rotated: Rotated,
    eps: f64,
    adds_one: bool,
}

impl Rotated {
    fn turn_back(&self, gradient: &Tensor) -> Result<Tensor> {
        let Some((turn, table)) = &self.turn else {
            return Ok(gradient.clone());
        };
        let job = Job::rotated("the gradient", gradient);
        let [gradient] = super::rotate(&turn.transposed(), table, [job])?;
        Ok(gradient)
    }
}

macro_rules! hand_over {
    ($method:ident, $variant:ident, $storage:ty) => {
        fn $method(&self, _: &$storage, layout: &Layout) -> Result<($storage, Shape)> {
            match self.result.lock().ok().and_then(|mut result| result.take()) {
                Some(Storage::$variant(result)) => Ok((result, layout.shape().clone())),
                _ => bail!("rope: the forward pass runs once, on the input's device"),
            }
        }
    };
    ($method:ident, $storage:ty) => {
        fn $method(
            &self,
            input: &$storage,
            layout: &Layout,
            _: &$storage,
            _: &Layout,
        ) -> Result<($storage, Shape)> {
            self.rotated.$method(input, layout)
        }
    };
}

impl CustomOp1 for Rotated {
    fn name(&self) -> &'static str {
        "rope"
    }

    hand_over!(cpu_fwd, Cpu, CpuStorage);
    hand_over!(cuda_fwd, Cuda, CudaStorage);
    hand_over!(metal_fwd, Metal, MetalStorage);

    fn bwd(&self, _input: &Tensor, _output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.turn_back(gradient).map(Some)
    }
}

impl CustomOp2 for Normed {
    fn name(&self) -> &'static str {
        "norm-rope"
    }

    hand_over!(cpu_fwd, CpuStorage);
    hand_over!(cuda_fwd, CudaStorage);
    hand_over!(metal_fwd, MetalStorage);

    fn bwd(
        &self,
        input: &Tensor,
        weight: &Tensor,
        _output: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let wide = table_dtype(input.dtype());
        let x = input.to_dtype(wide)?;
        let rms = (x.sqr()?.mean_keepdim(D::Minus1)? + self.eps)?.sqrt()?;
        let unit = x.broadcast_div(&rms)?;
        let scale = (weight.to_dtype(wide)? + f64::from(self.adds_one))?;

        let of_normed = self.rotated.turn_back(&gradient.to_dtype(wide)?)?;
        let of_weight = (&of_normed * &unit)?.flatten_to(D::Minus2)?.sum(0)?;
        let of_unit = of_normed.broadcast_mul(&scale)?;
        // The norm ignores a change along the head itself.
        let along = (&of_unit * &unit)?.mean_keepdim(D::Minus1)?;
        let of_input = (of_unit - unit.broadcast_mul(&along)?)?.broadcast_div(&rms)?;
        Ok((
            Some(of_input.to_dtype(input.dtype())?),
            Some(of_weight.to_dtype(weight.dtype())?),
        ))
    }
}
