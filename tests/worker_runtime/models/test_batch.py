import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.batch import Batch, passes
from worker_runtime.models.gpu.plan import (
    Geometry,
    Run,
    fits,
    graph_room,
    make_plan,
    pack,
    pad_plan,
    unpack,
)
from worker_runtime.models.plain.attention import group_slices

quick = settings(derandomize=True, max_examples=40, deadline=None)


def decodes(lengths):
    return Batch.of([Slice([0], n - 1, range(n), Sampling()) for n in lengths], 16)


def test_rows_find_their_slots_through_their_own_table():
    batch = Batch.of([Slice([7], 5, [2, 9, 4], Sampling()), Slice([8, 9], 3, [6, 1], None)], 4)
    assert batch.slots.tolist() == [37, 27, 4]
    assert batch.positions.tolist() == [5, 3, 4]
    assert batch.sampled_rows.tolist() == [0]


def test_a_table_too_short_for_its_tokens_is_refused():
    with pytest.raises(ValueError, match="too short"):
        Batch.of([Slice([1], 4, [0], None), Slice([1], 0, [1, 2], None)], 4)


@quick
@given(st.lists(st.integers(1, 30), max_size=6), st.integers(1, 20))
def test_passes_run_each_token_once_and_sample_only_at_the_end(counts, limit):
    slices = [Slice(range(3, 3 + n), 3, [i], Sampling()) for i, n in enumerate(counts)]
    parts = list(passes(slices, limit))
    assert all(0 < sum(len(s.token_ids) for s in part) <= limit for part in parts)
    pieces = [s for part in parts for s in part]
    ran = [(s.blocks[0], token) for s in pieces for token in s.token_ids]
    assert ran == [(i, token) for i, s in enumerate(slices) for token in s.token_ids]
    assert all(s.start == s.token_ids[0] for s in pieces)
    assert [s.token_ids[-1] for s in pieces if s.sampling] == [2 + n for n in counts]


def test_short_sequences_attend_together_and_are_not_padded_to_a_long_one():
    groups = group_slices(decodes([20, 3000, 31, 25]))
    assert [group.tolist() for group in groups] == [[1], [0, 2, 3]]


spans = st.tuples(st.integers(0, 20000), st.one_of(st.just(1), st.integers(2, 64)))


@quick
@given(st.lists(spans, min_size=1, max_size=8), st.integers(1, 200), st.sampled_from([1, 3, 4]))
def test_any_small_step_fits_a_graph_and_each_tile_sees_each_key_once(spans, spare, group):
    geometry = Geometry(group, 128, spare, spare)
    rows = sum(count for _, count in spans)
    room = graph_room(rows, 8, rows > len(spans), geometry)

    def padded(spans):
        batch = Batch.of([Slice([0] * n, start, range(2000), None) for start, n in spans], 16)
        runs = [Run(*run) for run in zip(batch.first_rows, batch.counts, strict=True) if run[1] > 1]
        plan = make_plan(batch, runs, geometry)
        assert fits(plan, room)
        return pad_plan(plan, room)

    plan = unpack(torch.tensor(pack(padded(spans))), like=padded([(0, 1)]))
    assert all(view.data_ptr() % 16 == 0 for view in plan)
    queries = 0
    for parts, merges in (plan[4:6], plan[6:8]):
        joined = {tuple(merge[:3]): list(range(*merge[3:])) for merge in merges.tolist()}
        live = sorted(part for part in parts.tolist() if any(part))
        for tile, own in itertools.groupby(live, lambda part: tuple(part[:3])):
            _, counts, offsets, starts, begins, ends, _, partials = map(
                list, zip(*own, strict=True)
            )
            size = min(128, counts[0] * group - offsets[0])
            assert [*begins, starts[0] + (offsets[0] + size - 1) // group + 1] == [0, *ends]
            assert begins[-1] <= starts[0] + offsets[0] // group
            assert partials == joined.get(tile, [-1])
            queries += size
    assert queries == rows * group
