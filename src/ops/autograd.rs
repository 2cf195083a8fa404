//! Gives a rotated tensor its backward pass.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, Layout, MetalStorage, Result, Shape, Storage, Tensor, bail,
};

use super::{Job, Turn, storage};

/// Makes a tensor of `rotated`, the result of turning `input`.
pub(super) fn output(
    input: &Tensor,
    rotated: Storage,
    turn: &Turn,
    table: &Tensor,
) -> Result<Tensor> {
    if !input.track_op() {
        return Ok(storage::into_tensor(rotated, input.dims()));
    }
    input.apply_op1(Rotated {
        result: Mutex::new(Some(rotated)),
        turn: *turn,
        table: table.clone(),
    })
}

/// Only a custom op can join Candle's graph, and it has one output. So this one's forward pass
/// hands over a result that is already there, and q and k still share a launch.
struct Rotated {
    result: Mutex<Option<Storage>>,
    turn: Turn,
    table: Tensor,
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
}

impl CustomOp1 for Rotated {
    fn name(&self) -> &'static str {
        "rope"
    }

    hand_over!(cpu_fwd, Cpu, CpuStorage);
    hand_over!(cuda_fwd, Cuda, CudaStorage);
    hand_over!(metal_fwd, Metal, MetalStorage);

    fn bwd(&self, _input: &Tensor, _output: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        let job = Job {
            name: "the gradient",
            src: gradient,
            dst: None,
        };
        let [gradient] = super::rotate(&self.turn.transposed(), &self.table, [job])?;
        Ok(Some(gradient))
    }
}
