"""Each function builds one case on the simulator, and returns the core's CPU time in seconds.

They run on the release too, through trees.py.
"""

import gc
import json
import sys
from array import array
from functools import partial
from pathlib import Path
from statistics import mean, median

import numpy as np

from baton.hashing import block_hashes
from baton.workload.reading import read_trace
from baton.workload.rows import TraceRow
from benchmarks.fleet.traffic import REQUESTS_A_WORKER_S, make_traffic
from benchmarks.goodput import MAX_TOKENS, SUITES, classed
from benchmarks.scaling.timed import TimedCluster
from scheduler_svc.core.messages import ORDINARY, Feature
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.sim.client import Client

_RANDOM = np.random.default_rng(0)
_TURN_TOKENS = 1000
_SHORT_ANSWER_TOKENS = 16
_REPEATS = 50


class _HashedClient(Client):
    """Its prompt has real tokens, which are hashed as the server does it."""

    def __init__(self, index: int, row: TraceRow, token_ids: "array[int]") -> None:
        super().__init__(index, row)
        self._token_ids = token_ids

    def make_request(self, settings: CoreSettings, now_s: float):
        request = super().make_request(settings, now_s)
        request.hash_blocks = partial(block_hashes, self._token_ids, salt="")
        return request


def _random_tokens(count: int) -> "array[int]":
    return array("i", _RANDOM.integers(32_000, size=count, dtype=np.int32).tobytes())


def _serve(sim: TimedCluster, client: Client) -> None:
    sim.submit(client)
    sim.run(done=lambda: not sim.live)
    assert client.record.outcome == "finished", client.record


def chat_request(traces: str, workers: int, ramp_s: float, requests: int, hashed: bool) -> float:
    """A small fleet is run several times, so that every size is measured at the same age."""
    suite = SUITES["chat"]
    rows = read_trace(Path(traces) / suite.file)[: suite.requests]
    each = workers * REQUESTS_A_WORKER_S
    starts = [first % (len(rows) // 2) for first in range(0, requests, each)]
    return mean(_chat_second(rows[first:], workers, ramp_s, hashed) / each for first in starts)


def _chat_second(rows: list[TraceRow], workers: int, ramp_s: float, hashed: bool) -> float:
    sim = TimedCluster()
    sim.add_fleet(workers)

    def arrive(index: int, row: TraceRow) -> None:
        if hashed:
            sim.submit(_HashedClient(index, row, _random_tokens(row.input_length)))
        else:
            sim.submit(Client(index, row))

    traffic = make_traffic(rows, workers, ramp_s, workers * REQUESTS_A_WORKER_S)
    for index, (at_s, prompt_tokens, script) in enumerate(traffic.arrivals):
        if not script.carried_over:  # a simulated worker would have to compute those
            row = TraceRow(ramp_s + at_s, prompt_tokens, script.output_tokens)
            row = classed(row, *SUITES["chat"].classes[0])
            sim.clock.at(row.arrival_s, partial(arrive, index, row))
    sim.run_for(ramp_s)
    sim.take_cpu_s()
    sim.run_for(traffic.steady_s)
    return sim.take_cpu_s()


def cached_turn(cached_tokens: int, turns: int) -> float:
    """The median turn of one conversation on four workers."""
    sim, token_ids, turns_s = TimedCluster(), _random_tokens(cached_tokens), []
    sim.add_fleet(4)
    for turn in range(turns + 1):
        row = TraceRow(sim.clock.now_s, len(token_ids), _SHORT_ANSWER_TOKENS, max_tokens=MAX_TOKENS)
        _serve(sim, client := _HashedClient(turn, row, token_ids))
        turns_s.append(sim.take_cpu_s())
        missed_tokens = len(token_ids) - client.record.cached_tokens
        assert not turn or missed_tokens < 2 * _TURN_TOKENS, f"{missed_tokens} were not cached"
        token_ids = token_ids + _random_tokens(_TURN_TOKENS)
    return median(turns_s[1:])


def _busy_worker(settings: CoreSettings) -> TimedCluster:
    """Its one slot is taken for good, by a request more urgent than any that follows."""
    sim = TimedCluster(settings)
    sim.add_worker(max_sequences=1)
    sim.submit(Client(0, TraceRow(0, 16, 100_000, priority=-1, tenant="busy")))
    sim.run_for(0.1)
    return sim


def _submit_and_plan(sim: TimedCluster, rows: list[TraceRow]) -> tuple[float, float]:
    """The median of each, for rows that arrive one by one at one instant."""
    sim.run_for(0)
    sim.take_cpu_s()
    for index, row in enumerate(rows, len(sim.live)):
        sim.submit(Client(index, row))
        sim.run_for(0)
    return median(sim.calls_s["submit"]), median(sim.calls_s["plan"])


def waiting_tenants(tenants: int, with_quotas: bool) -> tuple[float, float]:
    """A submit and a plan, while each tenant has a request waiting."""
    rows = [TraceRow(0, 256, 16, tenant=f"tenant-{number}") for number in range(tenants)]
    quotas = {row.tenant: TenantSettings(kv_quota_tokens=10_000) for row in rows}
    sim = _busy_worker(CoreSettings(tenants=quotas if with_quotas else {}))
    for index, row in enumerate(rows, 1):
        sim.submit(Client(index, row))
    times_s = _submit_and_plan(sim, rows[:_REPEATS])
    assert not sim.ended, "a request was served or refused"
    return times_s


def refusal(waiting: int, priorities: int) -> float:
    """Of a request that is no more urgent than any in its tenant's full queue."""
    sim = _busy_worker(CoreSettings(max_tenant_waiting_requests=waiting))
    for index in range(waiting):
        sim.submit(Client(1 + index, TraceRow(0, 16, 16, priority=index % priorities)))
    times_s = _submit_and_plan(sim, [TraceRow(0, 16, 16, priority=priorities)] * _REPEATS)
    assert sim.ended == _REPEATS, f"{sim.ended} of {_REPEATS} were refused"
    return sum(times_s)


def _longest_call_s(sim: TimedCluster) -> float:
    return max(map(max, sim.calls_s.values()))


def restart_after_death(workers: int, answers: int) -> float:
    """The longest call, from the death of the worker that has all the answers until they end."""
    sim = TimedCluster()
    sim.add_worker(name="doomed")
    clients = [Client(index, TraceRow(0, 1000, 300, max_tokens=300)) for index in range(answers)]
    for client in clients:
        sim.submit(client)
    sim.run(done=lambda: all(client.record.first_token_s for client in clients))
    sim.add_fleet(workers)
    sim.run_for(0)
    sim.take_cpu_s()
    assert not sim.ended, "an answer ended before the death"
    sim.cut("doomed")
    sim.run(done=lambda: not sim.live)
    assert all(client.record.outcome == "finished" for client in clients)
    return _longest_call_s(sim)


def logprobs_request(workers: int) -> float:
    """The longest call for one request on an idle fleet."""
    sim, features = TimedCluster(), ORDINARY | {Feature.LOGPROBS}
    sim.add_fleet(workers, features=features)
    sim.run_for(0)
    sim.take_cpu_s()
    client = Client(0, TraceRow(0, 1000, _SHORT_ANSWER_TOKENS))
    client.needs = features
    _serve(sim, client)
    return _longest_call_s(sim)


if __name__ == "__main__":
    gc.disable()  # or the simulator's garbage would be charged to the core
    name, *arguments = json.loads(sys.argv[1])
    print(json.dumps(globals()[name](*arguments)))
