"""The scheduler's memory while a million sessions come and go, on a simulated cluster.

python benchmarks/sessions.py [--sessions N]
"""

import argparse
import resource
from functools import partial

from baton.profile import BUILT_IN
from baton.workload.rows import TraceRow
from scheduler_svc.core.messages import Role, WorkerSpec
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.client import Client
from scheduler_svc.sim.cluster import Cluster

PROFILE = BUILT_IN["h100-llama3-8b"]
PROMPT_TOKENS, AT_ONCE, TENANTS = 257, 50, 1000


def turn(number: int, now_s: float) -> Client:
    """Every other one has an id, and none is ever ended."""
    name = f"session-{number}" * (number % 2)
    row = TraceRow(now_s, PROMPT_TOKENS, 1, [number], 1, session_id=name)
    return Client(number, row._replace(tenant=f"tenant-{number % TENANTS}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1_000_000)
    total = parser.parse_args().sessions
    sim = Cluster(CoreSettings(), PROFILE, check=False)
    spec = partial(
        WorkerSpec,
        role=Role.MIXED,
        weights="simulated",
        context_tokens=8192,
        block_tokens=16,
        kv_bytes_per_token=PROFILE.kv_bytes_per_token,
        kv_blocks=4096,
        max_sequences=256,
        batch_tokens=8192,
        costs=PROFILE.costs,
        host_cache_blocks=16_384,
        can_cache_answers=True,
        can_cache_on_host=True,
        can_share=True,
    )
    workers = [sim.start_worker(spec(name=name)) for name in "ab"]
    for first in range(0, total, AT_ONCE):
        for number in range(first, first + AT_ONCE):
            sim.submit(turn(number, sim.clock.now_s))
        sim.run(done=lambda: not sim.live)
        for worker in workers:
            worker.marks.clear()
        if (first + AT_ONCE) % (total // 10) < AT_ONCE:
            peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            known = sim.core.sessions
            print(f"{first + AT_ONCE:>9,} sessions: {known:,} known, {peak_mb:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
