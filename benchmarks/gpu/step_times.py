"""The jobs that time single steps: Baton's, and the plain baseline's with the hardware's floor.

Baton's time is from one step's tokens to the next one's, with each step launched while the last
runs, as a worker does. It includes metadata, sampling and the copies. "Alone" is one step from its
launch to its tokens, on an idle device.
"""

import itertools
import logging
import random
import statistics
import time

import torch

from benchmarks.gpu.floor import STEPS, Shape, Step, floor_ms
from benchmarks.gpu.job import Failures, Job
from benchmarks.gpu.plain.model import Bench, PlainModel
from worker_runtime import models
from worker_runtime.backend import Backend, Sampling, Slice
from worker_runtime.settings import ModelSettings

BLOCK_TOKENS = 16


def baton(job: Job) -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("worker_runtime").setLevel(logging.INFO)  # which kernels were chosen
    bench = new_bench(job)
    blocks = max(blocks_for(step.shrunk(job.shrink)) for step in STEPS)
    sizes = {"kv_tokens": blocks * BLOCK_TOKENS, "block_tokens": BLOCK_TOKENS}
    backend = models.load(ModelSettings(**job.model_settings() | sizes), print)
    backend.kv.cache.normal_()  # zeros would run faster than real data
    with Failures() as failures:
        for step in STEPS:
            with failures.measuring(str(step)):
                ms, alone_ms = baton_step_ms(bench, backend, step.shrunk(job.shrink))
                job.record(**{str(step): ms, f"alone {step}": alone_ms})


@torch.no_grad()
def plain(job: Job) -> None:
    bench = new_bench(job)
    bytes_per_ms, flops_per_ms = ceilings(bench)
    job.record(copy_gb_s=bytes_per_ms / 1e6, matmul_tflop_s=flops_per_ms / 1e9)
    rates = bytes_per_ms / bench.dtype.itemsize, flops_per_ms
    job.record(**{f"floor {s}": floor_ms(bench.shape, s.shrunk(job.shrink), *rates) for s in STEPS})
    model = PlainModel(bench)
    with Failures() as failures:
        for step in STEPS:
            with failures.measuring(str(step)):
                job.record(**{str(step): model.step_ms(step.shrunk(job.shrink))})


def new_bench(job: Job) -> Bench:
    on_gpu = job.device == "cuda"
    if on_gpu:
        job.record(hardware=torch.cuda.get_device_name())
    dtype = torch.bfloat16 if on_gpu else torch.float32
    return Bench(Shape.of(job.config()), torch.device(job.device), dtype, job.shrink)


def ceilings(bench: Bench) -> tuple[float, float]:
    """Bytes moved by a large copy, and operations done by a large product, in a millisecond."""
    side = 8192 // bench.shrink
    source, square = bench.noise(32 * side**2), bench.noise(side, side)
    target = torch.empty_like(source)
    copy_ms = bench.median_ms(lambda: target.copy_(source))
    return 2 * source.nbytes / copy_ms, 2 * side**3 / bench.median_ms(lambda: square @ square)


def blocks_for(step: Step) -> int:
    return step.sequences * -(-step.length // BLOCK_TOKENS)


def baton_step_ms(bench: Bench, backend: Backend, step: Step) -> tuple[float, float]:
    """Among others, and alone."""
    rng = random.Random(0)
    blocks = rng.sample(range(backend.kv.blocks), blocks_for(step))
    slices = [
        Slice(
            rng.choices(range(bench.shape.vocab), k=step.new),
            step.length - step.new,
            blocks[index :: step.sequences],
            Sampling(),
        )
        for index in range(step.sequences)
    ]
    alone_ms = bench.median_ms(lambda: backend.launch(slices)())
    running, ends_s = backend.launch(slices), []
    if step.new == 1:
        slices = [piece._replace(fed_from=index) for index, piece in enumerate(slices)]
    for _ in range(bench.repeats + 1):
        ahead = backend.launch(slices)
        running()
        ends_s.append(time.perf_counter())
        running = ahead
    running()
    return statistics.median(b - a for a, b in itertools.pairwise(ends_s)) * 1e3, alone_ms
