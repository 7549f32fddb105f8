"""Fills a scheduler's queue, and measures its memory and an urgent request's time to first token.

Every slot of the toy workers is taken by a long answer, so each urgent request needs a victim. It
exits with 1 if the scheduler's peak memory passes 1 GB, or the median time more than doubles.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import grpc

from baton.channels import CHANNEL_OPTIONS
from baton.client import AsyncClient
from baton.v1 import scheduler_pb2, scheduler_pb2_grpc
from tests.support.cluster import Cluster, Part

SLOTS = 4
SHORT_QUEUE = 100
STARTS_PER_MESSAGE = 100
MOST_BYTES = 10**9
MOST_SLOWDOWN = 2


class Backlog:
    """Background requests on one call. Unlike a client, it keeps nothing to resume them with."""

    def __init__(self, channel: grpc.aio.Channel, prompt_tokens: int) -> None:
        self.accepted = 0
        self._sent = 0
        self._call = scheduler_pb2_grpc.SchedulerServiceStub(channel).GenerateMany()
        self._news = asyncio.Event()
        self._request = scheduler_pb2.GenerateRequest(
            prompt_token_ids=[index % 256 for index in range(prompt_tokens)],
            priority=10,
            sampling={"max_tokens": 30_000, "ignore_eos": True},
        )

    async def read(self) -> None:
        """Returns when the scheduler hands the requests back."""
        async for message in self._call:
            self.accepted += len(message.accepted)
            self._news.set()
            for ended in message.ended:
                if ended.code == grpc.StatusCode.UNAVAILABLE.value[0]:
                    self._call.cancel()
                    return
                if ended.code:
                    raise RuntimeError(f"a background request failed: {ended.message}")

    async def grow_to(self, requests: int) -> None:
        while self._sent < requests:
            message = scheduler_pb2.GenerateManyRequest()
            for _ in range(min(STARTS_PER_MESSAGE, requests - self._sent)):
                self._sent += 1
                start = message.starts.add(handle=self._sent, request=self._request)
                start.request.prompt_token_ids[:3] = self._sent.to_bytes(3)  # no shared prefix
            await self._call.write(message)
        while self.accepted < requests:
            self._news.clear()
            await self._news.wait()


def memory_bytes(part: Part, field: str) -> int:
    status = Path(f"/proc/{part.process.pid}/status").read_text()
    return int(re.findall(rf"{field}:\s+(\d+) kB", status)[0]) * 1024


async def urgent_ttft_ms(client: AsyncClient, probes: int, tenant: str) -> float:
    times_ms = []
    for index in range(probes):
        began_s = time.perf_counter()
        stream = client.generate(f"{index} " * 32, max_tokens=2, ignore_eos=True, tenant=tenant)
        await stream.read()
        times_ms.append((time.perf_counter() - began_s) * 1000)
        await stream.result()
        await asyncio.sleep(0.05)  # the victim gets its slot back
    return statistics.median(times_ms)


async def run(cluster: Cluster, arguments: argparse.Namespace) -> bool:
    async with (
        AsyncClient(cluster.address) as client,
        grpc.aio.insecure_channel(cluster.address, options=CHANNEL_OPTIONS) as channel,
        asyncio.TaskGroup() as tasks,
    ):
        backlog = Backlog(channel, arguments.prompt_tokens)
        tasks.create_task(backlog.read())
        medians_ms, sizes = [], []
        for size in (SHORT_QUEUE, arguments.requests):
            await backlog.grow_to(size + 4 * SLOTS)  # some run, or hold KV while they wait
            await urgent_ttft_ms(client, 5, "warm-up")
            medians_ms.append(await urgent_ttft_ms(client, arguments.probes, f"urgent-{size}"))
            sizes.append(memory_bytes(cluster.scheduler, "VmRSS"))
            waiting = (await client.cluster()).models[0].waiting
            print(f"{waiting} waiting: {sizes[-1] / 1e6:.0f} MB, TTFT {medians_ms[-1]:.1f} ms")
        peak_bytes = memory_bytes(cluster.scheduler, "VmHWM")
        slowdown = medians_ms[1] / medians_ms[0]
        each_bytes = (sizes[1] - sizes[0]) / (arguments.requests - SHORT_QUEUE)
        print(f"peak {peak_bytes / 1e6:.0f} MB, {each_bytes:.0f} bytes a request")
        print(f"an urgent request's median TTFT is {slowdown:.2f} times as long")

        began_s = time.monotonic()
        await asyncio.to_thread(cluster.scheduler.stop)
        print(f"the scheduler exited {time.monotonic() - began_s:.1f} s after SIGTERM")
    return peak_bytes <= MOST_BYTES and slowdown <= MOST_SLOWDOWN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--probes", type=int, default=60, help="Urgent requests at each size.")
    parser.add_argument("--toy-step-ms", type=float, default=10)
    arguments = parser.parse_args()
    if arguments.requests <= SHORT_QUEUE or not 3 <= arguments.prompt_tokens <= 2000:
        parser.error(f"--requests must be above {SHORT_QUEUE}, and --prompt-tokens from 3 to 2000")
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        cluster.add_pair(max_sequences=SLOTS, toy_step_ms=arguments.toy_step_ms)
        cluster.wait_ready()
        return int(not asyncio.run(run(cluster, arguments)))


if __name__ == "__main__":
    sys.exit(main())
