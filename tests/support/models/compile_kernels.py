"""Compiles, with no GPU, each kernel that the GPU runner launches for a model's shape.

    python -m tests.support.models.compile_kernels CAPABILITY DTYPE CONFIG_JSON [FAST_PATHS]

It runs apart from the tests because a process cannot both interpret and compile. Launches are
recorded and not run. It prints what was compiled, and what serving would have compiled later.
Start-up takes each variant that it tries.
"""

import json
import random
import sys

import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from worker_runtime.backend import Sampling, Slice
from worker_runtime.fast_paths import parse_fast_paths
from worker_runtime.models.checkpoint.config import parse_config
from worker_runtime.models.checks.in_use import PathsInUse
from worker_runtime.models.gpu import tuning as gpu_tuning
from worker_runtime.models.gpu.dense_context import SPANS, DenseContext
from worker_runtime.models.kv_pool import PagedKvPool
from worker_runtime.models.native.transformer import Transformer
from worker_runtime.models.torch_backend import TorchBackend
from worker_runtime.settings import ModelSettings


class Shapes:
    """Weights that have a shape and cost no time, and a lane that runs what it captures once."""

    sms = 132

    def __init__(self, dtype):
        self.dtype = dtype

    def read(self, name, *shape):
        return torch.empty(shape, dtype=self.dtype)

    def enter(self):
        pass

    def capture(self, run):
        out = run()
        return lambda: out

    def time_ms(self, run, graphed):
        return 1.0


def record_launches(target):
    """Keyed as Triton's own cache is: by types, constants, alignments and options."""
    backend, launches = make_backend(target), {}

    def record(kernel, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        packed = kernel._pack_args(backend, kwargs, bound, specialization, options)
        launches[f"{kernel.__name__} {specialization} {options}"] = (kernel, *packed)
        if kernel.__name__ == "_best_of_tile":
            bound["tokens_ptr"].zero_()  # they are used as indices

    JITFunction.run = record
    F.linear = lambda x, weight, bias: x.new_empty(len(x), len(weight))
    return launches


def take_every_variant(ops, changes, prepare, time_ms, limit):
    for change in changes:
        ops = change(ops)
        prepare(ops)()
    return ops


def dense_attention(queries, keys, values):
    return torch.empty_like(queries), torch.empty(*queries.shape[:3], 1)


def serve(backend):
    rng = random.Random(0)
    steps = [(1, []), (3, []), (16, []), (17, []), (0, [16]), (5, [2, 1, 33]), (3, [499, 97])]
    for decodes, chunks in steps:
        sampling = Sampling(1.0, rng.choice([0, 5]), presence_penalty=rng.choice([0, 1]))
        slices = [
            Slice([0] * count, rng.randrange(2048, 4000), [0] * 999, sampling, history=[0])
            for count in [1] * decodes + chunks
        ]
        backend.launch(slices)()


def describe(kernel, options, signature, constants, attributes, target):
    source = ASTSource(kernel, signature, constants, attributes)
    compiled = triton.compile(source, target=target, options=options.__dict__)
    looked_for = ("wgmma", "mma.sync", "cp.async", "griddepcontrol.wait")
    return {
        "name": kernel.__name__,
        "shared_bytes": compiled.metadata.shared,
        "instructions": [name for name in looked_for if name in compiled.asm["ptx"]],
    }


def main(capability, dtype_name, config_json, fast_paths="triton"):
    target, dtype = GPUTarget("cuda", int(capability), 32), getattr(torch, dtype_name)
    launches, shapes = record_launches(target), Shapes(dtype)
    config = parse_config(json.loads(config_json) | {"num_hidden_layers": 1})
    model = Transformer(config, shapes, lambda weight: weight)
    pool = PagedKvPool(config, 1, 16, torch.device("cpu"), dtype)
    gpu_tuning.choose = take_every_variant
    torch.cuda.get_device_capability = lambda device: divmod(target.arch, 10)
    DenseContext.__new__.__defaults__ = ((), SPANS, dense_attention)
    settings = ModelSettings(max_sequences=16, batch_tokens=512)
    in_use = PathsInUse(pool.cache.device, parse_fast_paths(fast_paths))
    runner = gpu_tuning.fastest_runner(model, pool.cache, settings, shapes, in_use)
    assert in_use.paths == parse_fast_paths(fast_paths)
    warmed = dict(launches)
    launches.clear()
    serve(TorchBackend(None, pool, model, runner))
    kernels = [describe(*launch, target) for launch in launches.values()]
    print(json.dumps({"late": sorted(launches.keys() - warmed.keys()), "kernels": kernels}))


if __name__ == "__main__":
    main(*sys.argv[1:])
