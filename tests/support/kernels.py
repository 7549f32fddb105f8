"""Runs the GPU path on a GPU if there is one, and otherwise in Triton's interpreter."""

import os

import torch

from tests.support.backends import settings_for
from worker_runtime.models.gpu_runner import GpuRunner, TritonOps
from worker_runtime.models.loader import assemble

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


class GraphlessPlatform:
    """The GPU's platform, but a replay calls the captured function again on the same buffers."""

    device = DEVICE
    ops = TritonOps()

    def __init__(self, settings):
        self.settings = settings
        self.replayed_rows = []

    def working_bytes(self, config, dtype):
        return 0

    def runner(self, model, cache):
        return GpuRunner(model, cache, self.settings, programs=6, capture=self._capture)

    def _capture(self, run):
        def replay():
            out = run()
            self.replayed_rows.append(len(out))
            return out

        return replay


def load_with_kernels(model, **settings):
    defaults = {"dtype": "float32", "batch_tokens": 12, "max_sequences": 4}
    platform = GraphlessPlatform(settings_for(model, **defaults | settings))
    return assemble(platform.settings, platform, lambda stage: None), platform
