"""Runs the GPU path on a GPU if there is one, and otherwise in Triton's interpreter."""

import dataclasses
import os

import torch

from tests.support.models.backends import settings_for
from worker_runtime.fast_paths import FastPath
from worker_runtime.models.gpu.dense_context import cudnn_attention
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.runner import GpuRunner
from worker_runtime.models.loader import assemble, load_model

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
DTYPES = [torch.float32, torch.float16, *([] if INTERPRETED else [torch.bfloat16])]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def randn(*shape, dtype, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE, dtype)


def assert_close(actual, expected):
    tolerance = TOLERANCE[actual.dtype]
    torch.testing.assert_close(
        actual.double().cpu(), expected.double().cpu(), atol=tolerance, rtol=tolerance
    )


def torchs_attention(queries, keys, values):
    """cuDNN's where it can run, and otherwise the CPU's, which takes and gives the same."""
    if queries.is_cuda and queries.itemsize == 2:
        return cudnn_attention(queries, keys, values)
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    return [part.to(DEVICE) for part in attend(queries.cpu(), keys.cpu(), values.cpu())]


class GraphlessPlatform:
    """The GPU's platform and lane, but a replay calls the function again on the same buffers."""

    device = DEVICE
    sms = 1
    fast_paths = frozenset({FastPath.TRITON, FastPath.GRAPHS})

    def __init__(self, settings, variants=None):
        self.settings = settings
        self.variants = variants or {}
        self.replayed_rows = []

    def check(self, shape, dtype):
        pass

    def pack(self, weight):
        return weight

    def working_bytes(self, config, dtype):
        return 0

    def runner(self, model, cache):
        ops = GpuOps.plain(model.config, cache.itemsize, self.sms)
        ops = dataclasses.replace(ops, **self.variants)
        runner = GpuRunner(model, cache, self.settings, ops, self)
        runner.capture_graphs()
        return runner

    def enter(self):
        pass

    def capture(self, run):
        def replay():
            out = run()
            self.replayed_rows.append(len(out))
            return out

        return replay


def load_with_kernels(model, variants=None, **settings):
    defaults = {"dtype": "float32", "batch_tokens": 12, "max_sequences": 4}
    settings = settings_for(model, **defaults | settings)
    platform = GraphlessPlatform(settings, variants)
    loaded = load_model(settings, [platform], lambda stage: None)
    return assemble(settings, platform, loaded, lambda stage: None), platform
