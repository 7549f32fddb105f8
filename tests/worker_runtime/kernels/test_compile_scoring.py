import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

# A process cannot both interpret and compile.
SCRIPT = """
import torch
from triton.backends.compiler import GPUTarget

from tests.support.models.compile_kernels import describe, record_launches
from worker_runtime.kernels import attention

target = GPUTarget("cuda", 90, 32)
launches = record_launches(target)
queries, cache = torch.empty(1, 8, 256).bfloat16(), torch.empty(1, 16, 2, 4, 256).bfloat16()
parts, result = torch.zeros(1, 8, dtype=torch.int32), attention.Attended.like(queries)
for decodes in (True, False):
    tiling = attention.Tiling(32, 32, 4, 2)
    attention.attend(
        queries, cache, parts, parts, parts[:0], result, tiling, decodes,
        scale=0.1, window=4096, softcap=50.0,
    )
print(*(describe(*launch, target)["name"] for launch in launches.values()))
"""


@pytest.mark.slow
def test_attention_with_a_window_and_a_softcap_compiles_for_hopper(pytestconfig):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    out = subprocess.check_output(
        [sys.executable, "-c", SCRIPT], cwd=pytestconfig.rootpath, env=env
    )
    assert out.split() == [b"_attend_part"] * 2
