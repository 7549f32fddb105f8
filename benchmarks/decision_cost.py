"""Measures the core's CPU time for a decision with 100,000 requests waiting, beside that with 100.

    python -m benchmarks.decision_cost [SHAPE ...]

A decision is an arrival and all that follows until one answer has ended, on a simulated worker
whose slots are full, so the queue keeps its length. The queue takes each of several shapes in
turn. It exits with 1 if the long queue costs more than twice the short one.
"""

import argparse
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

from baton.costs import StepCosts
from baton.interpreter import tune_interpreter
from baton.workload.rows import TraceRow
from benchmarks.scaling.timed import PROFILE, TimedCluster
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.sim.client import Client

SLOTS = 16
SHORT_QUEUE = 100
ROUNDS, ROUND_DECISIONS = 5, 200
TENANTS = [f"tenant-{number}" for number in range(1000)]

Arrive = Callable[[], None]
Queue = tuple[TimedCluster, Arrive]


def arrivals(sim: TimedCluster, fields: Callable[[int], dict]) -> Arrive:
    """`fields` tells a request from the others, by its index."""
    indexes = count(len(sim.live))

    def arrive() -> None:
        index = next(indexes)
        row = TraceRow(sim.clock.now_s, 256, 1 + index % 16, max_tokens=32)
        sim.submit(Client(index, row._replace(**fields(index))))

    return arrive


def with_quotas(quotas: dict[str, int]) -> CoreSettings:
    return CoreSettings(tenants={n: TenantSettings(kv_quota_tokens=q) for n, q in quotas.items()})


def behind_full_slots(
    fields: Callable[[int], dict], size: int, quotas: dict[str, int] | None = None
) -> Queue:
    sim = TimedCluster(with_quotas(quotas or {}))
    sim.add_worker(max_sequences=SLOTS)
    arrive = arrivals(sim, fields)
    for _ in range(size + SLOTS):
        arrive()
    return sim, arrive


def behind_quotas(size: int) -> Queue:
    """Each tenant's quota is taken by one long answer. A less urgent tenant's requests pass."""
    # Steps are short however many decode, so that nothing becomes overdue.
    profile = replace(PROFILE, costs=StepCosts(memory_ms=7))
    sim = TimedCluster(with_quotas(dict.fromkeys(TENANTS, 2048)), profile)
    sim.add_worker(max_sequences=len(TENANTS) + SLOTS, kv_blocks=2**18)

    def add(requests: int, **fields: object) -> None:
        arrive = arrivals(sim, lambda index: {"tenant": TENANTS[index % len(TENANTS)], **fields})
        for _ in range(requests):
            arrive()

    add(len(TENANTS), input_length=128, output_length=1900, max_tokens=1900)
    sim.run(done=lambda: all(client.record.first_token_s for client in sim.live))
    add(size, input_length=2000)
    arrive = arrivals(sim, lambda index: {"priority": 1})
    for _ in range(2 * SLOTS):
        arrive()
    return sim, arrive


def _deadlines(index: int) -> dict:
    return {"ttft_slo_ms": 1000.0 * (1 + index % 600), "tpot_slo_ms": 50.0}


def _half_capped(index: int) -> dict:
    return {"tenant": "capped", "priority": index // 2} if index % 2 else {"priority": 10**6}


SHAPES: dict[str, Callable[[int], Queue]] = {
    "plain": partial(behind_full_slots, lambda index: {}),
    "deadlines": partial(behind_full_slots, _deadlines),
    "a-tenant-for-ten": partial(behind_full_slots, lambda index: {"tenant": f"{index // 10}"}),
    "all-priorities-differ": partial(behind_full_slots, lambda index: {"priority": index}),
    "half-over-a-quota": partial(behind_full_slots, _half_capped, quotas={"capped": 600}),
    "1000-under-quotas": partial(
        behind_full_slots,
        lambda index: {"tenant": TENANTS[index % len(TENANTS)]},
        quotas=dict.fromkeys(TENANTS, 10_000),
    ),
    "1000-at-quotas": behind_quotas,
}


def run_round(sim: TimedCluster, arrive: Arrive, decisions: int) -> float:
    """Returns the seconds for each decision."""
    sim.take_cpu_s()
    for due in range(sim.ended + 1, sim.ended + 1 + decisions):
        arrive()
        sim.run(done=lambda due=due: sim.ended >= due)
    return sim.take_cpu_s() / decisions


def compare(name: str, long_queue: int, decisions: int) -> bool:
    queues = [SHAPES[name](size) for size in (SHORT_QUEUE, long_queue)]
    tune_interpreter()
    _warm_up, *rounds = ([run_round(*q, decisions) for q in queues] for _ in range(ROUNDS + 1))
    short_us, long_us = (statistics.median(each) * 1e6 for each in zip(*rounds, strict=True))
    ratio = long_us / short_us
    print(f"{name:<24}{short_us:7.0f} us {long_us:7.0f} us {ratio:6.2f} times (target 2)")
    return ratio <= 2


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("shapes", nargs="*", default=[*SHAPES], metavar="SHAPE", help=", ".join(SHAPES))
    add("--waiting", type=int, default=100_000, help="in the long queue")
    add("--decisions", type=int, default=ROUND_DECISIONS, help="in a round")
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - set(SHAPES):
        parser.error(f"no shape is called {unknown.pop()}: choose from {', '.join(SHAPES)}")
    if not (0 < arguments.waiting <= 100_000 and 0 < arguments.decisions <= ROUND_DECISIONS):
        parser.error("--waiting must be from 1 to 100,000, and --decisions from 1 to 200")
    met = [compare(name, arguments.waiting, arguments.decisions) for name in arguments.shapes]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
