"""Times the backend's steps beside the hardware's floor and a plain torch forward pass.

    python benchmarks/step_times.py                                  # Llama 3 8B, on an 80 GB GPU
    python benchmarks/step_times.py --model FOLDER --shrink 64       # anywhere

Weights are random. Baton's time is all of `Backend.step`: metadata, sampling and the wait for the
tokens. The baseline has no host work and no paging, and on a GPU it is replayed from a CUDA graph.
"""

import argparse
import functools
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from worker_runtime.backend import LoadError, Sampling, Slice
from worker_runtime.models.config import ModelConfig
from worker_runtime.models.loader import load_backend
from worker_runtime.models.torch_backend import TorchBackend
from worker_runtime.settings import ModelSettings

BLOCK_TOKENS = 16


class Point(NamedTuple):
    sequences: int
    new: int
    length: int  # with the new tokens

    def __str__(self) -> str:
        if self.new == 1:
            return f"decode, {self.sequences} of {self.length}"
        return f"prefill, {self.new} after {self.length - self.new}"

    def shrunk(self, factor: int) -> "Point":
        return Point(*(-(-size // factor) for size in self))

    @property
    def blocks_each(self) -> int:
        return -(-self.length // BLOCK_TOKENS)


POINTS = [
    Point(1, 1, 1024),
    Point(64, 1, 1024),
    Point(256, 1, 1024),
    Point(1, 2048, 2048),
    Point(1, 2048, 16384 + 2048),
]


class Bench(NamedTuple):
    config: ModelConfig
    device: torch.device
    dtype: torch.dtype

    def noise(self, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=0.02)

    def median_ms(self, run: Callable[[], object]) -> float:
        times = []
        for _ in range(11):
            began = time.perf_counter()
            run()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            times.append((time.perf_counter() - began) * 1e3)
        return statistics.median(times[2:])

    def ceilings(self) -> tuple[float, float]:
        """Bytes moved by a large copy, and operations done by a large product, in a millisecond."""
        elements, side = (2**30, 8192) if self.device.type == "cuda" else (2**24, 512)
        source, square = self.noise(elements), self.noise(side, side)
        target = torch.empty_like(source)
        copy_ms = self.median_ms(lambda: target.copy_(source))
        return 2 * source.nbytes / copy_ms, 2 * side**3 / self.median_ms(lambda: square @ square)

    def floor_ms(self, point: Point, bytes_per_ms: float, flops_per_ms: float) -> float:
        config, (sequences, new, length) = self.config, point
        body, head = config.layers * config.layer_parameters, config.vocab_size * config.hidden_size
        read = body + head + sequences * length * config.kv_elements_per_token
        pairs = new * (length - new / 2) * config.layers * config.heads
        flops = sequences * (2 * body * new + 2 * head + 4 * pairs * config.head_dim)
        return max(read * self.dtype.itemsize / bytes_per_ms, flops / flops_per_ms)


class PlainModel:
    """Stock torch operations over one dense KV tensor."""

    def __init__(self, bench: Bench) -> None:
        self.bench, config = bench, bench.config
        hidden = config.hidden_size
        shapes = [
            (config.qkv_size, hidden),
            (hidden, config.heads * config.head_dim),
            (2 * config.mlp_size, hidden),
            (hidden, config.mlp_size),
        ]
        self.layers = [[bench.noise(*shape) for shape in shapes] for _ in range(config.layers)]
        self.head = bench.noise(config.vocab_size, hidden)
        self.gain = 1 + bench.noise(hidden)

    def step_ms(self, point: Point) -> float:
        bench, config = self.bench, self.bench.config
        x = bench.noise(point.sequences, point.new, config.hidden_size)
        angles = bench.noise(point.new, config.head_dim)
        shape = (2, point.sequences, config.kv_heads, point.length, config.head_dim)
        run = functools.partial(self.forward, x, angles, bench.noise(config.layers, *shape))
        if bench.device.type != "cuda":
            return bench.median_ms(run)
        run()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        return bench.median_ms(graph.replay)

    def forward(self, x: Tensor, angles: Tensor, cache: Tensor) -> Tensor:
        cos, sin = angles.cos(), angles.sin()
        for (qkv, out, gate_up, down), kv in zip(self.layers, cache, strict=True):
            x = x + F.linear(self.attend(F.linear(self.norm(x), qkv), cos, sin, kv), out)
            gate, up = F.linear(self.norm(x), gate_up).chunk(2, dim=2)
            x = x + F.linear(F.silu(gate) * up, down)
        return F.linear(self.norm(x[:, -1]), self.head).argmax(dim=1)

    def norm(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.gain.shape, self.gain)

    def attend(self, qkv: Tensor, cos: Tensor, sin: Tensor, kv: Tensor) -> Tensor:
        config, (sequences, new, _), (keys, values) = self.bench.config, qkv.shape, kv
        heads = qkv.view(sequences, new, -1, config.head_dim).transpose(1, 2)
        qk = heads[:, : -config.kv_heads]
        qk = torch.addcmul(qk * cos, qk.roll(config.head_dim // 2, dims=3), sin)
        queries = qk[:, : config.heads]
        keys[:, :, -new:], values[:, :, -new:] = qk[:, config.heads :], heads[:, -config.kv_heads :]
        if new == 1:
            queries = queries.reshape(sequences, config.kv_heads, -1, config.head_dim)
            return F.scaled_dot_product_attention(queries, keys, values).reshape(sequences, 1, -1)
        causal = causal_lower_right(new, keys.shape[2])
        out = F.scaled_dot_product_attention(queries, keys, values, causal, enable_gqa=True)
        return out.transpose(1, 2).flatten(2)


def baton_step_ms(bench: Bench, backend: TorchBackend, point: Point) -> float:
    rng = random.Random(0)
    blocks = rng.sample(range(backend.kv.blocks), point.sequences * point.blocks_each)
    slices = [
        Slice(
            rng.choices(range(bench.config.vocab_size), k=point.new),
            point.length - point.new,
            blocks[index :: point.sequences],
            Sampling(),
        )
        for index in range(point.sequences)
    ]
    return bench.median_ms(lambda: backend.launch(slices)())


def time_baton(model: str, device: str, points: list[Point]) -> tuple[Bench, list[float]]:
    """The backend ends with this call, since it and the baseline do not fit in a GPU together."""
    kv_tokens = max(point.sequences * point.blocks_each for point in points) * BLOCK_TOKENS
    settings = ModelSettings(
        model=model,
        random_weights=True,
        device=device,
        kv_tokens=kv_tokens,
        block_tokens=BLOCK_TOKENS,
    )
    backend = load_backend(settings, lambda stage: print(stage, file=sys.stderr))
    cache = backend.kv.cache.normal_()
    bench = Bench(backend.model.config, cache.device, cache.dtype)
    return bench, [baton_step_ms(bench, backend, point) for point in points]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="llama3-8b", help="whose config gives the shape")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--shrink", type=int, default=1, help="divides batches and lengths")
    args = parser.parse_args()
    if not 1 <= args.shrink <= 1024:
        parser.error(f"--shrink must be from 1 to 1024, not {args.shrink}")
    points = [point.shrunk(args.shrink) for point in POINTS]
    try:
        bench, baton_times = time_baton(args.model, args.device, points)
    except LoadError as error:
        sys.exit(str(error))
    bytes_per_ms, flops_per_ms = bench.ceilings()
    plain = PlainModel(bench)

    on_gpu = bench.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.model}, {bench.dtype}, {hardware}: ", end="")
    print(f"copy {bytes_per_ms / 1e6:.0f} GB/s, matmul {flops_per_ms / 1e9:.3g} TFLOP/s\n")
    print("| step | floor ms | plain ms | Baton ms | Baton / floor | Baton / plain |")
    print("|---|---|---|---|---|---|")
    for point, ours in zip(points, baton_times, strict=True):
        floor, theirs = bench.floor_ms(point, bytes_per_ms, flops_per_ms), plain.step_ms(point)
        figures = (floor, theirs, ours, ours / floor, ours / theirs)
        print(f"| {point} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
