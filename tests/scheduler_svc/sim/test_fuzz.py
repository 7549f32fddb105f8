"""A quick batch of fault runs, and proof that they would notice a bug."""

import subprocess
import sys
from dataclasses import replace

import pytest

from scheduler_svc.core.messages import ProtocolViolation, UpdateKind
from scheduler_svc.core.placement import eligibility, filter
from scheduler_svc.core.prediction.slack import Slack
from scheduler_svc.core.state.entities import Attempt, Worker
from scheduler_svc.core.state.plan import Advance
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.waiting.overdue import OverdueLane
from scheduler_svc.core.workers.stepped import SteppedWorker
from scheduler_svc.sim import fuzz, overloads
from scheduler_svc.sim.violation import Violation


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_fault_runs_break_no_invariant(first):
    finished = 0
    for seed in range(first, first + 20):
        try:
            finished += sum(client.record.outcome == "finished" for client in fuzz.run_seed(seed))
        except Exception as error:
            error.add_note(f"Replay it: {fuzz.replay_command(seed)}")
            raise
    assert finished > 100


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(1232, id="half a cluster with a draining worker"),
        pytest.param(4034, id="a swapped answer ahead of a prompt that cannot stay"),
        pytest.param(7668, id="a prompt that fits only a worker that cannot hand it on"),
    ],
)
def test_a_rare_deadlock_stays_resolved(seed, monkeypatch):
    monkeypatch.setattr(fuzz, "_PLAIN_EVERY", 1)  # as these seeds were found
    assert all(client.record.outcome for client in fuzz.run_seed(seed))


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(3655, id="an engine far past its grants, with few blocks free"),
        pytest.param(9207, id="a hand-off queued behind a prompt that stays on a stuck worker"),
    ],
)
def test_a_rare_fault_stays_mended(seed):
    assert all(client.record.outcome for client in fuzz.run_seed(seed))


@pytest.mark.slow
def test_a_paused_overdue_request_is_not_taken_to_be_served():
    assert overloads.check_nothing_starves(6)


def test_a_seed_replays_exactly_in_another_process():
    command = [sys.executable, *fuzz.replay_command(7).split()[1:]]
    code = "from scheduler_svc.sim.fuzz import *; print([c.record for c in run_seed(7)])"
    there = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert there.stdout.strip() == str([client.record for client in fuzz.run_seed(7)])
    assert b"no violation" in subprocess.run(command, capture_output=True, check=True).stdout


def skip_the_release_of_a_transfers_source(patch):
    end_transfer = SchedulerState.end_transfer

    def forgetful(state, request):
        request.source.awaits = UpdateKind.RELEASED
        end_transfer(state, request)

    patch.setattr(SchedulerState, "end_transfer", forgetful)


def believe_the_tokens_of_an_old_attempt(patch):
    read = SteppedWorker._read_run

    def credulous(worker, run):
        for attempt_id, token in zip(run.attempts, run.token_ids[:: run.steps], strict=True):
            request, state = worker.attempts[attempt_id].request, worker._state
            moved = request.attempt and request.attempt.id != attempt_id
            if moved and state.queues.holding(request) is None:
                request.output.append(token)
                state.next.plan.advanced.append(Advance([request], 1, request.output[-1:]))
        return read(worker, run)

    patch.setattr(SteppedWorker, "_read_run", credulous)


def ignore_the_weights_of_a_transfers_ends(patch):
    init, decoders = Worker.__init__, eligibility.decoders

    def linked_to_all(worker, *arguments):
        init(worker, *arguments)
        worker.link = worker.link and (worker.stepped, "")

    patch.setattr(Worker, "__init__", linked_to_all)
    patch.setattr(eligibility, "decoders", lambda fleet, request, _: decoders(fleet, request, ""))


def admit_one_sequence_too_many(patch):
    lack = filter._lack
    patch.setattr(
        filter, "_lack", lambda each, held: lack(each, replace(held, slots=held.slots - 1))
    )


def never_rewind_after_a_cache_miss(patch):
    patch.setattr(Attempt, "rewind_if_missed", lambda attempt: None)


def forget_to_plan_for_an_arrival(patch):
    enqueue = SchedulerState._enqueue

    def silent(state, request):
        stale = state.next.stale
        enqueue(state, request)
        state.next.stale = stale

    patch.setattr(SchedulerState, "_enqueue", silent)


def overfill_a_batch(patch):
    chunk_tokens = Slack.chunk_tokens
    patch.setattr(Slack, "chunk_tokens", lambda *arguments: chunk_tokens(*arguments) + 1)


def let_the_overdue_take_all_the_time(patch):
    patch.setattr(OverdueLane, "_spend", lambda *arguments: None)


def never_admit_the_overdue(patch):
    patch.setattr(OverdueLane, "next_in", lambda lane: None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "check"),
    [
        (let_the_overdue_take_all_the_time, overloads.check_urgent_first),
        (never_admit_the_overdue, overloads.check_nothing_starves),
    ],
)
def test_a_broken_promise_is_caught(plant, check, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=r"was late|starved") as caught:
        for seed in range(50):
            check(seed)
    print(f"{plant.__name__}: seed {seed}: {caught.value!s:.60}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "plant",
    [
        skip_the_release_of_a_transfers_source,
        believe_the_tokens_of_an_old_attempt,
        ignore_the_weights_of_a_transfers_ends,
        admit_one_sequence_too_many,
        never_rewind_after_a_cache_miss,
        forget_to_plan_for_an_arrival,
        overfill_a_batch,
    ],
)
def test_a_planted_bug_is_caught(plant, monkeypatch):
    """With `-s` it prints how soon."""
    plant(monkeypatch)
    with pytest.raises((Violation, ProtocolViolation)) as caught:
        for seed in range(500):
            fuzz.run_seed(seed)
    print(f"{plant.__name__}: seed {seed}: {caught.value}")
