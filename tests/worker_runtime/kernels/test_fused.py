import dataclasses
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

pytest.importorskip("triton")

from tests.support.models.kernels import DEVICE, DTYPES, assert_close, randn
from worker_runtime.kernels import activation, cutoffs, norm, rope, sampling, thin
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.native.transformer import Linear
from worker_runtime.models.sampling import cpu_sampling

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize("size", [64, 577])
def test_add_norm_returns_the_norm_and_the_sum(dtype, size):
    x, residual = randn(3, size, dtype=dtype), randn(3, size, dtype=dtype, seed=1)
    weight = randn(size, dtype=dtype, seed=2)
    normed, total = norm.add_norm(x, residual, weight, 0.1)
    assert torch.equal(total, x + residual)
    assert_close(normed, F.rms_norm(total.double(), [size], weight.double(), 0.1))


def test_swiglu_covers_a_row_longer_than_its_tile(dtype):
    gate_up = 3 * randn(2, 2 * 1100, dtype=dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    assert_close(activation.swiglu(gate_up), F.silu(gate) * up)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "normed"), [(9, 3, 64, False), (14, 7, 20, True)]
)
def test_rope_stores_kv_in_its_slots_and_nowhere_else(dtype, heads, kv_heads, head_dim, normed):
    qkv = randn(3, heads + 2 * kv_heads, head_dim, dtype=dtype)
    weight = randn(heads + kv_heads, head_dim, dtype=dtype, seed=1) if normed else None
    angles = randn(3, head_dim // 2, dtype=torch.float32)
    slots = torch.tensor([7, -1, 0], dtype=torch.int32, device=DEVICE)
    # The first block stands for the layer before, which a slot of -1 would reach.
    cache = torch.zeros(3, 5, 2, kv_heads, head_dim, dtype=dtype, device=DEVICE)

    queries = rope.rotate_and_store(
        qkv.flatten(1), weight, 0.1, angles.cos(), angles.sin(), slots, cache[1:]
    )

    qk, values = qkv.double().split([heads + kv_heads, kv_heads], dim=1)
    if normed:
        qk = F.rms_norm(qk, [head_dim], eps=0.1) * weight
    turned = torch.complex(*qk.chunk(2, dim=2)) * torch.exp(1j * angles.double())[:, None]
    qk = torch.cat([turned.real, turned.imag], dim=2)
    expected = torch.zeros_like(cache, dtype=torch.float64).flatten(0, 1)
    expected[[12, 5]] = torch.stack([qk[:, heads:], values], dim=1)[[0, 2]]
    assert_close(queries, qk[:, :heads])
    assert_close(cache.flatten(0, 1), expected)


def test_the_sampling_kernel_picks_what_the_cpu_picks(dtype):
    logits = randn(12, 4500, dtype=dtype)
    temperatures = torch.tensor([0, 0.5, 1, 1e9] * 3, device=DEVICE)
    top_ks = torch.tensor([0] * 11 + [40], dtype=torch.int32, device=DEVICE)
    top_ps = torch.tensor([1.0] * 10 + [0.3, 1], device=DEVICE)
    keys = torch.tensor([-(2**63), 2**63 - 1, *range(-5, 5)], device=DEVICE)
    given = (logits, temperatures, top_ks, top_ps, keys)
    assert sampling.pick(*given).tolist() == cpu_sampling.pick(*(t.cpu() for t in given)).tolist()


def test_logits_of_nan_still_give_a_token_in_the_vocabulary(dtype):
    logits = torch.full((1, 2100), torch.nan, dtype=dtype, device=DEVICE)
    one = torch.ones(1, device=DEVICE)
    assert 0 <= sampling.pick(logits, one, 0 * one.int(), one, one.long()).item() < 2100


@pytest.mark.parametrize(
    ("shift", "temperature", "top_k", "top_p"),
    [(0, 1, 5, 1), (-9, 0.5, 0, 0.9), (0, 2, 200, 0.8), (3, 1, 0, 0), (0, 1, 299, 1)],
)
def test_the_search_for_a_cutoff_keeps_what_a_sort_keeps(dtype, shift, temperature, top_k, top_p):
    logits = randn(1, 300, dtype=dtype).round(decimals=1) + shift  # with ties
    logits[0, :3] = -torch.inf
    given = [
        torch.tensor([value], device=DEVICE) for value in (1.0 * temperature, top_k, 1.0 * top_p)
    ]
    row = logits[0].float().cpu()
    expected = cpu_sampling.cutoff(row.numpy(), temperature, top_k, top_p)
    assert torch.equal(row >= cutoffs.cutoffs(logits, *given).cpu(), row >= expected)


@pytest.mark.parametrize(("rows", "gated"), [(1, False), (16, True), (17, False)])
def test_a_product_is_torchs_whether_or_not_it_is_thin(dtype, rows, gated):
    x, weight = randn(rows, 64, dtype=dtype), randn(80, 64, dtype=dtype, seed=1) / 8
    expected = F.linear(x.double(), weight.double())
    if gated:
        expected = F.silu(expected[:, :40]) * expected[:, 40:]
    ops = GpuOps.plain(SimpleNamespace(heads=1, kv_heads=1, head_dim=64), 2, sms=1)
    ops = dataclasses.replace(ops, products={(80, 64, gated): thin.Tiling(32, 32, 4, 2)})
    assert_close((ops.gated if gated else ops.linear)(x, Linear(weight, None)), expected)
