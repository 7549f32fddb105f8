"""Times the backend's steps beside the hardware's floor and a plain torch forward pass.

    python benchmarks/step_times.py                                  # Llama 3 8B, on an 80 GB GPU
    python benchmarks/step_times.py --model FOLDER --shrink 64       # anywhere

Weights are random. Baton's time is from one step's tokens to the next one's, with each step
launched while the last runs, as a worker does. It includes metadata, sampling and the copies.
"Alone" is one step from its launch to its tokens, on an idle device.
"""

import argparse
import gc
import logging
import math
import random
import statistics
import sys
import time
import traceback
from typing import NamedTuple

import torch

from benchmarks.gpu_load import exit_after
from benchmarks.plain_model import Bench, PlainModel
from worker_runtime.backend import LoadError, Sampling, Slice
from worker_runtime.models.checkpoint.config import ModelConfig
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


# With the most times the floor that each should take.
TARGETS = {
    Point(1, 1, 1024): 1.2,
    Point(64, 1, 1024): 1.2,
    Point(256, 1, 1024): 1.2,
    Point(1, 2048, 2048): 1.2,
    Point(1, 2048, 16384 + 2048): 1.35,
}


def ceilings(bench: Bench) -> tuple[float, float]:
    """Bytes moved by a large copy, and operations done by a large product, in a millisecond."""
    elements, side = (2**31, 8192) if bench.device.type == "cuda" else (2**22, 256)
    source, square = bench.noise(elements), bench.noise(side, side)
    target = torch.empty_like(source)
    copy_ms = bench.median_ms(lambda: target.copy_(source))
    return 2 * source.nbytes / copy_ms, 2 * side**3 / bench.median_ms(lambda: square @ square)


def work(config: ModelConfig, point: Point) -> tuple[int, float]:
    """The elements that a step must read, and its arithmetic."""
    sequences, new, length = point
    body, head = config.layers * config.layer_parameters, config.vocab_size * config.hidden_size
    pairs = new * (length - new / 2) * config.layers * config.heads
    flops = sequences * (2 * body * new + 2 * head + 4 * pairs * config.head_dim)
    return body + head + sequences * length * config.kv_elements_per_token, flops


def baton_step_ms(bench: Bench, backend: TorchBackend, point: Point) -> tuple[float, float]:
    """Among others, and alone."""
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
    alone_ms = bench.median_ms(lambda: backend.launch(slices)())
    running, ends = backend.launch(slices), []
    if point.new == 1:
        slices = [piece._replace(fed_from=index) for index, piece in enumerate(slices)]
    for _ in range(12):
        ahead = backend.launch(slices)
        running()
        ends.append(time.perf_counter() * 1e3)
        running = ahead
    running()
    return statistics.median(map(float.__sub__, ends[1:], ends)), alone_ms


def time_baton(
    model: str, device: str, points: list[Point]
) -> tuple[Bench, list[tuple[float, float]]]:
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
    times = []
    for point in points:
        times.append(baton_step_ms(bench, backend, point))
        print(f"{point}: {times[-1][0]:.2f} ms", file=sys.stderr)  # in case no table follows
    return bench, times


def plain_step_ms(plain: PlainModel, point: Point) -> float:
    """NaN if the baseline fails, which must not cost Baton's figures."""
    try:
        return plain.step_ms(*point)
    except Exception:
        traceback.print_exc(limit=-3)
        return math.nan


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
    logging.basicConfig(format="%(message)s")
    logging.getLogger("worker_runtime").setLevel(logging.INFO)  # which kernels were chosen
    points = [point.shrunk(args.shrink) for point in TARGETS]
    try:
        bench, baton_times = time_baton(args.model, args.device, points)
    except LoadError as error:
        exit_after(error)
    gc.collect()
    torch.cuda.empty_cache()
    bytes_per_ms, flops_per_ms = ceilings(bench)
    plain = PlainModel(bench)

    on_gpu = bench.device.type == "cuda"
    hardware = torch.cuda.get_device_name() if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{args.model}, {bench.dtype}, {hardware}: ", end="")
    print(f"copy {bytes_per_ms / 1e6:.0f} GB/s, matmul {flops_per_ms / 1e9:.3g} TFLOP/s\n")
    print("| step | floor ms | plain ms | Baton ms | alone ms | Baton / floor | target |")
    print("|---|---|---|---|---|---|---|")
    for point, (ours, alone), target in zip(points, baton_times, TARGETS.values(), strict=True):
        elements, flops = work(bench.config, point)
        floor = max(elements * bench.dtype.itemsize / bytes_per_ms, flops / flops_per_ms)
        figures = (floor, plain_step_ms(plain, point), ours, alone, ours / floor, target)
        print(f"| {point} | {' | '.join(f'{figure:.2f}' for figure in figures)} |", flush=True)


if __name__ == "__main__":
    main()
