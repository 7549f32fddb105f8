"""Compiles, with no GPU, each kernel that the GPU runner launches for a model's shape.

    python -m tests.support.compile_kernels CAPABILITY DTYPE CONFIG_JSON

It runs apart from the tests because a process cannot both interpret and compile. Launches are
recorded and not run. It prints what was compiled, and what serving would have compiled later.
"""

import json
import random
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from worker_runtime.backend import Sampling, Slice
from worker_runtime.models import sampler
from worker_runtime.models.batch import Batch
from worker_runtime.models.config import parse_config
from worker_runtime.models.gpu_runner import GpuRunner, TritonOps
from worker_runtime.models.transformer import Transformer
from worker_runtime.settings import ModelSettings


class Shapes(TritonOps):
    """Weights and products that have a shape and cost no time."""

    def __init__(self, dtype):
        self.dtype = dtype

    def read(self, name, *shape):
        return torch.empty(shape, dtype=self.dtype)

    def linear(self, weight, bias):
        return lambda x: x.new_zeros(len(x), len(weight))


def record_launches(target):
    """Keyed as Triton's own cache is: by types, constants, alignments and options."""
    backend, launches = make_backend(target), {}

    def record(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        packed = kernel._pack_args(backend, kwargs, bound, specialization, options)
        launches[f"{kernel.__name__} {specialization} {options}"] = (kernel, *packed)

    JITFunction.run = record
    return launches


def serve(runner, model):
    rng = random.Random(0)
    for decodes, chunks in [(1, []), (3, []), (16, []), (17, []), (0, [16]), (5, [2, 1, 33])]:
        sampling = Sampling(1.0, rng.choice([0, 5]))
        counts = [1] * decodes + chunks
        slices = [Slice([0] * n, rng.randrange(999), [0] * 99, sampling) for n in counts]
        logits = model.head(runner.forward(Batch.of(slices, 16)))
        sampler.sample(logits, [sampling] * len(slices), counts, runner.pick)


def main(capability, dtype_name, config_json):
    target, dtype = GPUTarget("cuda", int(capability), 32), getattr(torch, dtype_name)
    launches = record_launches(target)
    config = parse_config(json.loads(config_json) | {"num_hidden_layers": 2})
    model = Transformer(config, Shapes(dtype), Shapes(dtype))
    cache = torch.empty(2, 1, 16, 2, config.kv_heads, config.head_dim, dtype=dtype)
    settings = ModelSettings(max_sequences=16, batch_tokens=64)
    runner = GpuRunner(model, cache, settings, programs=1056, capture=lambda run: run)
    warmed = dict(launches)
    serve(runner, model)
    report = {"late": sorted(launches.keys() - warmed.keys()), "kernels": []}
    for kernel, options, signature, constants, attributes in warmed.values():
        source = ASTSource(kernel, signature, constants, attributes)
        compiled = triton.compile(source, target=target, options=options.__dict__)
        ptx = compiled.asm["ptx"]
        report["kernels"].append(
            {
                "name": kernel.__name__,
                "shared_bytes": compiled.metadata.shared,
                "instructions": [name for name in ("wgmma", "mma.sync", "cp.async") if name in ptx],
            }
        )
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
