//! The op on a CPU that has other work: busy cores, or a model's matmuls between its calls.

use std::hint::black_box;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{DType, Device, Error, Module, Result, Tensor};
use candle_rope::{Pairing, RopeConfig, RopeParameters, RotaryEmbedding};

use crate::row::{Row, Times, label};
use crate::timing::Call;
use crate::workload::Shape;

const ROUNDS: usize = 10;
/// Each contestant's turn in a round: many of the scheduler's time slices.
const TURN_SECONDS: f64 = 0.05;

#[derive(Clone, Copy, PartialEq)]
enum Company {
    Nothing,
    /// Every core but one.
    BusyCores,
    /// Which Candle runs on rayon.
    Matmuls,
    /// Which Candle runs on its barrier pool, whose threads spin afterwards.
    QuantizedMatmuls,
}

impl Company {
    fn name(self) -> &'static str {
        match self {
            Self::Nothing => "alone",
            Self::BusyCores => "beside busy cores",
            Self::Matmuls => "between matmuls",
            Self::QuantizedMatmuls => "between quantized matmuls",
        }
    }

    /// What runs before each timed call. The weights push the call's code and data out of the
    /// core's caches, as a layer's do.
    fn interlude(self) -> Result<Call> {
        let weights = || Tensor::rand(-1f32, 1.0, (4096, 1024), &Device::Cpu);
        let matmul = match self {
            Self::Nothing | Self::BusyCores => return Ok(Box::new(|| Ok(()))),
            Self::Matmuls => QMatMul::Tensor(weights()?),
            Self::QuantizedMatmuls => {
                QMatMul::from_qtensor(QTensor::quantize(&weights()?, GgmlDType::Q4_0)?)?
            }
        };
        let x = Tensor::rand(-1f32, 1.0, (1, 1024), &Device::Cpu)?;
        Ok(Box::new(move || matmul.forward(&x).map(drop)))
    }

    /// Every time that each contestant reports, in microseconds.
    fn host(self, mut contestants: [&mut dyn FnMut() -> Result<f64>; 2]) -> Result<[Vec<f64>; 2]> {
        let mut interlude = self.interlude()?;
        let mut samples = [Vec::new(), Vec::new()];
        let mut round = |_| {
            for (call, samples) in contestants.iter_mut().zip(&mut samples) {
                let start = Instant::now();
                while start.elapsed().as_secs_f64() < TURN_SECONDS {
                    interlude()?;
                    samples.push(call()?);
                }
            }
            Ok::<_, Error>(())
        };
        let is_over = AtomicBool::new(false);
        let cores = std::thread::available_parallelism()?.get();
        std::thread::scope(|scope| {
            for _ in (1..cores).filter(|_| self == Self::BusyCores) {
                scope.spawn(|| while !black_box(is_over.load(Ordering::Relaxed)) {});
            }
            let result = (0..ROUNDS).try_for_each(&mut round);
            is_over.store(true, Ordering::Relaxed);
            result
        })?;
        Ok(samples)
    }
}

fn timed<T>(call: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    call()?;
    Ok(1e6 * start.elapsed().as_secs_f64())
}

/// `apply` against itself on one thread. These are means, since a median would hide rare stalls.
pub struct Threads {
    company: Company,
    tokens: usize,
}

impl Threads {
    pub fn all() -> impl Iterator<Item = Self> {
        use Company::*;
        let sizes = |company| [128, 512].map(|tokens| Self { company, tokens });
        [Nothing, BusyCores, Matmuls, QuantizedMatmuls]
            .into_iter()
            .flat_map(sizes)
    }
}

impl Row for Threads {
    fn label(&self) -> String {
        let call = format!("threads, {}", self.company.name());
        label(&call, DType::F32, Pairing::HalfSplit, self.tokens)
    }

    fn measure(&self, device: &Device) -> Result<Times> {
        let shape = Shape {
            batch: 1,
            tokens: self.tokens,
            head_dim: 128,
            dtype: DType::F32,
        };
        let config = RopeConfig::new(shape.head_dim, RopeParameters::default())?;
        let rotation = RotaryEmbedding::new(&config, device)?.at(0..self.tokens)?;
        let (q, k) = shape.projected(device)?;
        let mut threaded = || timed(|| rotation.apply(&q, &k));
        // The op takes its helpers from the pool that it is called in.
        let pool = rayon_core::ThreadPoolBuilder::new().num_threads(1).build();
        let pool = pool.map_err(Error::wrap)?;
        let mut alone = || pool.install(|| timed(|| rotation.apply(&q, &k)));
        let samples = self.company.host([&mut threaded, &mut alone])?;
        let [ours, peer] = samples.map(|times| times.iter().sum::<f64>() / times.len() as f64);
        Ok(Times {
            ours,
            copy: None,
            peer_name: "one thread",
            peer,
        })
    }
}
