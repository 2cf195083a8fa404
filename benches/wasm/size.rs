//! Programs of one call each, whose modules show what that call links.

use std::hint::black_box;

use candle_core::{Device, Result, Tensor};
use candle_rope::{RopeConfig, RopeParameters, RotaryEmbedding, rotary_emb};

/// What the variable of this name chose when the benchmark was built.
pub const ONLY_CALL: Option<fn() -> Result<()>> = match option_env!("ONLY_CALL") {
    None => None,
    Some(name) => Some(match name.as_bytes() {
        b"none" => || beside_candle(|_| Ok(())),
        b"drop-in" => || beside_candle(|x| rotary_emb::rope(x, x, x)),
        b"config" => || beside_candle(|_| in_code()),
        b"embedding" => || beside_candle(|x| rotate(&in_code()?, x)),
        b"file" => || beside_candle(|x| rotate(&RopeConfig::from_json(black_box("{}"))?, x)),
        _ => panic!("ONLY_CALL must be none, drop-in, config, embedding or file"),
    }),
};

/// Every program first does what any model would, so that Candle's own code is not counted as ours.
fn beside_candle<T>(call: impl Fn(&Tensor) -> Result<T>) -> Result<()> {
    let x = black_box(Tensor::new(&[[1f32]], &Device::Cpu)?);
    let x = x.matmul(&x.t()?)?.broadcast_add(&x)?.contiguous()?;
    black_box(call(&x.to_dtype(black_box(x.dtype()))?)?);
    Ok(())
}

fn in_code() -> Result<RopeConfig> {
    let parameters = black_box(RopeParameters::default());
    Ok(RopeConfig::new(black_box(128), parameters)?)
}

fn rotate(config: &RopeConfig, x: &Tensor) -> Result<Tensor> {
    RotaryEmbedding::new(config, x.device())?
        .at(0..1)?
        .apply_one(x)
}
