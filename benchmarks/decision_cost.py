"""Measures the core's CPU time for a decision with 100,000 requests waiting, beside that with 100.

A decision is an arrival and all that follows until one answer has ended, on a simulated worker
whose slots are full, so the queue keeps its length. The queue takes each of several shapes in
turn. It exits with 1 if the long queue costs more than twice the short one.
"""

import statistics
import sys
from collections.abc import Callable
from itertools import count
from time import process_time

from baton.interpreter import tune_interpreter
from baton.profile import BUILT_IN
from baton.workload.rows import TraceRow
from scheduler_svc.core.messages import Role, WorkerSpec
from scheduler_svc.core.scheduler import Scheduler
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster

PROFILE = BUILT_IN["h100-llama3-8b"]
SLOTS = 16
SIZES = (100, 100_000)
ROUNDS, ROUND_DECISIONS = 5, 200

# What tells a waiting request from the others, by its index.
SHAPES: dict[str, Callable[[int], dict]] = {
    "one tenant and priority": lambda index: {},
    "deadlines": lambda index: {"ttft_slo_ms": 1000.0 * (1 + index % 600), "tpot_slo_ms": 50.0},
    "a tenant for every ten": lambda index: {"tenant": f"tenant-{index // 10}"},
    "all priorities differ": lambda index: {"priority": index},
    "half are over a quota": lambda index: (
        {"tenant": "capped", "priority": index // 2} if index % 2 else {"priority": 10**6}
    ),
}


def timed(method: Callable, spent_s: list[float]) -> Callable:
    def run(*arguments: object) -> object:
        began_s = process_time()
        result = method(*arguments)
        spent_s[0] += process_time() - began_s
        return result

    return run


def queue_of(size: int, shape: Callable[[int], dict]) -> Callable[[], float]:
    """Returns a function that runs one round, and gives the seconds for each decision."""
    settings = CoreSettings(tenants={"capped": TenantSettings(kv_quota_tokens=600)})
    sim, indexes, spent_s = Cluster(settings, PROFILE, check=False), count(), [0.0]
    sim.start_worker(
        WorkerSpec(
            name="worker",
            role=Role.MIXED,
            weights="weights",
            context_tokens=8192,
            block_tokens=16,
            kv_bytes_per_token=PROFILE.kv_bytes_per_token,
            kv_blocks=2**14,
            max_sequences=SLOTS,
            batch_tokens=2048,
            costs=PROFILE.costs,
        )
    )

    def arrive() -> None:
        index = next(indexes)
        row = TraceRow(sim.clock.now_s, 256, 1 + index % 16, max_tokens=32, **shape(index))
        sim.submit(Client(index, row))

    for _ in range(size + SLOTS):
        arrive()
    for method in (Scheduler.submit, Scheduler.report, Scheduler.plan):
        name = method.__name__
        setattr(sim.core, name, timed(getattr(sim.core, name), spent_s))

    def run_round() -> float:
        before_s, ended = spent_s[0], sim.ended
        for due in range(ended + 1, ended + 1 + ROUND_DECISIONS):
            arrive()
            sim.run(done=lambda due=due: sim.ended >= due)
        return (spent_s[0] - before_s) / ROUND_DECISIONS

    run_round()
    return run_round


def main() -> int:
    ratios = []
    for name, shape in SHAPES.items():
        runs = [queue_of(size, shape) for size in SIZES]
        tune_interpreter()
        rounds = zip(*([run() for run in runs] for _ in range(ROUNDS)), strict=True)
        short_us, long_us = (statistics.median(each) * 1e6 for each in rounds)
        ratios.append(long_us / short_us)
        print(f"{name:<26}{short_us:7.0f} us {long_us:7.0f} us {ratios[-1]:6.2f} times (target 2)")
    return int(max(ratios) > 2)


if __name__ == "__main__":
    sys.exit(main())
