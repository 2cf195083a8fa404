"""Prints the median milliseconds of transformers' get_rope_index on a prompt of main.rs.

Usage: python peer.py MODEL_TYPE CASE.safetensors
"""

import statistics
import sys
import timeit
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModel


def main(model_type: str, path: str) -> None:
    inputs = load_file(path)
    ours = inputs.pop("position_ids")
    config: Any = AutoConfig.for_model(model_type)
    with torch.device("meta"):
        model: Any = AutoModel.from_config(config)
    # Its processor finds the placeholders, so that is not timed here, though it is in ours.
    ids = inputs["input_ids"]
    types = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)

    def number() -> torch.Tensor:
        return model.get_rope_index(**inputs, mm_token_type_ids=types)[0]

    assert torch.equal(number(), ours), "the ids differ"
    # Its many small ops can run far slower on several threads, so the better of the two counts.
    medians = []
    for threads in (torch.get_num_threads(), 1):
        torch.set_num_threads(threads)
        medians.append(statistics.median(timeit.repeat(number, number=1, repeat=21)))
    print(1e3 * min(medians))


if __name__ == "__main__":
    main(*sys.argv[1:])
