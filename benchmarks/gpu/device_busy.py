"""Measures how much of the time a worker keeps its device busy, with and without overlap.

The device is the toy model's, whose steps last exactly --toy-step-ms. So the steps that clients see
in a span of steady decoding, through a real scheduler, give the share. The worker's CPU time
includes the toy model's own arithmetic.
"""

import argparse
import asyncio
import tempfile
import time

import psutil

from baton.client import AsyncClient
from tests.support.cluster import Cluster

WARM_UP_TOKENS = 30


async def measure(
    cluster: Cluster, worker: psutil.Process, sequences: int, seconds: float
) -> tuple[float, float]:
    """Steps a second, and the worker's CPU seconds a step."""
    counts = [0] * sequences

    async def read(index: int) -> None:
        prompt = [index % 256, index // 256, *range(126)]
        async for piece in client.generate(prompt, max_tokens=30_000, ignore_eos=True):
            counts[index] += len(piece.token_ids)

    def reading() -> tuple[float, float, float]:
        return time.perf_counter(), sum(counts) / sequences, sum(worker.cpu_times()[:2])

    async with AsyncClient(cluster.address) as client, asyncio.TaskGroup() as group:
        readers = [group.create_task(read(index)) for index in range(sequences)]
        while min(counts) < WARM_UP_TOKENS:  # noqa: ASYNC110
            await asyncio.sleep(0.05)
        before = reading()
        await asyncio.sleep(seconds)
        wall_s, steps, cpu_s = (now - then for then, now in zip(before, reading(), strict=True))
        for reader in readers:
            reader.cancel()
    return steps / wall_s, cpu_s / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, nargs="+", default=[64, 256])
    parser.add_argument("--toy-step-ms", type=float, default=10)
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    most = max(arguments.sequences)
    flags = {
        "toy_step_ms": arguments.toy_step_ms,
        "max_sequences": most,
        "kv_tokens": most * 32_768,
    }
    print(f"{'overlap':<9}{'sequences':>10}{'busy':>8}{'worker CPU ms a step':>22}")
    for overlap in (False, True):
        with tempfile.TemporaryDirectory() as folder, Cluster(folder, lending=False) as cluster:
            _, decode = cluster.add_pair(overlap=overlap, **flags)
            cluster.wait_ready()
            worker = psutil.Process(decode.process.pid)
            for sequences in arguments.sequences:
                steps_a_s, cpu_s = asyncio.run(
                    measure(cluster, worker, sequences, arguments.seconds)
                )
                busy = steps_a_s * arguments.toy_step_ms / 1000
                label = "on" if overlap else "off"
                print(f"{label:<9}{sequences:>10}{busy:>8.1%}{cpu_s * 1000:>22.2f}", flush=True)
                cluster.wait_idle()


if __name__ == "__main__":
    main()
