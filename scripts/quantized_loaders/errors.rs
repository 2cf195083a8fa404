//! Prints how far one of Candle's quantized loaders is from the logits that `measure.py` saved.

use std::fs::File;

use candle::quantized::gguf_file::Content;
use candle::{Device, Result, Tensor, safetensors};
use candle_transformers::models::{quantized_gemma3, quantized_llama};

type Forward = Box<dyn FnMut(&Tensor, usize) -> Result<Tensor>>;

fn load(path: &str) -> Result<Forward> {
    let mut file = File::open(path)?;
    let content = Content::read(&mut file)?;
    if content.metadata["general.architecture"].to_string()? == "gemma3" {
        let mut model =
            quantized_gemma3::ModelWeights::from_gguf(content, &mut file, &Device::Cpu)?;
        return Ok(Box::new(move |ids, offset| model.forward(ids, offset)));
    }
    let mut model = quantized_llama::ModelWeights::from_gguf(content, &mut file, &Device::Cpu)?;
    Ok(Box::new(move |ids, offset| model.forward(ids, offset)))
}

fn main() -> Result<()> {
    let name = std::env::args().nth(1).expect("the name of a model");
    let mut forward = load(&format!("{name}.gguf"))?;
    let saved = safetensors::load(format!("{name}.safetensors"), &Device::Cpu)?;
    let (ids, expected) = (&saved["ids"], &saved["logits"]);

    // There are logits for the prompt's last token, and for each token after it.
    let prompt = ids.dim(1)? + 1 - expected.dim(0)?;
    let mut logits = vec![forward(&ids.narrow(1, 0, prompt)?, 0)?];
    for offset in prompt..ids.dim(1)? {
        logits.push(forward(&ids.narrow(1, offset, 1)?, offset)?);
    }
    let errors = (Tensor::cat(&logits, 0)? - expected)?.abs()?;
    println!("{}", errors.max_all()?.to_scalar::<f32>()?);
    Ok(())
}
