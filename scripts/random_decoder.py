"""Writes a checkpoint with a published model's layers and random weights, for `llama --bench`.

It has a small vocabulary and only 8 layers, which are still too large for a CPU's caches.

Usage: python scripts/random_decoder.py qwen3-0.6b FOLDER
"""

import argparse

from transformers import AutoConfig, AutoModelForCausalLM

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "head_dim")
MODELS = {
    "llama-3.2-1b": ("llama", (2048, 8192, 32, 64)),
    "qwen3-0.6b": ("qwen3", (1024, 3072, 16, 128)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("folder")
    args = parser.parse_args()
    model_type, sizes = MODELS[args.model]
    keys = dict(zip(SIZES, sizes, strict=True))
    keys |= {"num_key_value_heads": 8, "num_hidden_layers": 8, "vocab_size": 1024}
    config = AutoConfig.for_model(model_type, **keys)
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(args.folder)
