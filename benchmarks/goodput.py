"""Goodput on public traces, and urgent requests in a flood. Every figure is simulated.

    python benchmarks/goodput.py TRACES [SUITE ...] [--start ROW] [--without PART] [--rate R]

TRACES is a folder with AzureLLMInferenceTrace_conv.csv and AzureLLMInferenceTrace_code.csv from
github.com/Azure/AzurePublicDataset, and conversation_trace.jsonl from
github.com/kvcache-ai/Mooncake.
docs/benchmarks.md describes the suites.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from baton.workload.reading import read_trace
from baton.workload.rows import TraceRow
from baton.workload.shaping import at_rate
from baton.workload.summary import Summary, summarize
from scheduler_svc.core import tuning
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.sim.run import simulate
from scheduler_svc.sim.search import highest_rate
from scheduler_svc.sim.settings import ClusterSettings

MAX_TOKENS = 2048
CONVERSATIONS = "AzureLLMInferenceTrace_conv.csv"


class Suite(NamedTuple):
    file: str
    requests: int
    classes: Sequence[tuple[int, float, float]]  # priority, TTFT and TPOT targets, taken in turn
    guess_per_s: float  # only where the search begins


SUITES = {
    "chat": Suite(CONVERSATIONS, 4000, [(0, 1000, 25)], 90),
    "tiers": Suite(CONVERSATIONS, 4000, [(0, 300, 20), (10, 2000, 50), (20, 10_000, 200)], 88),
    "code": Suite("AzureLLMInferenceTrace_code.csv", 4000, [(0, 2000, 25)], 40),
    "long": Suite("conversation_trace.jsonl", 1000, [(0, 5000, 40)], 4.2),
}
PARTS = ("lending", "deadlines", "cache", "shortlist")


def classed(row: TraceRow, priority: int, ttft_ms: float, tpot_ms: float) -> TraceRow:
    longest = max(MAX_TOKENS, row.output_length)
    return row._replace(
        max_tokens=longest, priority=priority, ttft_slo_ms=ttft_ms, tpot_slo_ms=tpot_ms
    )


def run(label: str, rows: Sequence[TraceRow], arguments: argparse.Namespace) -> Summary:
    """Without deadlines the scheduler is not told the targets, and is still judged by them."""
    without, each_role = arguments.without, arguments.workers // 2
    settings = CoreSettings(lending=without != "lending", prefix_cache=without != "cache")
    if without == "shortlist":
        settings = replace(settings, shortlist=0)
    cluster = ClusterSettings(prefill=each_role, decode=each_role)
    blind = [row._replace(ttft_slo_ms=0, tpot_slo_ms=0) for row in rows]
    began_s = time.process_time()
    result = simulate(blind if without == "deadlines" else rows, cluster, settings)
    summary = summarize(rows, result)
    assert summary.finished == len(rows), summary.failures
    assert summary.gap_ms
    print(
        f"    {label}: {summary.attainment:.1%} met, p99 gap {summary.gap_ms.p99:.0f} ms, all done "
        f"in {summary.all_done_s:.1f} s ({time.process_time() - began_s:.0f} s of CPU)",
        flush=True,
    )
    return summary


def goodput(arguments: argparse.Namespace, name: str) -> None:
    suite = SUITES[name]
    trace = read_trace(arguments.traces / suite.file)[arguments.start :]
    trace = trace[: arguments.requests or suite.requests]
    rows = [classed(row, *suite.classes[n % len(suite.classes)]) for n, row in enumerate(trace)]
    measure = cache(lambda rate: run(f"{rate:.2f}/s", at_rate(rows, rate), arguments))
    if arguments.rate:
        measure(arguments.rate)
        return

    def passes(share: float, rate: float) -> bool:
        return measure(rate).sustains(share)

    rate = arguments.guess or suite.guess_per_s * arguments.workers / 4
    for share in arguments.attainment:
        rate = highest_rate(partial(passes, share), rate, arguments.precision)
        if not rate:
            print(f"  no rate reaches {share:.0%}", flush=True)
            return
        print(f"  goodput at {share:.0%}: {rate:.2f} requests a second", flush=True)


def flood(arguments: argparse.Namespace) -> None:
    trace = read_trace(arguments.traces / CONVERSATIONS)[arguments.start :]
    background = [
        classed(row._replace(arrival_s=0, output_length=2000), 20, 0, 0) for row in trace[300:1500]
    ]
    chat = at_rate([classed(row, 0, 300, 40) for row in trace[:300]], 10)
    urgent = [row._replace(arrival_s=10 + row.arrival_s - chat[0].arrival_s) for row in chat]
    ttft_ms = run("urgent", background + urgent, arguments).classes[0].ttft_ms
    assert ttft_ms
    print(f"  urgent TTFT: p50 {ttft_ms.p50:.0f} ms, p99 {ttft_ms.p99:.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("traces", type=Path)
    parser.add_argument("suites", nargs="*", default=[*SUITES, "flood"], metavar="SUITE")
    parser.add_argument("--start", type=int, default=0, help="the first row of the trace to use")
    parser.add_argument("--requests", type=int, help="by default, the suite's own number")
    parser.add_argument("--workers", type=int, default=4, help="half prefill and half decode")
    parser.add_argument("--without", choices=PARTS, help="turn one part of the scheduler off")
    parser.add_argument("--attainment", type=float, nargs="+", default=[0.9, 0.99])
    parser.add_argument("--guess", type=float, help="the rate at which to begin the search")
    parser.add_argument("--precision", type=float, default=1.02, help="a ratio of two rates")
    parser.add_argument("--rate", type=float, help="run once at this rate, with no search")
    parser.add_argument(
        "--tune",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="change a constant of scheduler_svc/core/tuning.py",
    )
    arguments = parser.parse_args()
    for name, value in arguments.tune:
        if not hasattr(tuning, name):
            parser.error(f"tuning.py has no constant {name}")
        setattr(tuning, name, int(value) if value.isdigit() else float(value))
    if unknown := set(arguments.suites) - {*SUITES, "flood"}:
        parser.error(f"no suite is called {unknown.pop()}: choose from {', '.join(SUITES)}, flood")
    for name in arguments.suites:
        print(f"{name}, from row {arguments.start} (simulated)", flush=True)
        if name == "flood":
            flood(arguments)
        else:
            goodput(arguments, name)


if __name__ == "__main__":
    main()
