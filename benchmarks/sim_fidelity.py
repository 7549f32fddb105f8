"""Runs one workload on live toy workers, and in the simulator with a profile of those workers.

The profile is made by `baton profile`, as a user's is, before the workload runs. Both sides get
`ignore_eos` and exact lengths. It exits with 1 if the median TTFT, TPOT or total time, or the time
until all is done, differs by more than the tolerance.
"""

import argparse
import asyncio
import dataclasses
import random
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from baton.cli.service import ProcessSettings
from baton.costs import StepCosts
from baton.profile import Profile, load_profile, save_profile
from baton.workload.live.client import CountingClient
from baton.workload.live.load_generator import LoadGenerator, pick_model
from baton.workload.reading import ReadingSettings, read_trace
from baton.workload.rows import Run, TraceRow
from baton.workload.script import Script, open_loop
from baton.workload.shaping import at_rate
from baton.workload.summary import Summary, summarize
from baton.workload.synthetic import poisson_arrivals
from baton_cli.connection import ConnectionSettings
from baton_cli.local.cluster import LocalCluster
from baton_cli.runs.live import with_client
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings
from scheduler_svc.sim.run import simulate
from scheduler_svc.sim.settings import ClusterSettings
from worker_runtime.settings import WorkerSettings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--profile", default="h100-llama3-8b", help="What the toy workers follow.")
    add("--trace", type=Path, help="By default, Poisson arrivals of mixed lengths.")
    add("--requests", type=int, default=400)
    add("--rate", type=float, default=20.0, help="Requests a second, before --slowdown.")
    add("--prefill", type=int, default=1)
    add("--decode", type=int, default=1)
    add("--kv-tokens", type=int, default=100_000)
    add("--max-sequences", type=int, default=64)
    add("--seed", type=int, default=0)
    add("--tolerance", type=float, default=0.1)
    add(
        "--slowdown",
        type=float,
        default=1.0,
        help="Stretch steps and arrivals alike, for a machine with fewer cores than processes.",
    )
    return parser.parse_args()


def workload(arguments: argparse.Namespace) -> list[TraceRow]:
    if arguments.trace:
        rows = read_trace(arguments.trace, ReadingSettings(limit=arguments.requests))
    else:
        rng = random.Random(arguments.seed)
        lengths = [
            (rng.randint(200, 2000), rng.randint(20, 200)) for _ in range(arguments.requests)
        ]
        rows = poisson_arrivals([TraceRow(0, *pair) for pair in lengths], arguments.seed)
    exact = [row._replace(max_tokens=row.output_length, ignore_eos=True) for row in rows]
    return at_rate(exact, arguments.rate / arguments.slowdown)


def slowed(profile: Profile, factor: float) -> Profile:
    costs = StepCosts(*(cost * factor for cost in dataclasses.astuple(profile.costs)))
    return dataclasses.replace(profile, costs=costs)


async def make_profile(address: str, path: str) -> None:
    command = ("-m", "baton_cli", "profile", "--scheduler", address, "--output", path)
    process = await asyncio.create_subprocess_exec(sys.executable, *command)
    if await process.wait():
        raise RuntimeError("baton profile failed")


async def play(rows: Sequence[TraceRow], client: CountingClient) -> Run:
    model = pick_model(await client.cluster(), None)
    return await LoadGenerator(client, model, Script(open_loop(rows)), seed=1).send_all()


async def run_live(rows: Sequence[TraceRow], size: ClusterSettings, toy_profile: str) -> Run:
    """Writes the profile that `size` names, and then plays the rows."""
    worker = WorkerSettings(
        model="toy",
        profile=toy_profile,
        kv_tokens=size.kv_tokens,
        max_sequences=size.max_sequences,
    )
    cluster = LocalCluster(
        ServerSettings(port=0, http_port=0),
        CoreSettings(),
        worker,
        ProcessSettings(log_level="warning"),
        prefill=size.prefill,
        decode=size.decode,
        log=lambda name, line: print(f"{name}: {line}", file=sys.stderr),
    )
    async with cluster:
        await cluster.wait_ready()
        await make_profile(cluster.address, size.profile)
        # On an event loop of its own, of the kind that `baton bench` and `baton profile` have.
        connection = ConnectionSettings(scheduler=cluster.address)
        return await asyncio.to_thread(with_client, connection, partial(play, rows))


def figures(summary: Summary) -> dict[str, float]:
    if summary.failures or not (summary.ttft_ms and summary.tpot_ms and summary.total_ms):
        sys.exit(f"not every request finished: {summary.failures}")
    return {
        "median TTFT, ms": summary.ttft_ms.p50,
        "median TPOT, ms": summary.tpot_ms.p50,
        "median total, ms": summary.total_ms.p50,
        "all done, s": summary.all_done_s,
    }


def main() -> int:
    arguments = parse_arguments()
    rows = workload(arguments)
    with tempfile.TemporaryDirectory() as folder:
        size = ClusterSettings(
            profile=f"{folder}/profile.json",
            prefill=arguments.prefill,
            decode=arguments.decode,
            kv_tokens=arguments.kv_tokens,
            max_sequences=arguments.max_sequences,
        )
        toy_profile = f"{folder}/toy.json"
        save_profile(slowed(load_profile(arguments.profile), arguments.slowdown), toy_profile)
        live = summarize(rows, asyncio.run(run_live(rows, size, toy_profile)))
        run = simulate(rows, size, CoreSettings())
        simulated = summarize(rows, run)

    print()
    for name, steps in run.steps.items():
        busy = sum(step.end_s - step.start_s for step in steps) / simulated.all_done_s
        print(f"{name} is busy {busy:.0%} of the simulated time")
    print(f"\n{'':<18}{'simulated':>12}{'live':>12}{'error':>10}")
    errors, measured = [], figures(live)
    for name, predicted in figures(simulated).items():
        errors.append(predicted / measured[name] - 1)
        print(f"{name:<18}{predicted:>12.2f}{measured[name]:>12.2f}{errors[-1]:>+10.1%}")
    return int(max(map(abs, errors)) > arguments.tolerance)


if __name__ == "__main__":
    sys.exit(main())
