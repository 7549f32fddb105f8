import json
import os
import subprocess
import sys

import pytest

from worker_runtime.models.checkpoint.config import BUILT_IN

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

PLAIN = {
    "_add_norm",
    "_attend_part",
    "_best_of_tile",
    "_cutoffs",
    "_merge_parts",
    "_rotate_and_store",
    "_swiglu",
}
SHARED_BYTES = {90: 227 << 10, 89: 99 << 10}  # the most that one program may have
LLAMA = BUILT_IN["llama3-8b"]


def compile_kernels(root, capability, dtype, config, *variants):
    command = [sys.executable, "-m", "tests.support.models.compile_kernels", str(capability), dtype]
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    out = subprocess.check_output([*command, json.dumps(config), *variants], cwd=root, env=env)
    report = json.loads(out)
    assert report["late"] == [], "warm-up left these to compile while serving"
    assert {kernel["name"] for kernel in report["kernels"]} >= PLAIN
    assert max(kernel["shared_bytes"] for kernel in report["kernels"]) <= SHARED_BYTES[capability]
    return [{kernel["name"], *kernel["instructions"]} for kernel in report["kernels"]]


def test_start_up_compiles_all_that_serving_needs_on_hopper(pytestconfig):
    paths = "graphs,tilings,cudnn,early-launch,thin-products"
    kernels = compile_kernels(pytestconfig.rootpath, 90, "bfloat16", LLAMA, paths)
    early = {"cp.async", "griddepcontrol.wait"}
    assert {"_attend_part", "wgmma", *early} in kernels
    assert {"_attend_part", "mma.sync", *early} in kernels
    assert {"_thin_product", "mma.sync", *early} in kernels
    assert {"_fold"} in kernels


@pytest.mark.parametrize(
    ("capability", "dtype", "heads", "kv_heads", "head_dim"),
    [
        (90, "bfloat16", 9, 3, 64),
        (90, "bfloat16", 14, 2, 80),
        (90, "float16", 2, 2, 6),
        (90, "float32", 32, 8, 128),
        (89, "bfloat16", 32, 8, 128),
        (89, "bfloat16", 8, 1, 256),
        (89, "float32", 32, 8, 128),
    ],
)
def test_other_shapes_compile_and_fit(pytestconfig, capability, dtype, heads, kv_heads, head_dim):
    shape = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    config = {**LLAMA, **shape, "model_type": "qwen3", "hidden_size": 576}
    compile_kernels(pytestconfig.rootpath, capability, dtype, config)
