"""How many GPUs one scheduler can drive.

    python -m benchmarks.fleet TRACES --workers 64 [--factor F] [--released | --compare]

A real scheduler process serves the chat suite of goodput.py over gRPC, at 15 requests a second for
each worker. The workers are pretended, on the profile h100-llama3-8b, and share one core with two
pretended gateways. Steps, arrivals, targets, the report interval and the scheduler's time flags
are all slowed by one factor, so that two cores carry it. A run counts only if its requests are on
time. If they are not, raise the factor.
"""

import argparse
import gc
import sys
import tempfile
from pathlib import Path

import uvloop

from baton.errors import StartupError
from baton.workload.reading import read_trace
from benchmarks.fleet.run import FleetRun, Result
from benchmarks.fleet.scheduler import running_scheduler
from benchmarks.fleet.traffic import REQUESTS_A_WORKER_S, Traffic, make_traffic
from benchmarks.goodput import SUITES
from tests.compatibility import release

TARGET = 8
DIRECTIONS = ("from workers", "to workers", "from gateways", "to gateways")


def default_factor(workers: int) -> float:
    """Keeps the release at about half a core. Its cost for a request grows with the fleet."""
    return max(1, round(workers / 4 * (1 + workers / 128)))


def measure(tree: Path, traffic: Traffic, factor: float, arguments: argparse.Namespace) -> Result:
    ramp_s, steady_s = traffic.ramp_s * factor, traffic.steady_s * factor
    print(
        f"{'today' if tree == release.ROOT else 'released'}: {arguments.workers} workers, "
        f"slowed {factor:g} times, {ramp_s:.0f} s of ramp and {steady_s:.0f} s measured",
        flush=True,
    )
    with running_scheduler(tree, factor, arguments.profile) as scheduler:
        result = uvloop.run(FleetRun(scheduler, arguments.workers, factor).measure(traffic))
    show(result)
    return result


def show(result: Result) -> None:
    messages = (f"{result.messages[way] / result.requests:.1f} {way}" for way in DIRECTIONS)
    lines = {
        "on time": f"{result.on_time_share:.1%}",
        "tokens served": f"{result.served_share:.0%} of those asked for (100% is a steady state)",
        "scheduler": f"{result.request_cpu_ms:.2f} ms of CPU a request, "
        f"{result.core_share:.1%} of a core",
        "messages a request": ", ".join(messages),
        "load generator": f"{result.generator_cpu_s / result.wall_s:.1%} of a core",
        "GPUs a scheduler": f"{result.gpus_driven:.1f}",
    }
    for name, line in lines.items():
        print(f"  {name:<20}{line}", flush=True)
    if not result.kept_up:
        print("  late or not steady, so this run does not count: raise --factor or --ramp-s")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("traces", type=Path, help="the folder that goodput.py takes")
    add("--workers", type=int, required=True, help="half prefill and half decode")
    add("--factor", type=float, help="by default, one that the release can keep up with")
    add("--released-factor", type=float, help="with --compare, the release's if it differs")
    add("--requests", type=int, help="to measure; by default 1,000, or half a second's if more")
    add("--ramp-s", type=float, default=1.5, help="before slowing; 15 fills the fleet unaided")
    add("--profile", type=Path, metavar="FILE", help="write a cProfile of the measured part")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--released", action="store_true", help=f"run commit {release.COMMIT}")
    mode.add_argument("--compare", action="store_true", help="run both, and give the ratio")
    arguments = parser.parse_args()
    if not 2 <= arguments.workers <= 4096 or arguments.workers % 2:
        parser.error("--workers must be an even number from 2 to 4096")
    for name in ("factor", "released_factor", "requests", "ramp_s"):
        if (value := getattr(arguments, name)) is not None and not 0 < value <= 1e6:
            parser.error(f"--{name.replace('_', '-')} must be above 0, and at most a million")
    if arguments.profile and arguments.compare:
        parser.error("--profile slows the scheduler, so it does not go with --compare")
    return arguments


def main() -> int:
    arguments, suite = parse_arguments(), SUITES["chat"]
    workers = arguments.workers
    rows = read_trace(arguments.traces / suite.file)[: suite.requests]
    requests = arguments.requests or max(1000, workers * REQUESTS_A_WORKER_S // 2)
    traffic = make_traffic(rows, workers, arguments.ramp_s, requests)
    factor = arguments.factor or default_factor(workers)
    gc.freeze()
    gc.set_threshold(100_000)  # a pause here would count against the scheduler
    today = None if arguments.released else measure(release.ROOT, traffic, factor, arguments)
    if not (arguments.released or arguments.compare):
        return 0
    with tempfile.TemporaryDirectory() as folder:
        tree = release.extract(Path(folder))
        released = measure(tree, traffic, arguments.released_factor or factor, arguments)
    if today is None:
        return 0
    ratio = released.request_cpu_ms / today.request_cpu_ms
    print(f"today takes {ratio:.1f} times less CPU a request than the release (target {TARGET})")
    return int(not (ratio >= TARGET and today.kept_up and released.kept_up))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (StartupError, LookupError) as error:
        sys.exit(str(error))
