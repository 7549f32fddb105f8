"""Measures the CPU time that the scheduler and the gateway spend on a streamed request.

Each of 64 callers sends 1,024 token ids and reads 256 tokens, again and again, from a toy worker
whose steps take 10 ms. The release is run in the same way, with its own worker. CPU time is that
of the whole process, gRPC's threads included.
"""

import argparse
import asyncio
import json
import random
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import aiohttp
import psutil

from tests.compatibility import release
from tests.support.cluster import Cluster

PROMPT_TOKENS = 1024
SPREAD_S = 2.0  # callers begin within this, so that they are not in step


class Cost(NamedTuple):
    """Of one request."""

    scheduler_ms: float
    gateway_ms: float
    events: float
    tokens_per_s: float

    @property
    def total_ms(self) -> float:
        return self.scheduler_ms + self.gateway_ms

    def __str__(self) -> str:
        return (
            f"{self.total_ms:5.1f} ms of CPU a request (scheduler {self.scheduler_ms:.1f}, "
            f"gateway {self.gateway_ms:.1f}), {self.events:.0f} events a request, "
            f"{self.tokens_per_s:,.0f} tokens/s"
        )


async def count_events(session: aiohttp.ClientSession, tokens: int, rng: random.Random) -> int:
    body = {"prompt": rng.choices(range(32, 127), k=PROMPT_TOKENS), "max_tokens": tokens}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    async with session.post("/v1/completions", json=body, raise_for_status=True) as response:
        *events, _ = (await response.text()).split("\n\n")
    usage = json.loads(events[-2].removeprefix("data: ")).get("usage")
    if not usage or usage["completion_tokens"] != tokens:
        raise RuntimeError(f"an answer failed: {events[-2:]}")
    return len(events)


async def play(url: str, streams: int, rounds: int, tokens: int, spread_s: float) -> int:
    async def one_after_another(rng: random.Random) -> int:
        await asyncio.sleep(rng.uniform(0, spread_s))
        return sum([await count_events(session, tokens, rng) for _ in range(rounds)])

    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        callers = (one_after_another(random.Random(seed)) for seed in range(streams))
        return sum(await asyncio.gather(*callers))


def measure(tree: Path, size: argparse.Namespace) -> Cost:
    env = release.importing(tree)
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, env=env) as cluster:
        cluster.add("decode", mixed=True, toy_step_ms=10)
        gateway = cluster.add_gateway()
        cluster.wait_ready()
        processes = [psutil.Process(part.process.pid) for part in (cluster.scheduler, gateway)]

        def cpu_ms() -> list[float]:
            return [sum(process.cpu_times()[:2]) * 1000 for process in processes]

        asyncio.run(play(gateway.url, 1, 1, 8, 0))
        before_ms, start_s = cpu_ms(), time.monotonic()
        events = asyncio.run(play(gateway.url, size.streams, size.rounds, size.tokens, SPREAD_S))
        requests, elapsed_s = size.streams * size.rounds, time.monotonic() - start_s
        spent_ms = [(b - a) / requests for a, b in zip(before_ms, cpu_ms(), strict=True)]
        return Cost(*spent_ms, events / requests, requests * size.tokens / elapsed_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=256, help="in each answer")
    parser.add_argument("--rounds", type=int, default=4, help="requests of each caller")
    parser.add_argument("--no-release", action="store_true", help="measure only this checkout")
    size = parser.parse_args()
    print(f"today    {(today := measure(release.ROOT, size))}", flush=True)
    if not size.no_release:
        with tempfile.TemporaryDirectory() as folder:
            print(f"released {(released := measure(release.extract(Path(folder)), size))}")
        print(f"today takes {today.total_ms / released.total_ms:.2f} of the release's CPU")


if __name__ == "__main__":
    main()
