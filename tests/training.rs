//! A tiny model learns to repeat the previous token. Only the rotation tells it where that token is,
//! and only q and k can act on that, so it succeeds only if gradients reach both through the op.

use std::process::Command;

use candle_core::{D, DType, Device, Result, Tensor, Var};
use candle_nn::ops::{rms_norm_slow, softmax, softmax_last_dim};
use candle_nn::{AdamW, Optimizer};
use candle_rope::{
    HeadNorm, Operand, Pairing, RopeConfig, RopeParameters, RotaryEmbedding, Rotation,
};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

const VOCABULARY: usize = 8;
const HEAD_DIM: usize = 8;
const BATCH: usize = 8;
const TOKENS: usize = 8;
const STEPS: usize = 200;

/// How a model rotates q and k, given the weight of their norm.
type Rotate = fn(&Rotation, [&Tensor; 2], &Tensor) -> Result<[Tensor; 2]>;
type Softmax = fn(&Tensor) -> Result<Tensor>;

/// One head of attention over one-hot tokens, whose output is the logits.
struct Model {
    q: Var,
    k: Var,
    v: Var,
    norm: Var,
    rotation: Rotation,
    rotate: Rotate,
    softmax: Softmax,
}

impl Model {
    fn new(rotate: Rotate, softmax: Softmax, random: &mut TestRng) -> Result<Self> {
        let mut projection = |width| {
            let values = (0..VOCABULARY * width).map(|_| random.next_u32() as f32 / 2e9 - 1.);
            Var::from_vec(values.collect(), (VOCABULARY, width), &Device::Cpu)
        };
        let config = RopeConfig::new(HEAD_DIM, RopeParameters::linear(1.0).with_theta(10.0))?;
        Ok(Self {
            q: projection(HEAD_DIM)?,
            k: projection(HEAD_DIM)?,
            v: projection(VOCABULARY)?,
            norm: Var::ones(HEAD_DIM, DType::F32, &Device::Cpu)?,
            rotation: RotaryEmbedding::new(&config, &Device::Cpu)?.at(0..TOKENS)?,
            rotate,
            softmax,
        })
    }

    /// The cross entropy on a new batch of random tokens.
    fn loss(&self, random: &mut TestRng) -> Result<Tensor> {
        let ids = (0..BATCH * TOKENS).map(|_| random.next_u32() % VOCABULARY as u32);
        let ids = Tensor::from_iter(ids, &Device::Cpu)?;
        let project = |weight: &Var| {
            let output = weight.embedding(&ids)?;
            output.reshape((BATCH, TOKENS, 1, ()))?.transpose(1, 2)
        };
        let (q, k, v) = (project(&self.q)?, project(&self.k)?, project(&self.v)?);
        let [q, k] = (self.rotate)(&self.rotation, [&q, &k], &self.norm)?;
        let scores = (q.matmul(&k.t()?)? / (HEAD_DIM as f64).sqrt())?;
        let logits = (self.softmax)(&scores)?.matmul(&v.contiguous()?)?;

        let logits = logits.narrow(2, 1, TOKENS - 1)?.flatten_to(2)?;
        let previous = ids.reshape((BATCH, TOKENS))?.narrow(1, 0, TOKENS - 1)?;
        candle_nn::loss::cross_entropy(&logits, &previous.flatten_all()?)
    }
}

struct Outcome {
    loss: f32,
    q_and_k_moved: [bool; 2],
}

fn train(rotate: Rotate, softmax: Softmax) -> Result<Outcome> {
    let random = &mut TestRng::deterministic_rng(RngAlgorithm::XorShift);
    let model = Model::new(rotate, softmax, random)?;
    let (q, k) = (model.q.to_vec2::<f32>()?, model.k.to_vec2::<f32>()?);
    let variables = [&model.q, &model.k, &model.v, &model.norm].map(Var::clone);
    let mut optimizer = AdamW::new_lr(variables.into(), 0.1)?;
    for _ in 0..STEPS {
        optimizer.backward_step(&model.loss(random)?)?;
    }
    Ok(Outcome {
        loss: model.loss(random)?.to_scalar()?,
        q_and_k_moved: [
            model.q.to_vec2::<f32>()? != q,
            model.k.to_vec2::<f32>()? != k,
        ],
    })
}

const PLAIN: Rotate = |rotation, x, _| rotation.run(x.map(Operand::rotated));

const NORMED: Rotate = |rotation, x, weight| {
    let norm = HeadNorm::rms(weight, 1e-6)?;
    rotation.run(x.map(|x| Operand::rotated(x).with_norm(&norm)))
};

