"""Times PyTorch eager, torch.compile and ONNX Runtime beside candle-rope, and prints one table.

Needs torch, and for the rotation on the CPU also onnx and onnxruntime. Every peer gets 32 + 8 heads
of 128 in token-major memory, with its cos/sin rows ready, and its result is checked before it is
timed. With --training the work is a forward and a backward pass over [1, 16, 512, 128].
"""

import argparse
import itertools
import resource
import statistics
import subprocess
import time
from collections.abc import Callable
from math import nan
from pathlib import Path
from typing import NamedTuple

import torch

HEADS, HEAD_DIM = (32, 8), 128
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
TRAINING_SHAPE = (1, 16, 512, HEAD_DIM)
TRAINING_STEPS = ["fixed angles", "norm", "norm across heads", "learned angles"]
GPU_WORKING_SET, MAX_GPU_BUFFERS = 512 << 20, 512

Pair = tuple[torch.Tensor, torch.Tensor]
Call = Callable[[], tuple[torch.Tensor, ...]]


class Timing(NamedTuple):
    microseconds: float
    # Of one call. There are none when the allocator hands back memory that is still mapped.
    page_faults: float


def rotate_one(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> torch.Tensor:
    a, b = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    rotated = (a * cos - b * sin, b * cos + a * sin)
    return torch.stack(rotated, dim=-1).flatten(-2) if interleaved else torch.cat(rotated, dim=-1)


def rotate(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool
) -> Pair:
    return rotate_one(q, cos, sin, interleaved), rotate_one(k, cos, sin, interleaved)


def onnx_runtime(inputs: Pair, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> Call:
    """The RotaryEmbedding operator, bound to outputs that it reuses."""
    import onnx
    import onnxruntime

    kind = onnx.helper.np_dtype_to_tensor_dtype(cos.numpy().dtype)
    flat = [x.transpose(1, 2).flatten(2) for x in inputs]
    feeds = {"q": flat[0], "k": flat[1], "cos": cos[None], "sin": sin[None]}
    results = {"new_q": torch.empty_like(flat[0]), "new_k": torch.empty_like(flat[1])}
    nodes = [
        onnx.helper.make_node(
            "RotaryEmbedding",
            [name, "cos", "sin"],
            [f"new_{name}"],
            num_heads=heads,
            interleaved=int(interleaved),
        )
        for name, heads in zip("qk", HEADS, strict=True)
    ]
    declared = [
        [onnx.helper.make_tensor_value_info(name, kind, x.shape) for name, x in group.items()]
        for group in (feeds, results)
    ]
    graph = onnx.helper.make_graph(nodes, "rope", declared[0], declared[1])
    opsets = [onnx.helper.make_opsetid("", 23)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=11)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    runtime = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = runtime.io_binding()
    for bind, group in ((binding.bind_input, feeds), (binding.bind_output, results)):
        for name, x in group.items():
            bind(name, "cpu", 0, x.numpy().dtype, tuple(x.shape), x.data_ptr())
    q, k = (x.unflatten(2, (-1, HEAD_DIM)).transpose(1, 2) for x in results.values())

    def call() -> Pair:
        runtime.run_with_iobinding(binding)
        return q, k

    return call


def page_faults() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def measure(call: Call, device: str) -> Timing:
    """The medians of 21 samples, as in the Rust benchmark."""

    def sample() -> Timing:
        faults, start, calls = page_faults(), time.perf_counter(), 0
        while time.perf_counter() - start < 0.01:
            batch = calls // 2 + 1
            for _ in range(batch):
                call()
            getattr(torch, device).synchronize()
            calls += batch
        return Timing(1e6 * (time.perf_counter() - start) / calls, (page_faults() - faults) / calls)

    sample()
    samples = [sample() for _ in range(21)]
    return Timing(*map(statistics.median, zip(*samples, strict=True)))


def time_peers(dtype: str, interleaved: bool, tokens: int, device: str) -> dict[str, Timing]:
    def projected() -> Pair:
        q, k = (torch.rand(1, tokens, heads, HEAD_DIM, device=device) for heads in HEADS)
        return q.to(DTYPES[dtype]).transpose(1, 2), k.to(DTYPES[dtype]).transpose(1, 2)

    first = projected()
    count = min(-(-GPU_WORKING_SET // sum(x.nbytes for x in first)), MAX_GPU_BUFFERS)
    others = [] if device == "cpu" else [projected() for _ in range(count - 1)]
    angles = 6 * torch.rand(tokens, HEAD_DIM // 2, device=device)
    cos, sin = angles.cos().to(DTYPES[dtype]), angles.sin().to(DTYPES[dtype])

    def cycling(function: Callable[..., Pair]) -> Call:
        inputs = itertools.cycle([first, *others])
        return lambda: function(*next(inputs), cos, sin, interleaved)

    torch.compiler.reset()
    peers = {"eager": cycling(rotate), "compile": cycling(torch.compile(rotate, dynamic=False))}
    # ONNX Runtime's CPU operator has no bf16.
    if device == "cpu" and dtype != "bf16":
        peers["onnx"] = onnx_runtime(first, cos, sin, interleaved)
    wanted = rotate(first[0].float(), first[1].float(), cos.float(), sin.float(), interleaved)
    for call in peers.values():
        torch.testing.assert_close(call(), wanted, atol=0.02, rtol=0, check_dtype=False)
    return {name: measure(call, device) for name, call in peers.items()}


def time_training(step: str, dtype: str, interleaved: bool, device: str) -> list[float]:
    """PyTorch eager and torch.compile, each given the result's gradient and keeping no sum."""
    _, heads, tokens, _ = TRAINING_SHAPE

    def random(*shape: int, is_trained: bool) -> torch.Tensor:
        values = 2 * torch.rand(shape, device=device) - 1
        return values.to(DTYPES[dtype]).requires_grad_(is_trained)

    x, gradient = (random(*TRAINING_SHAPE, is_trained=flag) for flag in (True, False))
    cos, sin = (random(tokens, HEAD_DIM // 2, is_trained=step == "learned angles") for _ in "cs")
    norm_heads = heads if step == "norm across heads" else 1
    weight = random(norm_heads, 1, HEAD_DIM, is_trained=step.startswith("norm"))
    trained = [tensor for tensor in (x, weight, cos, sin) if tensor.requires_grad]

    def forward(x: torch.Tensor) -> torch.Tensor:
        if step == "norm":
            x = torch.nn.functional.rms_norm(x, [HEAD_DIM], weight.flatten(), 1e-6)
        elif step == "norm across heads":
            squares = x.float().square().mean((1, 3), keepdim=True)
            x = (x * torch.rsqrt(squares + 1e-6)).to(x.dtype) * weight
        return rotate_one(x, cos, sin, interleaved)

    def training(function: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        return lambda: torch.autograd.grad(function(x), trained, gradient)

    torch.compiler.reset()
    eager, compiled = training(forward), training(torch.compile(forward, dynamic=False))
    for got, wanted in zip(compiled(), eager(), strict=True):
        torch.testing.assert_close(got, wanted, atol=0.02 * wanted.abs().max().item(), rtol=0)
    return [measure(call, device).microseconds for call in (eager, compiled)]


def time_ours(command: list[str], call: str, row: str) -> float:
    table = subprocess.run(
        [*command, f"| {call} {row}"], check=True, stdout=subprocess.PIPE, text=True
    )
    return float(table.stdout.splitlines()[-1].split("|")[5])


def print_rotations(command: list[str], dtypes: list[str], device: str) -> None:
    sizes = [1, 16, 512, 4096] + ([] if device == "cpu" else [8192, 65536])

    print(
        "| dtype | pairing | tokens | new, µs | reused, µs | eager / new | compile / new "
        "| compile's page faults | compile / reused | ONNX Runtime / reused |\n"
        "|---|---|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    for dtype, pairing, tokens in itertools.product(dtypes, ["half", "interleaved"], sizes):
        row = f"| {dtype} | {pairing} | {tokens} |"
        new = time_ours(command, "new", row)
        reused = time_ours(command, "reused", row)
        peers = time_peers(dtype, pairing == "interleaved", tokens, device)
        eager, compiled = peers["eager"].microseconds, peers["compile"].microseconds
        cells = [f"{value:.2f}" for value in (new, reused, eager / new, compiled / new)]
        cells += [f"{peers['compile'].page_faults:.0f}", f"{compiled / reused:.2f}"]
        cells += [f"{peers['onnx'].microseconds / reused:.2f}" if "onnx" in peers else "-"]
        print(row, " | ".join(cells), "|", flush=True)


def print_training(command: list[str], dtypes: list[str], device: str) -> None:
    print(
        "| step | dtype | pairing | our step, µs | our kernels, µs | eager, µs | compile, µs "
        "| eager / step | compile / step | compile / kernels |\n"
        "|---|---|---|--:|--:|--:|--:|--:|--:|--:|"
    )
    dtypes = [dtype for dtype in dtypes if dtype != "f16"]
    for dtype, pairing, step in itertools.product(dtypes, ["half", "interleaved"], TRAINING_STEPS):
        row = f"| {dtype} | {pairing} |"
        whole = time_ours(command, f"training step, {step}", row)
        # Only the CPU has a benchmark of the kernels alone.
        kernels = time_ours(command, f"training kernels, {step}", row) if device == "cpu" else nan
        eager, compiled = time_training(step, dtype, pairing == "interleaved", device)
        cells = [f"{value:.0f}" for value in (whole, kernels, eager, compiled)]
        cells += [f"{ratio:.2f}" for ratio in (eager / whole, compiled / whole, compiled / kernels)]
        print(f"| {step} {row}", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--binary", type=Path, help="a built benchmark, to run instead of cargo")
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--training", action="store_true", help="time forward and backward passes")
    args = parser.parse_args()
    features = {"cpu": "", "cuda": "cuda", "mps": "metal"}[args.device]
    cargo = ["cargo", "bench", "--quiet", "--bench", "rope", "--features", features, "--"]
    command = [str(args.binary.resolve())] if args.binary else cargo
    (print_training if args.training else print_rotations)(command, args.dtypes, args.device)


if __name__ == "__main__":
    main()
