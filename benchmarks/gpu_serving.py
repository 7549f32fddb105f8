"""A part of gpu.py: one GPU behind a real scheduler, as one mixed worker or as a split pair.

Throughput is of 64 requests of 1,024 tokens in and 128 out. Then 64 such prompts get long
answers: first alone, while the GPU's busy time is sampled, and then while a prompt of 8,192 tokens
arrives every second. Gaps are those between tokens as a client gets them. The contexts have grown
by the second phase, which counts against it.
"""

import asyncio
import itertools
import os
import statistics
import subprocess
import tempfile
import time

import numpy as np
import psutil

from baton.client import AsyncClient, AsyncStream
from benchmarks.gpu_load import Load
from tests.support.cluster import Cluster, Part, wait_until

BUSY_SAMPLES = 8
LONG_PROMPTS = 5


class Measurement:
    def __init__(self, load: Load, client: AsyncClient, vocab_size: int, pid: int) -> None:
        self.load, self.client, self.vocab_size = load, client, vocab_size
        self.worker = psutil.Process(pid)
        self.period_s = 1 if load.shrink == 1 else 0.1

    def send(self, max_tokens: int, **size: int) -> list[AsyncStream]:
        prompts = self.load.prompts(self.vocab_size, **size)
        return [self.client.generate(p, max_tokens=max_tokens, ignore_eos=True) for p in prompts]

    async def tokens_per_s(self, output_tokens: int) -> float:
        began_s = time.perf_counter()
        answers = await asyncio.gather(*(s.result() for s in self.send(output_tokens)))
        return sum(len(answer.token_ids) for answer in answers) / (time.perf_counter() - began_s)

    def busy_percent(self) -> float:
        """The share of the time in which a kernel ran. On a CPU, the worker's use of a core."""
        if self.load.device == "cpu":
            return self.worker.cpu_percent(self.period_s / 2)
        time.sleep(self.period_s / 2)
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
        query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--id={gpu}"]
        return float(subprocess.check_output(["nvidia-smi", *query]))

    async def long_prompt_ms(self, delay_s: float) -> float:
        await asyncio.sleep(delay_s)
        [stream], began_s = self.send(1, count=1, tokens=8192), time.perf_counter()
        await stream.result()
        return (time.perf_counter() - began_s) * 1e3

    async def steady_decode(self) -> dict[str, float]:
        streams = self.send(3584 if self.load.shrink == 1 else 16384)  # to outlast the measurement
        await asyncio.gather(*(stream.read() for stream in streams))
        arrivals: list[list[float]] = [[] for _ in streams]
        readers = [
            asyncio.create_task(follow(*pair)) for pair in zip(streams, arrivals, strict=True)
        ]
        await asyncio.sleep(self.period_s)  # until the last prompt is out of the GPU's figure
        alone_s = time.perf_counter()
        busy = [await asyncio.to_thread(self.busy_percent) for _ in range(BUSY_SAMPLES)]
        loaded_s = time.perf_counter()
        delays_s = [index * self.period_s for index in range(LONG_PROMPTS)]
        ttfts_ms = await asyncio.gather(*map(self.long_prompt_ms, delays_s))
        await asyncio.sleep(self.period_s / 4)  # so that a stall at the very end has ended too
        if any(reader.done() for reader in readers):
            raise RuntimeError("a decode ended before the measurement did")
        for reader in readers:
            reader.cancel()
        return {
            "busy_percent": statistics.mean(busy),
            "alone_ms": p99_gap_ms(arrivals, alone_s, loaded_s),
            "loaded_ms": p99_gap_ms(arrivals, loaded_s, time.perf_counter()),
            "ttft_ms": statistics.median(ttfts_ms),
        }


async def follow(stream: AsyncStream, arrivals: list[float]) -> None:
    async for piece in stream:
        arrivals += [time.perf_counter()] * len(piece.token_ids)


def p99_gap_ms(arrivals: list[list[float]], from_s: float, to_s: float) -> float:
    pairs = itertools.chain.from_iterable(map(itertools.pairwise, arrivals))
    return float(np.percentile([b - a for a, b in pairs if from_s <= b < to_s], 99)) * 1e3


async def watch(worker: Part) -> None:
    """Requests wait for a dead worker to come back, which would take all the time that is left."""
    while worker.process.poll() is None:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    raise RuntimeError(f"{worker.name} exited with status {worker.process.returncode}")


async def measure(load: Load, cluster: Cluster, worker: Part, layout: str) -> None:
    async with (
        AsyncClient(cluster.address, credit_tokens=0) as client,
        asyncio.TaskGroup() as group,
    ):
        measurement = Measurement(load, client, cluster.state().vocab_size, worker.process.pid)
        watching = group.create_task(watch(worker))
        await measurement.tokens_per_s(2)  # to warm up
        rate = await measurement.tokens_per_s(load.output_tokens)
        print(f"{layout}: {rate:.0f} output tokens a second")
        load.record(layout=layout, tokens_per_s=rate, **await measurement.steady_decode())
        watching.cancel()


def wait_for_workers(cluster: Cluster, count: int) -> None:
    def joined() -> bool:
        cluster.serving()  # which fails if a part has died
        models = cluster.client.cluster().models if cluster.client.is_ready() else []
        return sum(len(model.workers) for model in models) == count

    wait_until(joined, "the workers to join", timeout_s=400)


def main() -> None:
    load = Load.parse(__doc__, "mixed", "split")
    flags = {"model": load.model, "random_weights": True, "device": load.device}
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        if load.layout == "mixed":
            part = cluster.add("decode", mixed=True, **flags)
            wait_for_workers(cluster, 1)
            asyncio.run(measure(load, cluster, part, "one mixed worker"))
        else:
            part = cluster.add("pair", **flags)
            for lending, layout in ((True, "split pair"), (False, "split pair, --no-lending")):
                cluster.replace_scheduler(lending=lending)
                wait_for_workers(cluster, 2)
                asyncio.run(measure(load, cluster, part, layout))
        print(part.log(), end="")  # it says how the GPU was split, and which kernels were chosen


if __name__ == "__main__":
    main()
