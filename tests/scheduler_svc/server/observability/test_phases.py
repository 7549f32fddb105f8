"""Histories become phases, and phases become sentences."""

from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.reasons import (
    Cause,
    Displaced,
    Mode,
    Note,
    Preempted,
    Record,
    RequestRef,
    Wait,
)
from scheduler_svc.server.observability import spans
from scheduler_svc.server.observability.explain import lines_of
from scheduler_svc.server.observability.phases import phases_of
from scheduler_svc.server.observability.snapshot import Victim
from tests.support.observability import snapshot

CHAT, BATCH = RequestRef("chat", 0, None), RequestRef("batch-17", 10, None)


def preempted(mode):
    return Preempted(mode, CHAT, 12, {Mode.SWAP: 4.0, Mode.RECOMPUTE: 49.0}, worker="decode-0")


def told(*records, **values):
    history = [Record(ms / 1000, *rest) for ms, *rest in records]
    return [line.text for line in lines_of(snapshot(history=history, **values))]


def test_a_winner_tells_what_it_lacked_and_whom_it_displaced():
    assert told(
        (0, State.QUEUED, "", None),
        (1, State.QUEUED, "", Wait(Cause.KV, "decode-0", 12)),
        (840, State.QUEUED, "", Displaced((BATCH,), 12)),
        (846, State.PREFILLING, "decode-0", None),
        (900, State.DECODING, "decode-0", None),
        victims=[Victim(0.84, BATCH, preempted(Mode.SWAP))],
        prompt_tokens=2048,
        cached_tokens=512,
        output_tokens=9,
    ) == [
        "waited 840 ms: decode-0 was short by 12 blocks",
        "waited 6.0 ms: decode-0 was short by 12 blocks; swapped out batch-17 (priority 10)",
        "prefilled 2,048 tokens (512 cached) on decode-0, 54 ms",
        "decoded on decode-0, 100 ms",
        "finished (length) with 9 tokens",
    ]


def test_a_victim_tells_its_real_cost_apart_from_its_wait():
    assert told(
        (0, State.DECODING, "decode-0", None),
        (100, State.YIELDING, "decode-0", preempted(Mode.SWAP)),
        (103, State.SWAPPED, "decode-0", None),
        (104, State.SWAPPED, "decode-0", Wait(Cause.SLOTS, "decode-0")),
        (603, State.RESTORING, "decode-0", None),
        (606, State.DECODING, "decode-0", None),
    )[2:5] == [
        "yielded for 506 ms to chat (priority 0), which lacked 12 blocks on decode-0: it was "
        "swapped out, at a cost of 6.0 ms (predicted: swap 4.0 ms, recompute 49 ms)",
        "meanwhile waited 500 ms: decode-0 had no free sequence slot",
        "decoded on decode-0, 394 ms",
    ]


@pytest.mark.parametrize(
    ("mode", "waiting", "again"),
    [
        (Mode.RECOMPUTE, State.QUEUED, State.PREFILLING),
        (Mode.MOVE, State.PAUSED, State.TRANSFERRING),
    ],
)
def test_a_preemptions_cost_includes_getting_the_kv_back(mode, waiting, again):
    history = [
        Record(0.0, State.DECODING, "a", None),
        Record(0.1, State.YIELDING, "a", preempted(mode)),
        Record(0.11, waiting, "", None),
        Record(0.5, again, "b", None),
        Record(0.55, State.DECODING, "b", None),
    ]
    assert phases_of(snapshot(history=history))[2].cost_ms == pytest.approx(10 + 50)


def test_a_long_wait_is_not_blamed_on_a_reason_that_came_later():
    waits = (0, State.QUEUED, "", None), (900, State.QUEUED, "", Wait(Cause.QUOTA))
    assert told(*waits, status=None, last_wait="behind chat (priority 0)") == [
        "waited 900 ms: its turn had not come",
        "waited 100 ms so far: behind chat (priority 0)",
    ]


def test_orders_that_an_engine_does_not_enforce_are_marked():
    observed = snapshot(history=[Record(0.0, State.DECODING, "vllm", None)], observed=True)
    assert "did not enforce" in next(lines_of(observed)).text
    assert all(span.attributes["baton.observed"] for span in spans.build(observed, {}))


REASONS = [None, Note("x"), Displaced((BATCH,) * 7, 0), *map(preempted, Mode)]
REASONS += [Wait(cause, "a", 1, CHAT) for cause in Cause]
STEPS = st.tuples(
    st.sampled_from([0, 0.001, 0.1]),
    st.sampled_from(State),
    st.sampled_from(["", "a", "b"]),
    st.sampled_from(REASONS),
)


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, max_size=12))
def test_any_history_is_tiled_and_told_even_one_that_lost_its_middle(steps):
    times_s = accumulate(step[0] for step in steps)
    history = [Record(at_s, *step[1:]) for at_s, step in zip(times_s, steps, strict=True)]
    whole = snapshot(history=history, end_s=2.0)
    leaves = [leaf for phase in phases_of(whole) for leaf in phase.parts or [phase]]
    assert (leaves[0].start_s, leaves[-1].end_s) == (0, 2)
    assert all(a.start_s <= a.end_s == b.start_s for a, b in pairwise(leaves))
    waits = [span for span in spans.build(whole, {}) if span.name == "baton.queue"]
    assert all(span.attributes["baton.wait.reason"] for span in waits)
    assert all(line.text for line in lines_of(whole))
