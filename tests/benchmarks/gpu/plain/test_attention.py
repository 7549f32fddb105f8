import pytest

pytest.importorskip("triton")

from benchmarks.gpu.plain.attention import decode_attention
from benchmarks.gpu.plain.model import torch_attention
from tests.support.models.kernels import DTYPES, assert_close, randn


@pytest.mark.parametrize("length", [1, 150])
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_the_baselines_kernel_attends_as_torch_does(dtype, length):
    queries = randn(2, 1, 8, 16, dtype=dtype)[:, :, :6]
    kv = randn(2, length, 2, 2, 16, dtype=dtype, seed=1)
    assert_close(decode_attention(queries, kv), torch_attention(queries.float(), kv.float()))
