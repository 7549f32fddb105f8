"""Each check finds a fault in its own path. Here they run in the test's process."""

import re
import sys

import pytest
from triton.runtime.errors import OutOfResources

from tests.support.models import tiny_gpu
from worker_runtime.fast_paths import NEEDS, FastPath, parse_fast_paths
from worker_runtime.models.checkpoint.config import parse_config
from worker_runtime.models.checks.case import Case
from worker_runtime.models.checks.sequence import check_paths
from worker_runtime.models.gpu import checks
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.settings import ModelSettings

SETTINGS = ModelSettings(**tiny_gpu.SETTINGS)


def verdict_of(name, dtype="bfloat16", **config):
    """With the path that it needs taken as passed."""
    case = Case.of(SETTINGS, "cuda:0", dtype, parse_config(tiny_gpu.CONFIG | config))
    path = FastPath(name)

    def check(tried, passed):
        return "" if tried is NEEDS.get(path) else checks.check_path(case, tried, passed)

    return str(dict(check_paths(parse_fast_paths(name), check))[path])


@pytest.mark.parametrize(
    ("place", "path", "said"),
    [
        ("_add_norm", "triton", r"wrong: the norm kernel: off by 2\d\.\d%, where 2.0% is allowed"),
        ("_swiglu", "triton", "wrong: the SwiGLU kernel"),
        ("_attend_part", "triton", "wrong: attention of decodes"),
        ("_merge_parts", "triton", "wrong: attention of decodes"),
        ("_rotate_and_store", "triton", "wrong: the logits of a step"),
        ("_cutoffs", "triton", "wrong: the sampling kernels"),
        ("_best_of_tile", "triton", "wrong: the sampling kernels"),
        ("capture", "graphs", "failed: .* error during capture"),
        ("replay", "graphs", "wrong: the logits of a step with a chunk: NaN"),
        ("_attend_part", "tilings", "wrong: attention of decodes in Tiling"),
        ("cudnn", "cudnn", "wrong: attention of 8 rows with cuDNN"),
        ("_fold", "cudnn", "wrong: attention of 8 rows with cuDNN"),
        ("early", "early-launch", "wrong: the logits of a step"),
        ("_thin_product", "thin-products", "wrong: a product of 96 by 64"),
        ("green", "green-contexts", "failed: .*cuGreenCtxCreate gave CUDA_ERROR_INVALID_VALUE"),
        ("cublas", "cublas-sm-target", "failed: .*cublasSetSmCountTarget gave status 1"),
    ],
)
def test_a_wrong_result_is_named(gpu, place, path, said):
    gpu.faults = {place: "wrong"}
    assert re.match(said, verdict_of(path))


def test_shared_memory_that_reads_wrongly_is_named(monkeypatch):
    monkeypatch.setattr(checks.Child, "call", lambda *call: [0] * 256)
    assert verdict_of("cuda-ipc").startswith("wrong: another process read other bytes")


def test_green_contexts_are_checked_without_triton_too():
    assert re.fullmatch("ok: .*, on 8 and 8 SMs", verdict_of("green-contexts"))


def test_a_path_that_cannot_apply_says_why(gpu, monkeypatch):
    assert "for float16 and bfloat16" in verdict_of("tilings", "float32")
    assert "no variant for these sizes" in verdict_of("cudnn", head_dim=12)

    def too_large(*arguments):
        raise OutOfResources(2, 1, "shared memory")

    monkeypatch.setattr(GpuOps, "attend", too_large)
    assert "no variant fits" in verdict_of("tilings")
    gpu.capability = (8, 9)
    assert "needs compute capability 9.0" in verdict_of("early-launch")
    gpu.capability = (7, 5)
    assert "needs compute capability 8.0, and this GPU has 7.5" in verdict_of("triton")
    gpu.capability = (9, 0)
    monkeypatch.setitem(sys.modules, "triton", None)
    assert verdict_of("triton") == "not applicable: Triton is not installed"