const NORMED_BY_CANDLE: Rotate = |rotation, [q, k], weight| {
    let norm = |x| rms_norm_slow(x, weight, 1e-6);
    PLAIN(rotation, [&norm(q)?, &norm(k)?], weight)
};

const DROP_IN: Rotate = |rotation, [q, k], _| {
    let (cos, sin) = rotation.cos_sin(DType::F32)?;
    let rope = |x| candle_rope::rotary_emb::rope(x, &cos, &sin);
    Ok([rope(q)?, rope(k)?])
};

const CANDLE_NN: Rotate = |rotation, [q, k], _| {
    let (cos, sin) = rotation.cos_sin(DType::F32)?;
    let rope = |x: &Tensor| candle_nn::rotary_emb::rope(&x.contiguous()?, &cos, &sin);
    Ok([rope(q)?, rope(k)?])
};

const SOFTMAX: Softmax = |scores| softmax(scores, D::Minus1);

#[test]
fn q_and_k_learn_through_the_rotation() -> Result<()> {
    for (name, rotate) in [("plain", PLAIN), ("drop-in", DROP_IN)] {
        let outcome = train(rotate, SOFTMAX)?;
        assert_eq!(outcome.q_and_k_moved, [true; 2], "{name}");
        assert!(outcome.loss < 0.05, "{name}: {}", outcome.loss);
    }
    Ok(())
}

/// A norm bounds the scores, so this model learns more slowly.
#[test]
fn they_learn_through_the_fused_norm_as_through_a_separate_one() -> Result<()> {
    let fused = train(NORMED, SOFTMAX)?.loss;
    let separate = train(NORMED_BY_CANDLE, SOFTMAX)?.loss;
    assert!(
        fused < 0.5 && (fused - separate).abs() < 0.02,
        "{fused} against {separate}"
    );
    Ok(())
}

/// The training page says so, and it shows that v alone cannot learn the task.
#[test]
fn they_do_not_through_the_fused_ops_of_candle() -> Result<()> {
    for outcome in [train(CANDLE_NN, SOFTMAX)?, train(PLAIN, softmax_last_dim)?] {
        assert_eq!(outcome.q_and_k_moved, [false; 2]);
        assert!(outcome.loss > 1.5, "{}", outcome.loss);
    }
    Ok(())
}

/// Candle records the backward pass only under a variable of the environment, so this test runs
/// again in a process of its own.
#[test]
fn second_derivatives_pass_through_a_norm_and_learned_angles() -> Result<()> {
    const RECORD: &str = "CANDLE_GRAD_DO_NOT_DETACH";
    if std::env::var_os(RECORD).is_none_or(|value| value != "1") {
        let mut again = Command::new(std::env::current_exe()?);
        let output = again.arg("second_derivatives").env(RECORD, "1").output()?;
        let report = String::from_utf8_lossy(&output.stdout);
        assert!(report.contains("ok. 1 passed"), "{report}");
        return Ok(());
    }
    let wave = |from: f64, dims: &[usize]| {
        let len = dims.iter().product::<usize>() as f64;
        Tensor::arange(from, from + len, &Device::Cpu)?
            .sqr()?
            .sin()?
            .reshape(dims)
    };
    // The squared length of the gradient of x, as in a gradient penalty.
    let penalty = |[x, weight, angles]: &[Var; 3]| {
        let rotation =
            Rotation::from_cos_sin(&angles.cos()?, &angles.sin()?, 4, Pairing::HalfSplit)?;
        let norm = HeadNorm::rms(weight, 0.1)?;
        let [y] = rotation.run([Operand::rotated(x).with_norm(&norm)])?;
        let gradients = (y * wave(50.0, x.dims())?)?.sum_all()?.backward()?;
        gradients.get(x).unwrap().sqr()?.sum_all()
    };
    let var = |from, dims: &[usize]| Var::from_tensor(&wave(from, dims)?);
    let variables = [
        var(1.0, &[1, 2, 3, 4])?,
        var(30.0, &[4])?,
        var(40.0, &[3, 2])?,
    ];
    let gradients = penalty(&variables)?.backward()?;
    for (i, variable) in variables.iter().enumerate() {
        let direction = wave(80.0, variable.dims())?;
        let at = |step: f64| {
            let mut moved = variables.clone();
            moved[i] = Var::from_tensor(&(variable.detach() + (&direction * step)?)?)?;
            penalty(&moved)?.to_scalar::<f64>()
        };
        let slope = (at(1e-6)? - at(-1e-6)?) / 2e-6;
        let found = (gradients.get(variable).unwrap() * &direction)?.sum_all()?;
        let found = found.to_scalar::<f64>()?;
        assert!(
            (found - slope).abs() < 1e-6,
            "variable {i}: {found} for {slope}"
        );
    }
    Ok(())
}
