//! Times the op against candle-nn in WebAssembly. `.ci/wasm bench` builds and runs it.

mod host;
mod size;
#[path = "../rope/timing.rs"]
mod timing;

use std::hint::black_box;

use candle_core::{DType, Device, Result, Tensor};
use candle_rope::{RopeConfig, RopeParameters, RotaryEmbedding};

use host::{Instant, print};
use timing::{Call, median_microseconds};

const CPU: &Device = &Device::Cpu;
const HEADS: usize = 32;
const HEAD_DIM: usize = 128;
const HEADER: &str = "\
| dtype | tokens | candle-nn, µs | copy, µs | `apply_one`, µs | candle-nn / ours | drop-in, µs | candle-nn / ours |
|---|--:|--:|--:|--:|--:|--:|--:|";

/// Takes the input and a table.
type Rotate = Box<dyn Fn(&Tensor, &Tensor) -> Result<Tensor>>;

fn main() -> Result<()> {
    // Known to the compiler, so that the linker leaves out all that this call does not need.
    if let Some(call) = size::ONLY_CALL {
        return call();
    }
    print(HEADER);
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        for tokens in [1, 64] {
            print(&row(dtype, tokens)?);
        }
    }
    Ok(())
}

fn row(dtype: DType, tokens: usize) -> Result<String> {
    let sines = |count: usize| {
        Tensor::arange(0.0, count as f32, CPU)?
            .sin()?
            .to_dtype(dtype)
    };
    let x = sines(HEADS * tokens * HEAD_DIM)?.reshape((1, HEADS, tokens, HEAD_DIM))?;
    // The values of the angles do not affect the time.
    let table = sines(tokens * HEAD_DIM / 2)?.reshape((tokens, HEAD_DIM / 2))?;
    let config = RopeConfig::new(HEAD_DIM, RopeParameters::default())?;
    let rotation = RotaryEmbedding::new(&config, CPU)?.at(0..tokens)?;

    let call = |rotate: Rotate| -> Call {
        let (x, table) = (x.clone(), table.clone());
        Box::new(move || rotate(&x, &table).map(|y| drop(black_box(y))))
    };
    let mut contestants = [
        call(Box::new(|x, table| {
            candle_nn::rotary_emb::rope(x, table, table)
        })),
        call(Box::new(|x, _| x.copy())),
        call(Box::new(move |x, _| rotation.apply_one(x))),
        call(Box::new(|x, table| {
            candle_rope::rotary_emb::rope(x, table, table)
        })),
    ];
    let times = median_microseconds(&mut contestants, CPU)?;
    let (peer, copy) = (times[0], times[1]);
    let [apply, drop_in] =
        [times[2], times[3]].map(|ours| format!("{ours:.2} | {:.1}", peer / ours));
    Ok(format!(
        "| {} | {tokens} | {peer:.2} | {copy:.2} | {apply} | {drop_in} |",
        dtype.as_str()
    ))
}
