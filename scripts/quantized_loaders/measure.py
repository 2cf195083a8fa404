"""Prints the table of docs/gguf.md: how far Candle's quantized loaders are from transformers.

It writes tiny models with random f32 weights, and runs them through a scratch copy of
candle-transformers, once as it is published and once with this crate's rotation.

Usage: PYTHONPATH=scripts/fixtures python scripts/quantized_loaders/measure.py
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import gguf
import tiny_gguf
import tiny_models_parts as parts
import torch
from tiny_models import DECODER, scaling
from tiny_models_parts import Json, Tensors
from transformers import Gemma3ForCausalLM, LlamaForCausalLM

ROOT = Path(__file__).resolve().parents[2]
CANDLE = "0.11.1"
PROMPT_TOKENS, DECODED_TOKENS = 48, 4

SIZES = DECODER | {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 16}
LLAMA = SIZES | {"model_type": "llama", "rope_theta": 1e4}
STRETCH: Json = {"factor": 4.0, "original_max_position_embeddings": 16}
# The sixth layer is the first global one. The loader assumes SiLU, and scales by the head's size.
GEMMA3 = SIZES | {"model_type": "gemma3_text", "rope_theta": 1e6, "num_hidden_layers": 6}
GEMMA3 |= {"hidden_activation": "silu", "query_pre_attn_scalar": 16, "sliding_window": 64}
MODELS: dict[str, tuple[Any, Json]] = {
    "llama3": (
        LlamaForCausalLM,
        LLAMA | scaling("llama3", **STRETCH, low_freq_factor=1, high_freq_factor=4),
    ),
    "yarn": (LlamaForCausalLM, LLAMA | scaling("yarn", **STRETCH)),
    "gemma3": (Gemma3ForCausalLM, GEMMA3 | scaling("linear", factor=8.0)),
}

CONFIG = "&candle_rope::RopeConfig::from_gguf(&mut *reader)?"
# Each loader's own tables stay, unused. These are the places that change, with their new text.
PORTS = {
    "quantized_llama": {
        "    cos: Tensor,": "cos: Tensor, rope: Option<candle_rope::RotaryEmbedding>,",
        "rope_is_neox: false,": "rope_is_neox: false, rope: None,",
        " rope_is_neox,": (
            f"rope_is_neox, rope: Some(candle_rope::RotaryEmbedding::new({CONFIG}, device)?),"
        ),
        "let q = self.apply_rotary_emb(&q, index_pos)?;": "",
        "let k = self.apply_rotary_emb(&k, index_pos)?;": (
            "let (q, k) = self.rope.as_ref().unwrap().apply(&q, &k, index_pos)?;"
        ),
    },
    "quantized_gemma3": {
        "rotary_embedding: RotaryEmbedding": "rotary_embedding: candle_rope::RotaryEmbedding",
        "RotaryEmbedding::new(key_length, layer_rope_frequency, device)?": (
            f"candle_rope::LayerEmbeddings::new({CONFIG}, device)?.get(layer_idx)?.unwrap().clone()"
        ),
        ".apply_rotary_emb_qkv(": ".apply(",
    },
}


def write_gguf(path: Path, config: Json, weights: Tensors) -> None:
    architecture = config["model_type"].removesuffix("_text")
    writer = gguf.GGUFWriter(path, architecture)
    tiny_gguf.add_sizes(writer, config)
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    if architecture == "gemma3":
        writer.add_sliding_window(config["sliding_window"])
        # As the converter does, since Gemma's norms scale by 1 + weight.
        weights = {key: x.float() + key.endswith("norm.weight") for key, x in weights.items()}
    tiny_gguf.add_weights(writer, config, weights, gguf.GGMLQuantizationType.F32)
    tiny_gguf.add_rope(writer, config)
    tiny_gguf.finish(writer)


def write_model(folder: Path, name: str) -> None:
    model_class, config = MODELS[name]
    weights = parts.random_weights(model_class, config, name)
    ids = torch.tensor([parts.random_tokens(PROMPT_TOKENS + DECODED_TOKENS, name)])
    with torch.no_grad():
        logits = parts.load(model_class, config, weights)(ids).logits[0, PROMPT_TOKENS - 1 :]
    parts.write_tensors(folder / f"{name}.safetensors", {"ids": ids, "logits": logits})
    write_gguf(folder / f"{name}.gguf", config, weights)


def cargo(folder: Path, *arguments: str) -> str:
    environment = os.environ | {"CARGO_TARGET_DIR": str(ROOT / "target")}
    command = ["cargo", "--quiet", *arguments]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def copy_loaders(work: Path) -> Path:
    """A copy of candle-transformers without its other models, which take minutes to build."""
    cargo(work, "init", "--name", "download", "--vcs", "none")
    cargo(work, "add", f"candle-transformers@={CANDLE}")
    packages = json.loads(cargo(work, "metadata", "--format-version", "1"))["packages"]
    (manifest,) = (p["manifest_path"] for p in packages if p["name"] == "candle-transformers")
    copy = Path(shutil.copytree(Path(manifest).parent, work / "loaders"))
    for name, modules in {
        "lib.rs": ["models", "quantized_nn", "quantized_var_builder", "utils"],
        "models/mod.rs": ["with_tracing", *PORTS],
    }.items():
        lines = ["#![allow(unused)]", *(f"pub mod {module};" for module in modules)]
        (copy / "src" / name).write_text("\n".join(lines))
    with (copy / "Cargo.toml").open("a") as file:
        file.write(f"[[bin]]\nname = 'errors'\npath = '{Path(__file__).with_name('errors.rs')}'\n")
        file.write("[profile.dev.package]\n'*'.debug = false\ngemm-f16.opt-level = 1\n")
    shutil.copy(ROOT / "Cargo.lock", copy)
    cargo(copy, "add", "--path", str(ROOT))
    return copy


def port(copy: Path) -> None:
    for module, edits in PORTS.items():
        path = copy / "src/models" / f"{module}.rs"
        source = path.read_text()
        for old, new in edits.items():
            assert source.count(old) == 1, f"{module} must have {old!r} once"
            source = source.replace(old, new)
        path.write_text(source)


def errors(copy: Path) -> list[float]:
    return [float(cargo(copy, "run", "--bin", "errors", name)) for name in MODELS]


def main() -> None:
    with tempfile.TemporaryDirectory() as work:
        copy = copy_loaders(Path(work))
        for name in MODELS:
            write_model(copy, name)
        before = errors(copy)
        port(copy)
        print("model   before   after")
        for name, old, new in zip(MODELS, before, errors(copy), strict=True):
            print(f"{name:<7} {old:<8.2g} {new:.1g}")


if __name__ == "__main__":
    main()
