import random

import pytest
import torch

pytest.importorskip("triton")

from tests.support.kernels import DEVICE, DTYPES, assert_close, randn
from worker_runtime.backend import Slice
from worker_runtime.kernels import attention
from worker_runtime.models.batch import Batch
from worker_runtime.models.gpu_plan import make_plan, pack, pad_plan, unpack

SHAPES = pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_tokens"),
    [
        (9, 3, 24, 16),
        (1, 1, 6, 1),
        (17, 1, 64, 7),
        pytest.param(4, 2, 136, 100, marks=pytest.mark.slow),
    ],
)
pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


class Case:
    """Sequences of (start, count) in shuffled blocks, among slots that hold NaN."""

    def __init__(self, spans, heads, kv_heads, head_dim, block_tokens, dtype):
        needs = [-(-(start + count) // block_tokens) for start, count in spans]
        free = random.Random(0).sample(range(1, sum(needs) + 1), sum(needs))
        shape = (sum(needs) + 1, block_tokens, 2, kv_heads, head_dim)
        self.cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
        self.group = heads // kv_heads
        slices, queries, expected = [], [], []
        for seed, ((start, count), need) in enumerate(zip(spans, needs, strict=True)):
            table = [free.pop() for _ in range(need)]
            slots = [b * block_tokens + i for b in table for i in range(block_tokens)]
            kv = randn(start + count, 2, kv_heads, head_dim, dtype=dtype, seed=seed)
            self.cache.flatten(0, 1)[slots[: start + count]] = kv
            slices.append(Slice([0] * count, start, table, None))
            queries.append(2 * randn(count, heads, head_dim, dtype=dtype, seed=100 + seed))
            expected.append(dense_attention(queries[-1], kv, start))
        self.batch = Batch.of(slices, block_tokens)
        self.queries, self.expected = torch.cat(queries), torch.cat(expected)

    def plan(self, spare_parts):
        return make_plan(self.batch, self.group, attention.tile_queries(self.cache), spare_parts)

    def run(self, plan):
        plan = unpack(pack(plan, pinned=False).to(DEVICE), plan)
        out = self.queries.new_full((len(plan.slots), *self.queries.shape[1:]), torch.nan)
        paged = (self.queries, self.cache, plan.tables, plan.table_starts)
        attention.decode_attention(*paged, plan.parts, plan.part_bounds, out)
        attention.prefill_attention(*paged, plan.positions, plan.tiles, out)
        return out


def dense_attention(queries, kv, start):
    group = queries.shape[1] // kv.shape[2]
    keys, values = kv.double().repeat_interleave(group, dim=2).unbind(1)
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys) / keys.shape[2] ** 0.5
    future = torch.ones_like(scores, dtype=torch.bool).triu(start + 1)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(future, -torch.inf).softmax(2), values)


@SHAPES
def test_decodes_and_chunks_match_dense_attention(heads, kv_heads, head_dim, block_tokens, dtype):
    spans = [(0, 1), (128, 1), (0, 5), (62, 1 + 128 * kv_heads // heads), (63, 1)]
    case = Case(spans, heads, kv_heads, head_dim, block_tokens, dtype)
    assert_close(case.run(case.plan(spare_parts=2)), case.expected)


def test_a_long_context_is_merged_from_many_parts(dtype):
    case = Case([(1200, 1), (3, 1)], 2, 1, 16, 16, dtype)
    plan = case.plan(spare_parts=64)
    assert plan.part_bounds.tolist() == [0, 19, 20]
    assert_close(case.run(plan), case.expected)


def test_rows_that_pad_a_graph_get_zeros(dtype):
    case = Case([(70, 1)], 2, 1, 16, 16, dtype)
    out = case.run(pad_plan(case.plan(spare_parts=4), rows=4, spare_parts=4))
    assert_close(out[:1], case.expected)
    assert not out[1:].any()
