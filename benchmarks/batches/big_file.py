"""Uploads and runs a big file, and watches the gateway's memory and another caller's stream.

It exits with 1 if a line is lost, the gateway grows by 100 MB, or the stream stops for long.
"""

import argparse
import contextlib
import itertools
import multiprocessing
import sys
import tempfile
import time
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Event
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.batches.common import (
    Batches,
    connect,
    fixed_length,
    percentile,
    write_input,
)
from tests.support.cluster import Cluster

MAX_GROWTH_MB = 100
MAX_ADDED_GAP_MS = 100  # to the longest gap of the stream when nothing else runs

_ENVELOPE_BYTES = 150  # of a line, around its prompt
_QUIET_S = 5.0


class Watched(NamedTuple):
    """Over one phase."""

    seconds: float
    p99_gap_ms: float
    longest_gap_ms: float
    growth_mb: float


class Sample(NamedTuple):
    at_s: float
    gap_ms: float
    memory_mb: float


def watch(url: str, pid: int, began: Event, stop: Event, out: SimpleQueue) -> None:
    """Reads streams in a process of its own, so that the upload's client cannot hold it up.

    They are of another model, since it is the gateway that is measured, and not the workers.
    """
    gateway, samples = psutil.Process(pid), []
    options = {"model": "other", "prompt": "a", "max_tokens": 1000, "logprobs": 0, "stream": True}
    with connect(url) as sdk:
        while not stop.is_set():
            with sdk.completions.create(**options, extra_body={"ignore_eos": True}) as stream:
                for before_s, at_s in itertools.pairwise(time.monotonic() for _ in stream):
                    memory_mb = gateway.memory_info().rss / 1e6
                    samples.append(Sample(at_s, (at_s - before_s) * 1000, memory_mb))
                    began.set()
                    if stop.is_set():
                        break
    out.put(samples)


def run(folder: Path, file_bytes: int, lines: int) -> tuple[int, dict[str, Watched]]:
    """Returns how many results came, and what was seen in each phase."""
    prompt_tokens = file_bytes // lines - _ENVELOPE_BYTES
    bodies = (fixed_length(index, prompt_tokens, 2) for index in range(lines))
    source = write_input(folder / "input.jsonl", bodies)
    print(f"{lines:,} lines, {source.stat().st_size / 1e6:.1f} MB")
    with Cluster(folder) as cluster:
        sizes = {"toy_context_tokens": max(2 * prompt_tokens, 32_768), "batch_tokens": 32_768}
        cluster.add_pair(toy_step_ms=5, max_sequences=32, **sizes)
        cluster.add_pair(toy_step_ms=25, served_model_name="other")
        gateway = cluster.add_gateway(database=f"sqlite:///{folder}/baton.db")
        cluster.wait_ready()
        spawn = multiprocessing.get_context("spawn")
        began, stop, out = spawn.Event(), spawn.Event(), spawn.SimpleQueue()
        arguments = (gateway.url, gateway.process.pid, began, stop, out)
        spawn.Process(target=watch, args=arguments, daemon=True).start()
        assert began.wait(120), "the other stream did not begin"
        with contextlib.closing(Batches(gateway.url)) as api:
            results, ends_s = _go_through_phases(api, source)
        stop.set()
        return results, _by_phase(out.get(), ends_s)


def _go_through_phases(api: Batches, source: Path) -> tuple[int, dict[str, float]]:
    time.sleep(_QUIET_S)
    ends_s = {"quiet": time.monotonic()}
    batch = api.start(source)
    ends_s["upload"] = time.monotonic()
    batch = api.wait(batch, 1)
    ends_s["validation"] = time.monotonic()
    results = sum(1 for _ in api.lines(api.wait(batch).output_file_id))
    return results, ends_s | {"run and download": time.monotonic()}


def _by_phase(samples: list[Sample], ends_s: dict[str, float]) -> dict[str, Watched]:
    phases, start_s = {}, samples[0].at_s
    for name, end_s in ends_s.items():
        # A gap counts for each phase that it touches.
        its = [s for s in samples if start_s <= s.at_s and s.at_s - s.gap_ms / 1000 <= end_s]
        gaps_ms = [sample.gap_ms for sample in its]
        growth_mb = max(sample.memory_mb for sample in its) - samples[0].memory_mb
        phases[name] = Watched(end_s - start_s, percentile(gaps_ms, 0.99), max(gaps_ms), growth_mb)
        start_s = end_s
    return phases


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mb", type=int, default=200)
    parser.add_argument("--lines", type=int, default=50_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results, phases = run(Path(scratch), arguments.mb * 10**6, arguments.lines)
    for name, seen in phases.items():
        print(
            f"{name}: {seen.seconds:.1f} s, it grew by {seen.growth_mb:.0f} MB, the stream's"
            f" gaps were {seen.p99_gap_ms:.0f} ms at p99 and {seen.longest_gap_ms:.0f} ms at most"
        )
    print(f"{results:,} results")
    added_ms = max(seen.longest_gap_ms for seen in phases.values()) - phases["quiet"].longest_gap_ms
    has_grown = max(seen.growth_mb for seen in phases.values()) >= MAX_GROWTH_MB
    return int(results != arguments.lines or has_grown or added_ms > MAX_ADDED_GAP_MS)


if __name__ == "__main__":
    sys.exit(main())
