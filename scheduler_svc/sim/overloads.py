"""Fault runs under overload, one for each of the two promises.

Faults strike while the overload builds up, and the promise is checked once they have been mended.
"""

from dataclasses import replace
from functools import partial
from itertools import count
from random import Random

from baton.costs import StepShape
from baton.profile import BUILT_IN
from baton.workload.rows import TraceRow
from scheduler_svc.core import policies
from scheduler_svc.core.messages import ORDINARY, Feature, Role, WorkerSpec
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster
from scheduler_svc.sim.faults import Faults
from scheduler_svc.sim.violation import require

_PROFILE = BUILT_IN["h100-llama3-8b"]
_KV_TOKENS = 8192
_MAX_WAIT_S = 0.3
_FAULTY_S = 0.3
_MENDED_S = 2.0  # by when a stalled worker has sat out its timeout too
_TICK_S = 0.02

_URGENT_REQUESTS = 12
_URGENT_EVERY_S = 0.15
_URGENT_TTFT_S = 0.15

_PATIENT_REQUESTS = 3
# The lane also spends its share on hand-offs, on swaps and on urgent requests that are overdue.
_OVERHEAD = 4


def check_urgent_first(seed: int) -> list[Client]:
    """Beside a batch job that is always overdue, each of a few urgent requests starts at once."""
    run = _Overload(seed)
    prompt, answer = run.random.choice(((3000, 1), (500, 1), (3000, 40), (30, 150), (500, 30)))
    run.keep_live(24, TraceRow(0, prompt, answer, max_tokens=answer, priority=10))
    urgent = [
        run.send(TraceRow(_MENDED_S + n * _URGENT_EVERY_S, run.random.randint(1, 300), 2, (), 2))
        for n in range(_URGENT_REQUESTS)
    ]
    run.sim.run(until_s=urgent[-1].row.arrival_s + _URGENT_TTFT_S)
    for client in urgent:
        first_s = client.record.first_token_s
        on_time = first_s is not None and first_s <= client.row.arrival_s + _URGENT_TTFT_S
        history = client.request.history if client.request else ()
        require(on_time, f"urgent {client.name} was late: {history}")
    return urgent


def check_nothing_starves(seed: int) -> list[Client]:
    """Under endless urgent requests, others finish in the time that the overdue share allows."""
    run = _Overload(seed)
    choose = run.random.choice
    prompt, answer = choose(((2000, 1), (100, 20), (2000, 10)))
    rival = TraceRow(0, prompt, answer, max_tokens=answer, ttft_slo_ms=choose((0, 60_000)))
    run.keep_live(2 * run.slots + 2, rival)
    rows = [
        TraceRow(_FAULTY_S, choose((10, 1000, 5000)), choose((1, 40)), priority=choose((0, 10)))
        for _ in range(_PATIENT_REQUESTS)
    ]
    patient = [run.send(row, streams=choose((True, False))) for row in rows]
    ahead = [*rows, *[rival] * (2 * run.slots + 2)]
    share = run.sim.settings.overdue_share
    due_s = _MENDED_S + _OVERHEAD * sum(map(_alone_s, ahead)) / share
    run.sim.run(due_s, done=lambda: all(client.record.outcome for client in patient))
    for client in patient:
        cut_off = client.record.outcome == Outcome.CUT_OFF and client.received
        finished = client.record.outcome == Outcome.FINISHED
        require(finished or cut_off, f"{client.request!r} starved for {due_s:.0f} s")
    return patient


class _Overload:
    def __init__(self, seed: int) -> None:
        self.random = random = Random(f"overload {seed}")
        self._indexes = count()
        choose = random.choice
        settings = CoreSettings(
            policy=choose(list(policies.BUILT_IN)),
            preemption_mode=choose(("auto", "auto", "swap", "recompute")),
            lending=choose((True, False)),
            max_wait_s=_MAX_WAIT_S,
            overdue_share=choose((0.05, 0.2)),
            transfer_timeout_s=0.2,
            stall_timeout_s=0.4,
            tenants={"": TenantSettings(kv_quota_tokens=choose((None, None, _KV_TOKENS)))},
        )
        self.sim = Cluster(settings, _PROFILE, check=True)
        self.slots = choose((2, 8))
        self._servers = random.random() < 0.3
        for number, role in enumerate(choose(([Role.MIXED], [Role.PREFILL, Role.DECODE]))):
            self.sim.start_worker(self._spec(f"{role}-{number}", role))
        faults = Faults(self.sim, random)
        for _ in range(random.randint(0, 2)):
            fault = choose((faults.crash, faults.lose_link, faults.freeze, faults.forget_cache))
            inject = partial(fault, choose(list(self.sim.workers)))
            self.sim.clock.at(random.uniform(0, _FAULTY_S), inject)
        self.sim.clock.at(_FAULTY_S, faults.stop)

    def send(self, row: TraceRow, streams: bool = True) -> Client:
        client = Client(next(self._indexes), row)
        if self._servers and not streams:
            client.needs, client.streams = frozenset({Feature.PASSTHROUGH}), False
        self.sim.clock.at(row.arrival_s, partial(self.sim.submit, client))
        return client

    def keep_live(self, requests: int, row: TraceRow) -> None:
        """Replaces each that ends, for ever."""
        clock = self.sim.clock
        live: list[Client] = []

        def top_up() -> None:
            live[:] = [client for client in live if not client.record.outcome]
            while len(live) < requests:
                live.append(self.send(row._replace(arrival_s=clock.now_s)))
            clock.at(clock.now_s + _TICK_S, top_up)

        top_up()

    def _spec(self, name: str, role: Role) -> WorkerSpec:
        spec = WorkerSpec(
            name=name,
            role=role,
            weights="old",
            context_tokens=_KV_TOKENS,
            block_tokens=64,
            kv_bytes_per_token=_PROFILE.kv_bytes_per_token,
            kv_blocks=_KV_TOKENS // 64,
            max_sequences=self.slots,
            batch_tokens=1024,
            costs=_PROFILE.costs,
            host_blocks=self.random.choice((0, _KV_TOKENS)),
        )
        if not self._servers:
            return spec
        spec = replace(spec, can_chunk=False, can_pause=False, can_cache=False, host_blocks=0)
        return replace(spec, self_paced=True, features=ORDINARY | {Feature.PASSTHROUGH})


def _alone_s(row: TraceRow) -> float:
    prefill_ms = _PROFILE.costs.step_ms(StepShape().with_chunk(0, row.input_length))
    decode_ms = _PROFILE.costs.step_ms(StepShape(1, row.input_length))
    return (prefill_ms + row.output_length * decode_ms) / 1e3
