import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worker_runtime.backend import Sampling, Slice
from worker_runtime.models.batch import Batch, passes
from worker_runtime.models.cpu_runner import group_slices
from worker_runtime.models.gpu_plan import make_plan, pack, pad_plan, unpack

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


@quick
@given(st.lists(st.integers(1, 20000), min_size=1, max_size=8), st.integers(1, 200))
def test_any_decodes_fit_a_graphs_fixed_layout(lengths, spare_parts):
    def padded(lengths):
        return pad_plan(make_plan(decodes(lengths), 4, 128, spare_parts), 8, spare_parts)

    plan = unpack(pack(padded(lengths), pinned=False), like=padded([1]))
    assert all(view.data_ptr() % 16 == 0 for view in plan)
    bounds = plan.part_bounds.tolist()
    for row, length in enumerate(lengths + [0] * (8 - len(lengths))):
        parts = plan.parts[bounds[row] : bounds[row + 1]].tolist()
        assert all(owner == row and begin < end for owner, begin, end in parts)
        assert [begin for _, begin, _ in parts] + [length] == [0] + [end for *_, end in parts]
    assert not plan.parts[bounds[-1] :].any()
