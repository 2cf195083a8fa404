//! A user's crate: a Llama attention layer with a KV cache, from a config.json and from a GGUF.
//! It also builds position ids from a file, and calls the drop-in for candle-nn's functions.

use std::io::Cursor;

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{D, DType, Device, Module, Result, Tensor};
use candle_nn::kv_cache::KvCache;
use candle_nn::{Linear, VarBuilder, VarMap, linear_no_bias};
use candle_rope::positions::Grid;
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

/// Numbers a word, an image of 2 x 2 tokens and another word, with the rule that the file names.
fn check_ids(device: &Device) -> Result<()> {
    let config = RopeConfig::from_json(r#"{"model_type": "qwen2_vl", "image_token_id": 9}"#)?;
    let input_ids = Tensor::new(&[[40u32, 9, 9, 9, 9, 41]], device)?;
    let prompt = config.numbering()?.prompt(&input_ids);
    let positions = prompt.with_images([Grid::image(4, 4)]).positions()?;
    let expected = [[0, 1, 1, 1, 1, 3], [0, 1, 1, 2, 2, 3], [0, 1, 2, 1, 2, 3]];
    assert_eq!(positions.ids().squeeze(1)?.to_vec2::<i64>()?, expected);

    let q = Tensor::ones((1, 6, 2, config.head_dim()?), DType::F32, device)?.transpose(1, 2)?;
    let rotation = RotaryEmbedding::new(&config, device)?.at(positions.ids())?;
    assert!(largest_difference(&rotation.apply_one(&q)?, &q)? > 1.);
    Ok(())
}

fn check_drop_in(device: &Device) -> Result<()> {
    use candle_nn::rotary_emb as theirs;
    use candle_rope::rotary_emb as ours;

    // There are as many heads as tokens, so that one tensor serves in both layouts.
    let x = Tensor::rand(-1f32, 1., (1, 3, 3, 8), device)?.transpose(1, 2)?;
    let angles = Tensor::rand(0f32, 6., (3, 4), device)?;
    let (cos, sin) = (angles.cos()?, angles.sin()?);
    let ours = [ours::rope, ours::rope_i, ours::rope_thd];
    let theirs = [theirs::rope, theirs::rope_i, theirs::rope_thd];
    for (ours, theirs) in ours.iter().zip(theirs) {
        let expected = theirs(&x.contiguous()?, &cos, &sin)?;
        assert!(largest_difference(&ours(&x, &cos, &sin)?, &expected)? < 1e-6);
    }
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
    check_ids(device)?;
    check_drop_in(device)?;
    println!("the attention layer ran");
    Ok(())
}
