//! A user's crate: a Llama attention layer with a KV cache, from a config.json and from a GGUF.

use std::io::Cursor;

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::{Linear, VarBuilder, VarMap, linear_no_bias};
use candle_rope::{Destination, HeadNorm, Operand, RopeConfig, RotaryEmbedding, Rotation};

const CONFIG: &str = r#"{"model_type": "llama", "hidden_size": 64, "num_attention_heads": 4,
    "rope_scaling": {"rope_type": "yarn", "factor": 4.0}}"#;

/// The output for the last token of `x`, which needs no mask.
fn attend(qkv: &Linear, x: &Tensor, rotation: &Rotation, cache: &mut KvCache) -> Result<Tensor> {
    let tokens = x.dim(1)?;
    let heads = qkv
        .forward(x)?
        .reshape((1, tokens, 12, 16))?
        .transpose(1, 2)?;
    let (q, k) = rotation.apply(&heads.narrow(1, 0, 4)?, &heads.narrow(1, 4, 4)?)?;
    let (k, v) = cache.append(&k, &heads.narrow(1, 8, 4)?.contiguous()?)?;
    let scores = (q.narrow(2, tokens - 1, 1)?.matmul(&k.t()?)? / 4.0)?;
    candle_nn::ops::softmax(&scores, D::Minus1)?.matmul(&v)
}

fn largest_difference(a: &Tensor, b: &Tensor) -> Result<f32> {
    (a - b)?.abs()?.max_all()?.to_scalar()
}

/// Reads a GGUF file that Candle wrote, and holds one fused call to candle-nn's separate ones.
fn check_gguf_and_run(device: &Device) -> Result<()> {
    let metadata = [
        ("general.architecture", &Value::String("llama".into())),
        ("llama.block_count", &Value::U32(1)),
        ("llama.attention.key_length", &Value::U32(4)),
    ];
    let factors = QTensor::quantize(&Tensor::new(&[1f32, 8.], device)?, GgmlDType::F32)?;
    let mut file = Cursor::new(Vec::new());
    gguf_file::write(&mut file, &metadata, &[("rope_freqs.weight", &factors)])?;
    let rotation = RotaryEmbedding::new(&RopeConfig::from_gguf(file)?, device)?.at(100..101)?;

    let x = Tensor::rand(-1f32, 1., (1, 2, 1, 4), device)?;
    let weight = Tensor::new(&[1f32, 2., 3., 4.], device)?;
    let (norm, cache) = (HeadNorm::rms(&weight, 1e-6)?, x.zeros_like()?);
    let [q, _] = rotation.run([
        Operand::rotated(&x).with_norm(&norm),
        Operand::copied(&x).to(Destination::view(&cache)),
    ])?;

    let angles = Tensor::new(&[[100f32, 100. * 0.01 / 8.]], device)?;
    let normed = candle_nn::ops::rms_norm(&x, &weight, 1e-6)?;
    let expected = candle_nn::rotary_emb::rope_i(&normed, &angles.cos()?, &angles.sin()?)?;
    assert!(largest_difference(&q, &expected)? < 1e-4);
    assert_eq!(largest_difference(&cache, &x)?, 0.);
    Ok(())
}

fn main() -> Result<()> {
    let device = &Device::Cpu;
    let rope = RotaryEmbedding::new(&RopeConfig::from_json(CONFIG)?, device)?;

    // Attention sees only distances, so a whole prompt at 0 equals one fed in two steps at 5000.
    let weights = VarBuilder::from_varmap(&VarMap::new(), DType::F32, device);
    let qkv = linear_no_bias(64, 3 * 64, weights)?;
    let x = Tensor::rand(-1f32, 1.0, (1, 6, 64), device)?;
    let at_once = attend(&qkv, &x, &rope.at(0..6)?, &mut KvCache::new(2, 8))?;
    let mut cache = KvCache::new(2, 8);
    attend(&qkv, &x.narrow(1, 0, 5)?, &rope.at(5000..5005)?, &mut cache)?;
    let stepwise = attend(&qkv, &x.narrow(1, 5, 1)?, &rope.at(5005..5006)?, &mut cache)?;
    assert!(largest_difference(&at_once, &stepwise)? < 1e-4);
    // The same tokens in the wrong places give another result, so the rotation did something.
    let misplaced = attend(
        &qkv,
        &x,
        &rope.at(&Tensor::zeros(6, DType::U32, device)?)?,
        &mut KvCache::new(2, 8),
    )?;
    assert!(largest_difference(&at_once, &misplaced)? > 1e-3);
    check_gguf_and_run(device)?;
    println!("the attention layer ran");
    Ok(())
}
