//! The node that stands for one job in Candle's graph.
//!
//! Only a custom op can join the graph, and it has one output. So this one's forward pass hands over
//! a result that is already there, and all operands of a call still share a launch. Its arguments
//! are whichever of the job's tensors are tracked.

use std::sync::Mutex;

use candle_core::{
    CpuStorage, CudaStorage, CustomOp1, CustomOp2, CustomOp3, Layout, MetalStorage, Result, Shape,
    Storage, Tensor, bail,
};

use super::Saved;
use crate::ops::{Job, Rotary, Table};

struct Node {
    result: Mutex<Option<(Storage, Shape)>>,
    saved: Saved,
}

/// Makes a tracked tensor of `result`.
#[inline(never)]
pub(super) fn record(
    job: &Job,
    result: (Storage, Shape),
    rotary: &Rotary,
    table: Table,
) -> Result<Tensor> {
    let saved = Saved::new(job, rotary, table)?;
    let tracked: Vec<Tensor> = saved.tracked().cloned().collect();
    let node = Node {
        result: Mutex::new(Some(result)),
        saved,
    };
    match tracked.as_slice() {
        [a] => a.apply_op1(node),
        [a, b] => a.apply_op2(b, node),
        [a, b, c] => a.apply_op3(b, c, node),
        _ => bail!("rope: only a tracked tensor has a backward pass"),
    }
}

impl Node {
    /// The gradient of each argument.
    fn backward<const N: usize>(&self, gradient: &Tensor) -> Result<[Option<Tensor>; N]> {
        let mut gradients = self.saved.backward(gradient)?.into_iter();
        Ok(std::array::from_fn(|_| gradients.next()))
    }
}

/// Implements the forward pass of a custom op, with an ignored name for each of its arguments.
macro_rules! hand_over {
    ($($argument:ident),+) => {
        fn name(&self) -> &'static str {
            "rope"
        }

        hand_over!(cpu_fwd: Cpu, CpuStorage, $($argument),+);
        hand_over!(cuda_fwd: Cuda, CudaStorage, $($argument),+);
        hand_over!(metal_fwd: Metal, MetalStorage, $($argument),+);
    };
    ($method:ident: $variant:ident, $storage:ty, $($argument:ident),+) => {
        fn $method(&self, $($argument: &$storage, _: &Layout),+) -> Result<($storage, Shape)> {
            match self.result.lock().ok().and_then(|mut result| result.take()) {
                Some((Storage::$variant(result), shape)) => Ok((result, shape)),
                _ => bail!("rope: the forward pass runs once, on the input's device"),
            }
        }
    };
}

impl CustomOp1 for Node {
    hand_over!(_a);

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.backward(gradient).map(|[a]| a)
    }
}

impl CustomOp2 for Node {
    hand_over!(_a, _b);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        self.backward::<2>(gradient).map(Into::into)
    }
}

impl CustomOp3 for Node {
    hand_over!(_a, _b, _c);

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.backward::<3>(gradient).map(Into::into)
    }
}
