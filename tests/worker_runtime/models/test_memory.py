import pytest
import torch

from worker_runtime.backend import LoadError
from worker_runtime.models import memory
from worker_runtime.models.checkpoint.config import BUILT_IN, parse_config
from worker_runtime.settings import ModelSettings

GIB = 2**30
LLAMA = parse_config(BUILT_IN["llama3-8b"])


def kv_gib(device, free_gib, **settings):
    blocks = memory.plan_blocks(
        ModelSettings(**settings), LLAMA, torch.device(device), torch.bfloat16, free_gib * GIB, GIB
    )
    return blocks * 16 * 128 * 1024 / GIB


def test_the_built_in_shape_has_llama_3_8bs_weights():
    norms = 65 * 4096
    assert memory.weight_bytes(LLAMA, torch.device("cuda"), torch.bfloat16) == 2 * (
        8_030_261_248 - norms
    )


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_workers_that_share_a_gpu_nearly_fill_it(workers):
    used_gib = workers * (kv_gib("cuda", 79, memory_share=1 / workers) + 15 + 1)
    assert 72 < used_gib < 76


def test_a_cpu_pool_is_modest():
    assert kv_gib("cpu", 500) == 4
    assert kv_gib("cpu", 40, memory_share=0.5) == pytest.approx(2, abs=0.1)


def test_a_pool_is_no_larger_than_its_sequences_can_use():
    assert kv_gib("cuda", 79, max_sequences=2) == 32


@pytest.mark.parametrize(
    ("free_gib", "settings", "message"),
    [
        (10, {}, "needs 15.96 GiB and cuda has 10.00 GiB free"),
        (79, {"memory_share": 0.2}, "no room for KV: raise --memory-share"),
        (24, {"kv_tokens": 400_000}, "--kv-tokens 400000 needs 48.83 GiB.*at most 65888"),
        (79, {"kv_tokens": 15}, "at least --block-tokens, 16"),
    ],
)
def test_what_does_not_fit_is_refused_with_the_limit(free_gib, settings, message):
    with pytest.raises(LoadError, match=message):
        kv_gib("cuda", free_gib, **settings)
