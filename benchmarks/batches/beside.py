"""Compares a batch with the same requests sent all at once by `baton bench`.

Alone, how busy does each keep the workers? A paced toy worker's step takes the same time however
full it is, so the measure is the share of its slots that make a token. Beside each, how soon does
an urgent request get its first token? It exits with 1 if a target is missed.
"""

import argparse
import contextlib
import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.batches.common import (
    TENANT,
    Batches,
    connect,
    fixed_length,
    percentile,
    write_input,
)
from tests.support.cluster import Cluster, Part, as_flags, run_baton, wait_until

MIN_BUSY_RATIO, MAX_TTFT_RATIO = 0.9, 1.5

STEP_MS, SLOTS, PROMPT_TOKENS, FLEX = 20, 64, 128, 10


class Pair(NamedTuple):
    batch: float
    direct: float

    @property
    def ratio(self) -> float:
        return self.batch / self.direct


class Experiment:
    def __init__(self, cluster: Cluster, folder: Path) -> None:
        self._cluster, self._folder = cluster, folder
        cluster.add_pair(toy_step_ms=STEP_MS, max_sequences=SLOTS)
        self._url = cluster.add_gateway(database=f"sqlite:///{folder}/baton.db").url
        cluster.wait_ready()
        self._api = Batches(self._url)
        self.most_waiting = 0  # in the scheduler, while a batch ran

    def busy_shares(self, lines: int) -> Pair:
        """A batch is timed from before its upload until it is completed."""
        source, flags, tokens = self._workload(lines)
        start_s = time.monotonic()
        batch = self._api.wait(self._api.start(source))
        batch_s = time.monotonic() - start_s
        assert batch.usage.output_tokens == tokens, batch
        bench = run_baton("bench", *flags, "--json", timeout_s=3600)
        assert bench.returncode == 0, bench.stderr
        direct_s = json.loads(bench.stdout)["all_done_s"]
        full_s = tokens / (2 * SLOTS) * STEP_MS / 1000  # with lending, both workers decode
        return Pair(full_s / batch_s, full_s / direct_s)

    def urgent_p99_ms(self, lines: int, probes: int) -> Pair:
        source, flags, _ = self._workload(lines)
        batch = self._api.wait(self._api.start(source), SLOTS)
        beside_batch = self._probe(probes, self._note_waiting)
        assert self._api.cancel(batch).status == "cancelled"
        self._cluster.wait_idle()
        bench = Part("bench", ["bench", *flags], self._folder)
        try:
            wait_until(lambda: self._cluster.state().waiting > lines / 2, "the flood", 600)
            time.sleep(5)  # for the rest of it, so that its arrival is not what is measured
            beside_direct = self._probe(probes, self._count_waiting)
            assert self._count_waiting() > SLOTS, "the load ended too soon; raise --lines"
        finally:
            bench.kill()
        return Pair(percentile(beside_batch, 0.99), percentile(beside_direct, 0.99))

    def close(self) -> None:
        self._api.close()

    def _workload(self, lines: int) -> tuple[Path, list[str], int]:
        """The batch's file, the flags with which `bench` sends the same, and the tokens out."""
        rng = random.Random(0)
        lengths = [rng.randint(8, 56) for _ in range(lines)]
        bodies = (fixed_length(i, PROMPT_TOKENS, length) for i, length in enumerate(lengths))
        row = {"timestamp": 0, "input_length": PROMPT_TOKENS, "priority": FLEX, "tenant": TENANT}
        trace = self._folder / "trace.jsonl"
        trace.write_text("".join(json.dumps(row | {"output_length": n}) + "\n" for n in lengths))
        flags = as_flags(scheduler=self._cluster.address, trace=trace, timeout_s=3600)
        return write_input(self._folder / "input.jsonl", bodies), flags, sum(lengths)

    def _probe(self, count: int, between: Callable[[], object]) -> list[float]:
        """Urgent requests go through the gateway, which is also what feeds the batch."""
        rng, times_ms = random.Random(1), []
        with connect(self._url) as sdk:
            for index in range(count):
                time.sleep(rng.uniform(0, 0.04))
                urgent = {"priority": 0, "ignore_eos": True}
                start_s = time.monotonic()
                with sdk.completions.create(
                    model="toy",
                    prompt=f"now {index}",
                    max_tokens=3,
                    stream=True,
                    logprobs=0,
                    extra_body=urgent,
                ) as stream:
                    arrivals_s = [time.monotonic() for _ in stream]
                times_ms.append((arrivals_s[0] - start_s) * 1000)
                between()
        return times_ms

    def _count_waiting(self) -> int:
        return self._cluster.client.cluster().models[0].waiting

    def _note_waiting(self) -> None:
        self.most_waiting = max(self.most_waiting, self._count_waiting())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--busy-lines", type=int, default=5000, help="Run to their end, twice.")
    parser.add_argument("--lines", type=int, default=50_000, help="Beside the urgent requests.")
    parser.add_argument("--probes", type=int, default=500, help="Urgent requests beside each.")
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        Cluster(Path(scratch)) as cluster,
        contextlib.closing(Experiment(cluster, Path(scratch))) as experiment,
    ):
        busy = experiment.busy_shares(arguments.busy_lines)
        print(
            f"slots busy: batch {busy.batch:.1%}, bench {busy.direct:.1%}, ratio {busy.ratio:.3f}"
        )
        ttft = experiment.urgent_p99_ms(arguments.lines, arguments.probes)
    print(f"urgent p99 TTFT: beside the batch {ttft.batch:.0f} ms, beside bench", end=" ")
    print(f"{ttft.direct:.0f} ms, ratio {ttft.ratio:.2f}")
    print(f"most requests waiting beside the batch: {experiment.most_waiting}")
    return int(busy.ratio < MIN_BUSY_RATIO or ttft.ratio > MAX_TTFT_RATIO)


if __name__ == "__main__":
    sys.exit(main())
