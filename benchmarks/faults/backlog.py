"""Fills a scheduler's queue, and measures its memory and an urgent request's time to first token.

Every slot of the toy workers is taken by a long answer, so each urgent request needs a victim. The
baseline is a second cluster with a short queue. The two are probed in turn, so that a machine's
changing load meets both alike. It exits with 1 if the peak memory passes 1 GB, or the median time
is more than twice the baseline's.
"""

import argparse
import asyncio
import re
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import grpc

from baton.client import AsyncClient
from baton.net.channels import open_channel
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


def peak_bytes(part: Part) -> int:
    status = Path(f"/proc/{part.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+) kB", status)[0]) * 1024


async def urgent_ttft_ms(client: AsyncClient, index: int) -> float:
    began_s = time.perf_counter()
    stream = client.generate(f"{index} " * 32, max_tokens=2, ignore_eos=True)
    await stream.read()
    ttft_ms = (time.perf_counter() - began_s) * 1000
    await stream.result()
    await asyncio.sleep(0.02)  # the victim gets its slot back
    return ttft_ms


async def run(clusters: dict[int, Cluster], prompt_tokens: int, probes: int) -> bool:
    """`clusters` are by the length of their queue, the short one first."""
    async with AsyncExitStack() as stack, asyncio.TaskGroup() as tasks:
        clients = {}
        for size, cluster in clusters.items():
            clients[size] = await stack.enter_async_context(AsyncClient(cluster.address))
            channel = open_channel(cluster.address)
            backlog = Backlog(await stack.enter_async_context(channel), prompt_tokens)
            tasks.create_task(backlog.read())
            await backlog.grow_to(size + 2 * SLOTS)  # some of them run

        times_ms: dict[int, list[float]] = {size: [] for size in clusters}
        for index in range(probes):
            for size, client in clients.items():
                times_ms[size].append(await urgent_ttft_ms(client, index))

        medians_ms = [statistics.median(each) for each in times_ms.values()]
        peaks_bytes = [peak_bytes(cluster.scheduler) for cluster in clusters.values()]
        for size, ttft_ms, peak in zip(clusters, medians_ms, peaks_bytes, strict=True):
            waiting = (await clients[size].cluster()).models[0].waiting
            began_s = time.monotonic()
            await asyncio.to_thread(clusters[size].scheduler.stop)
            print(
                f"{waiting} waiting: peak {peak / 1e6:.0f} MB, median TTFT {ttft_ms:.1f} ms, "
                f"exit {time.monotonic() - began_s:.1f} s after SIGTERM"
            )
    slowdown = medians_ms[1] / medians_ms[0]
    print(f"an urgent request's TTFT is {slowdown:.2f} times as long")
    return peaks_bytes[1] <= MOST_BYTES and slowdown <= MOST_SLOWDOWN


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--prompt-tokens", type=int, default=1000)
    parser.add_argument("--probes", type=int, default=60, help="Urgent requests at each size.")
    parser.add_argument("--toy-step-ms", type=float, default=10)
    arguments = parser.parse_args()
    if arguments.requests <= SHORT_QUEUE or not 3 <= arguments.prompt_tokens <= 2000:
        parser.error(f"--requests must be above {SHORT_QUEUE}, and --prompt-tokens from 3 to 2000")
    with ExitStack() as stack:
        clusters = {}
        for size in (SHORT_QUEUE, arguments.requests):
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            clusters[size] = stack.enter_context(Cluster(folder))
            clusters[size].add_pair(max_sequences=SLOTS, toy_step_ms=arguments.toy_step_ms)
        for cluster in clusters.values():
            cluster.wait_ready()
        return int(not asyncio.run(run(clusters, arguments.prompt_tokens, arguments.probes)))


if __name__ == "__main__":
    sys.exit(main())
