import dataclasses
import random
from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")

from tests.support.models.kernels import DEVICE, DTYPES, assert_close, randn, torchs_attention
from worker_runtime.backend import Slice
from worker_runtime.models.batch import Batch
from worker_runtime.models.gpu.dense_context import DenseContext, context_slots
from worker_runtime.models.gpu.ops import GpuOps
from worker_runtime.models.gpu.plan import graph_room, make_plan, pack, pad_plan, unpack
from worker_runtime.models.plain import attention as plain
from worker_runtime.models.plain.attention import STANDARD, Scoring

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

    def __init__(self, spans, heads, kv_heads, head_dim, block_tokens, dtype, scoring=STANDARD):
        self.scoring = scoring
        needs = [-(-(start + count) // block_tokens) for start, count in spans]
        free = random.Random(0).sample(range(1, sum(needs) + 1), sum(needs))
        shape = (sum(needs) + 1, block_tokens, 2, kv_heads, head_dim)
        self.cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
        self.config = SimpleNamespace(heads=heads, kv_heads=kv_heads, head_dim=head_dim)
        slices, queries, expected = [], [], []
        for seed, ((start, count), need) in enumerate(zip(spans, needs, strict=True)):
            table = [free.pop() for _ in range(need)]
            slots = [b * block_tokens + i for b in table for i in range(block_tokens)]
            kv = randn(start + count, 2, kv_heads, head_dim, dtype=dtype, seed=seed)
            self.cache.flatten(0, 1)[slots[: start + count]] = kv
            slices.append(Slice([0] * count, start, table, None))
            queries.append(2 * randn(count, heads, head_dim, dtype=dtype, seed=100 + seed))
            expected.append(dense_attention(queries[-1], kv, start, scoring))
        self.batch = Batch.of(slices, block_tokens)
        self.queries, self.expected = torch.cat(queries), torch.cat(expected)

    def check(self, sms, graph_rows=None, **variants):
        """Returns the plan, and the runs whose far context was attended to densely."""
        ops = dataclasses.replace(GpuOps.plain(self.config, self.cache.itemsize, sms), **variants)
        plan, runs = ops.plan(self.batch)
        if self.scoring.window:
            plan = make_plan(
                self.batch, list(ops.dense.runs(self.batch)), ops.geometry, self.scoring.window
            )
        if graph_rows:
            plan = pad_plan(plan, graph_room(graph_rows, graph_rows, True, ops.geometry))
        far = [(run, torch.tensor(context_slots(self.batch, run), device=DEVICE)) for run in runs]
        inputs = unpack(torch.tensor(pack(plan), device=DEVICE), plan)
        assert_close(ops.attend(self.queries, self.cache, inputs, far, self.scoring), self.expected)
        return plan, runs


def dense_attention(queries, kv, start, scoring):
    group = queries.shape[1] // kv.shape[2]
    keys, values = kv.double().repeat_interleave(group, dim=2).unbind(1)
    scores = torch.einsum("qhd,khd->hqk", queries.double(), keys)
    scores *= scoring.scale or keys.shape[2] ** -0.5
    if scoring.softcap:
        scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
    seen = torch.ones_like(scores, dtype=torch.bool).tril(start)
    if scoring.window:
        seen = seen.triu(start - scoring.window + 1)
    weights = scores.exp() * seen
    sinks = 0 if scoring.sinks is None else scoring.sinks.double().exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(2, keepdim=True) + sinks), values)


@SHAPES
def test_decodes_and_chunks_match_dense_attention(heads, kv_heads, head_dim, block_tokens, dtype):
    spans = [(0, 1), (128, 1), (0, 5), (62, 1 + 128 * kv_heads // heads), (63, 1)]
    case = Case(spans, heads, kv_heads, head_dim, block_tokens, dtype)
    case.check(sms=1)


def test_a_long_context_is_merged_from_many_parts(dtype):
    plan, _ = Case([(2200, 1), (3, 1)], 2, 1, 16, 16, dtype).check(sms=8)
    assert plan.decode_merges.tolist() == [[0, 1, 0, 0, 35]]


def test_a_short_chunk_after_a_long_context_is_split_too(dtype):
    plan, _ = Case([(3, 2), (1030, 7)], 3, 1, 16, 16, dtype).check(sms=8)
    assert plan.chunk_merges.tolist() == [[2, 7, 0, 0, 3]]


def test_what_pads_a_graph_changes_nothing(dtype):
    Case([(70, 1), (5, 3)], 2, 1, 16, 16, dtype).check(sms=1, graph_rows=8)


def test_far_contexts_are_attended_to_densely_in_fixed_shapes(dtype):
    shapes = set()

    def attention(queries, keys, values):
        shapes.add((queries.shape[2], keys.shape[2]))
        return torchs_attention(queries, keys, values)

    case = Case([(9, 1), (200, 8 + 3), (70, 2), (63, 4)], 6, 2, 16, 7, dtype)
    _, runs = case.check(sms=1, dense=DenseContext((4, 8), (128, 64), attention))
    assert runs == [(1, 8, 192), (9, 3, 192)]
    assert shapes == {(8, 128), (8, 64), (4, 128), (4, 64)}


@pytest.mark.parametrize(
    "fields",
    [
        {"window": 9, "scale": 0.4, "softcap": 2.0, "sinks": True},
        *(
            pytest.param(fields, marks=pytest.mark.slow)
            for fields in ({"window": 1}, {"window": 70}, {"softcap": 50.0}, {"sinks": True})
        ),
    ],
    ids=str,
)
def test_the_kernel_and_plain_torch_apply_each_scoring(fields, dtype, monkeypatch):
    sinks = {"sinks": randn(4, dtype=dtype)} if "sinks" in fields else {}
    scoring = Scoring(**fields | sinks)
    case = Case([(0, 1), (130, 1), (8, 1), (0, 5), (62, 41)], 4, 2, 24, 7, dtype, scoring)
    case.check(sms=2)
    monkeypatch.setattr(plain, "_SCORES_AT_ONCE", 2000)  # so that a chunk takes several pieces
    groups = plain.make_groups(case.batch, case.cache, scoring.window)
    out = plain.attend(case.queries, case.cache.flatten(0, 1), groups, scoring)
    assert_close(out.view_as(case.queries), case.expected)


@pytest.mark.slow
def test_keys_before_a_window_are_not_read_and_the_rest_are_split(dtype):
    case = Case([(2000, 1), (2000, 40)], 1, 1, 16, 16, dtype, Scoring(window=600))
    before_windows = case.batch.tables[: 1400 // 16]
    case.cache[before_windows.tolist()] = torch.nan
    plan, _ = case.check(sms=8)
    assert len(plan.decode_merges) == 1
    assert len(plan.chunk_merges) >= 1
    assert plan.decode_parts[:, 4].min() == plan.chunk_parts[:, 4].min() == 1401
