"""Urgent requests beside an overdue batch job of several shapes. Every figure is simulated.

    python -m benchmarks.overload [SHAPE ...] [--tpot-ms X]

One prefill and one decode H100 have their default settings. A job arrives at once, at priority 10,
and takes well over `--max-wait-s`. Two urgent requests arrive a second, and count while it
runs. It exits with 1 if under 99% of them are on time, or if the job does not finish.
"""

import argparse
import sys
from dataclasses import replace
from random import Random

from baton.workload.rows import TraceRow
from baton.workload.summary import summarize
from scheduler_svc.core.settings import CoreSettings, TenantSettings
from scheduler_svc.sim.run import simulate
from scheduler_svc.sim.settings import ClusterSettings

URGENT_PER_S = 2
URGENT_FOR_S = 150


def job(count: int, prompt: int, answer: int, **fields: object) -> list[TraceRow]:
    return [TraceRow(0, prompt, answer, max_tokens=answer, priority=10)._replace(**fields)] * count


SHAPES = {
    "prompts": job(2800, 2000, 1),
    "long-prompts": job(100, 30_000, 20),
    "huge-prompts": job(16, 120_000, 100),
    "answers": job(800, 100, 2000),
    "long-answers": job(80, 4000, 8000, max_tokens=None),
    "both": job(300, 8000, 1000),
    "targets": job(1200, 2000, 200, ttft_slo_ms=2000, tpot_slo_ms=20),
    "quota": job(200, 2000, 1000, tenant="shared"),
    "two-priorities": job(2800, 2000, 1, priority=5) + job(8, 60_000, 100),
}


def urgent(seed: int, tenant: str, ttft_ms: float, tpot_ms: float) -> list[TraceRow]:
    random, at_s, rows = Random(seed), 0.0, []
    while (at_s := at_s + random.expovariate(URGENT_PER_S)) < URGENT_FOR_S:
        row = TraceRow(at_s, random.randint(50, 3000), random.randint(20, 300), max_tokens=2048)
        rows.append(row._replace(tenant=tenant, ttft_slo_ms=ttft_ms, tpot_slo_ms=tpot_ms))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shapes", nargs="*", default=SHAPES, help=", ".join(SHAPES))
    parser.add_argument("--ttft-ms", type=float, default=300)
    parser.add_argument("--tpot-ms", type=float, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.shapes) - SHAPES.keys():
        parser.error(f"no shape is called {unknown.pop()}: choose from {', '.join(SHAPES)}")
    settings = CoreSettings(tenants={"shared": TenantSettings(kv_quota_tokens=100_000)})
    missed = False
    for name in arguments.shapes:
        batch = SHAPES[name]
        rows = batch + urgent(arguments.seed, batch[0].tenant, arguments.ttft_ms, arguments.tpot_ms)
        run = simulate(rows, ClusterSettings(prefill=1, decode=1), settings)
        done_s = max(record.finish_s for record in run.records[: len(batch)])
        counted = sum(row.arrival_s < done_s for row in rows)
        summary = summarize(rows[:counted], replace(run, records=run.records[:counted]))
        first = summary.classes[0]
        missed |= first.attainment < 0.99 or summary.finished < counted
        print(
            f"{name:<16}{first.met} of {first.requests} on time, p99 TTFT {first.ttft_ms.p99:.0f} "
            f"ms; {summary.finished} of {counted} finished, the job in {done_s:.0f} s",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
