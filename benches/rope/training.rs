//! A forward and a backward pass over `[1, 16, 512, 128]`, with and without Candle's graph.

use candle_core::{CpuStorage, CustomOp3, DType, Device, Layout, Result, Shape, Tensor, Var};
use candle_rope::{
    HeadNorm, Operand, Pairing, RopeConfig, RopeParameters, RotaryEmbedding, Rotation, rotary_emb,
};

use crate::row::{Row, Times, label};
use crate::timing::{Call, median_microseconds};
use crate::workload::{copies, cycling, tables};

const HEADS: usize = 16;
const TOKENS: usize = 512;
const HEAD_DIM: usize = 128;

#[derive(Clone, Copy, PartialEq)]
enum Step {
    Fixed,
    Norm,
    NormAcrossHeads,
    /// Through the drop-in.
    Learned,
    /// Through `Rotation::from_cos_sin`, which is called in each step.
    LearnedRotation,
}

#[derive(Clone, Copy)]
pub struct Training {
    step: Step,
    dtype: DType,
    pairing: Pairing,
    /// Whether the time of Candle's graph is subtracted.
    is_kernels_alone: bool,
}

impl Training {
    pub fn all(device: &Device) -> Vec<Self> {
        use Step::*;
        let mut rows = Vec::new();
        for is_kernels_alone in [false, true] {
            for step in [Fixed, Norm, NormAcrossHeads, Learned, LearnedRotation] {
                for dtype in [DType::F32, DType::BF16] {
                    rows.extend(
                        [Pairing::HalfSplit, Pairing::Interleaved].map(|pairing| Self {
                            step,
                            dtype,
                            pairing,
                            is_kernels_alone,
                        }),
                    );
                }
            }
        }
        // Both ways to learn angles run the same kernels.
        rows.retain(|row| {
            !row.is_kernels_alone || (device.is_cpu() && row.step != LearnedRotation)
        });
        rows
    }

    fn bytes(&self) -> usize {
        HEADS * TOKENS * HEAD_DIM * self.dtype.size_in_bytes()
    }

    fn random(&self, dims: &[usize], device: &Device) -> Result<Var> {
        Var::from_tensor(&Tensor::rand(-1f32, 1.0, dims, device)?.to_dtype(self.dtype)?)
    }

    /// Runs `forward` on a variable, and then the backward pass from its result.
    fn train(
        &self,
        device: &Device,
        forward: impl Fn(&Tensor) -> Result<Tensor> + 'static,
    ) -> Result<Call> {
        let make = || self.random(&[1, HEADS, TOKENS, HEAD_DIM], device);
        cycling(self.bytes(), device, make, move |x| forward(x)?.backward())
    }

    fn ours(&self, step: Step, device: &Device) -> Result<Call> {
        let pairing = self.pairing;
        let config = RopeConfig::new(HEAD_DIM, RopeParameters::default())?.with_pairing(pairing)?;
        let rotation = RotaryEmbedding::new(&config, device)?.at(0..TOKENS)?;
        let norm = |width| HeadNorm::rms(self.random(&[width], device)?.as_tensor(), 1e-6);
        let normed = |norm: HeadNorm| {
            let rotation = rotation.clone();
            self.train(device, move |x| {
                let [y] = rotation.run([Operand::rotated(x).with_norm(&norm)])?;
                Ok(y)
            })
        };
        let angles = || self.random(&[TOKENS, HEAD_DIM / 2], device);
        let (cos, sin) = (angles()?, angles()?);
        match step {
            Step::Norm => normed(norm(HEAD_DIM)?),
            Step::NormAcrossHeads => normed(norm(HEADS * HEAD_DIM)?.across_heads()),
            Step::Fixed => self.train(device, move |x| rotation.apply_one(x)),
            Step::Learned => self.train(device, move |x| match pairing {
                Pairing::HalfSplit => rotary_emb::rope(x, &cos, &sin),
                _ => rotary_emb::rope_i(x, &cos, &sin),
            }),
            Step::LearnedRotation => self.train(device, move |x| {
                Rotation::from_cos_sin(&cos, &sin, HEAD_DIM, pairing)?.apply_one(x)
            }),
        }
    }

    /// Only candle-nn's slow functions have a backward pass.
    fn candle_nn(&self, device: &Device) -> Result<Call> {
        let (cos, sin) = tables(TOKENS, HEAD_DIM, self.dtype, device)?;
        let rope = match self.pairing {
            Pairing::HalfSplit => candle_nn::rotary_emb::rope_slow,
            _ => candle_nn::rotary_emb::rope_i_slow,
        };
        self.train(device, move |x| rope(x, &cos, &sin))
    }

    /// Candle has no public way to run one op's backward pass. So this subtracts the time of a step
    /// through an op that does nothing, and what is left is compared with two copies.
    fn kernels_alone(&self, device: &Device) -> Result<Times> {
        let gradient = self
            .random(&[1, HEADS, TOKENS, HEAD_DIM], device)?
            .as_detached_tensor();
        let angles = || -> Result<Tensor> {
            let angles = self.random(&[TOKENS, HEAD_DIM / 2], device)?.into_inner();
            Ok(if self.step == Step::Learned {
                angles
            } else {
                angles.detach()
            })
        };
        let (cos, sin) = (angles()?, angles()?);
        let graph = self.train(device, move |x| {
            x.apply_op3(&cos, &sin, Nothing(gradient.clone()))
        })?;
        let mut contestants = vec![self.ours(self.step, device)?, graph];
        contestants.extend(copies(self.bytes(), device)?);
        let times = median_microseconds(&mut contestants, device)?;
        Ok(Times {
            ours: times[0] - times[1],
            copy: times[2..].iter().map(|copy| 2.0 * copy).reduce(f64::min),
            peer_name: "Candle's graph",
            peer: times[1],
        })
    }
}

impl Row for Training {
    fn label(&self) -> String {
        let part = if self.is_kernels_alone {
            "kernels"
        } else {
            "step"
        };
        let step = match self.step {
            Step::Fixed => "fixed angles",
            Step::Norm => "norm",
            Step::NormAcrossHeads => "norm across heads",
            Step::Learned => "learned angles",
            Step::LearnedRotation => "from_cos_sin",
        };
        label(
            &format!("training {part}, {step}"),
            self.dtype,
            self.pairing,
            TOKENS,
        )
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        if self.is_kernels_alone {
            return self.kernels_alone(device);
        }
        let peer = match self.step {
            Step::Fixed => ("candle-nn", self.candle_nn(device)?),
            _ => ("fixed angles", self.ours(Step::Fixed, device)?),
        };
        Times::of(self.ours(self.step, device)?, peer, self.bytes(), device)
    }
}

/// An op whose result has a shape and no values, and whose backward pass returns this tensor for
/// its first argument, and any other tracked argument as its own gradient.
struct Nothing(Tensor);

impl CustomOp3 for Nothing {
    fn name(&self) -> &'static str {
        "nothing"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        layout: &Layout,
        _: &CpuStorage,
        _: &Layout,
        _: &CpuStorage,
        _: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        let empty = match self.0.dtype() {
            DType::BF16 => CpuStorage::BF16(Vec::new()),
            _ => CpuStorage::F32(Vec::new()),
        };
        Ok((empty, layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        cos: &Tensor,
        sin: &Tensor,
        _: &Tensor,
        _: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        let own = |x: &Tensor| x.track_op().then(|| x.detach());
        Ok((Some(self.0.clone()), own(cos), own(sin)))
    }
}
