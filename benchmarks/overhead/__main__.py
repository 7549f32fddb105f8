"""Measures what it costs to have the scheduler in another process, on real toy clusters.

    gaps    the p99 gap between a client's events while 16 answers decode, beside one step
    preempt the time to the first token of an urgent request that has to take the only slot, beside
            that in the release
    cancel  the time from a cancel to the first token of the request that waited for its slot,
            beside that in the release
    delay   the time of a token with 3 ms steps and 10 ms of round trip, beside that with none
    first   the time to the first token on an idle cluster with steps that take no time, beside one
            bare gRPC round trip
    pauses  the longest gap in a stream while a long prompt is tokenized, and while 100,000
            requests arrive, beside that in a quiet spell

Each takes turns with its baseline, and gives medians. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import uvloop

from baton.client import AsyncClient, AsyncStream, BatonError
from baton.net.channels import open_channel
from baton.v1 import scheduler_pb2 as pb
from baton.v1.scheduler_pb2_grpc import SchedulerServiceStub
from benchmarks.faults.backlog import Backlog
from benchmarks.overhead.delay_line import delayed
from benchmarks.scaling.trees import TODAY, released_tree
from tests.compatibility.release import importing
from tests.support.cluster import Cluster

STREAMS = 16
STEP_MS = 10
ANSWER_TOKENS = 512
ROUNDS = 5
PROBES = 200
NOISE = 1.1  # what still counts as being as prompt as the release

Measure = Callable[[], Awaitable[float]]


async def in_turn(rounds: int, *measures: Measure) -> list[float]:
    """The median of each, after a round of warming up."""
    values = [[await measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(each) for each in zip(*values[1:], strict=True)]


@asynccontextmanager
async def bare_server() -> AsyncIterator[SchedulerServiceStub]:
    command = [sys.executable, "-m", "benchmarks.overhead.bare_grpc"]
    server = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        port = int(await server.stdout.readline())
        async with open_channel(f"127.0.0.1:{port}", options=()) as channel:
            yield SchedulerServiceStub(channel)
    finally:
        await server.communicate(b"\n")


@asynccontextmanager
async def toy_cluster(one_way_s: float | None = None, **flags: object) -> AsyncIterator[Cluster]:
    """A prefill and a decode worker. With `one_way_s` they reach the scheduler through a relay."""
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, lending=False) as cluster:
        direct = cluster.address
        async with delayed(direct, one_way_s or 0) as relayed:
            cluster.address = direct if one_way_s is None else relayed
            cluster.add_pair(**flags)
            cluster.address = direct
            await asyncio.to_thread(cluster.wait_ready)
            yield cluster


@asynccontextmanager
async def one_slot(tree: Path) -> AsyncIterator[AsyncClient]:
    """A scheduler and one worker of that tree, which does both phases."""
    with tempfile.TemporaryDirectory() as folder, Cluster(folder, env=importing(tree)) as cluster:
        cluster.add("decode", max_sequences=1, toy_step_ms=STEP_MS)
        await asyncio.to_thread(cluster.wait_ready)
        async with AsyncClient(cluster.address) as client:
            yield client


async def gaps() -> bool:
    async with (
        toy_cluster(toy_step_ms=STEP_MS, max_sequences=STREAMS) as cluster,
        AsyncClient(cluster.address) as client,
    ):

        async def gaps_ms(number: int) -> list[float]:
            stream = client.generate(f"Hello {number}", max_tokens=2000, ignore_eos=True)
            events_s = [time.perf_counter() async for _ in stream][10:]  # past the hand-off
            return [(after_s - before_s) * 1e3 for before_s, after_s in pairwise(events_s)]

        answers = await asyncio.gather(*map(gaps_ms, range(STREAMS)))
    cuts_ms = statistics.quantiles([gap_ms for answer in answers for gap_ms in answer], n=100)
    print(
        f"gaps: with {STEP_MS} ms steps, p50 {cuts_ms[49]:.1f} ms and p99 {cuts_ms[98]:.1f} ms "
        f"between events: {cuts_ms[98] - STEP_MS:.1f} ms more than a step (target 30)"
    )
    return cuts_ms[98] - STEP_MS <= 30


async def beside_release(name: str, probe: Callable[[AsyncClient], Awaitable[float]]) -> bool:
    with released_tree() as tree:
        async with one_slot(TODAY) as today, one_slot(tree) as released:
            today_s, released_s = await in_turn(
                PROBES // 2, partial(probe, today), partial(probe, released)
            )
    print(
        f"{name}: {today_s * 1e3:.1f} ms with {STEP_MS} ms steps, and {released_s * 1e3:.1f} ms in "
        f"the release: {today_s / released_s:.2f} times (target 1, or {NOISE} with noise)"
    )
    return today_s <= NOISE * released_s


@asynccontextmanager
async def slot_taken(client: AsyncClient) -> AsyncIterator[AsyncStream]:
    async with client.generate("Hello", max_tokens=2000, ignore_eos=True, priority=10) as stream:
        await stream.read()
        yield stream


async def random_moment() -> None:
    """So that no probe keeps time with the steps or the reports."""
    await asyncio.sleep(random.uniform(0.03, 0.09))


async def preempt() -> bool:
    async def probe(client: AsyncClient) -> float:
        async with slot_taken(client):
            await random_moment()
            began_s = time.perf_counter()
            async with client.generate("Urgent", max_tokens=2, priority=0) as urgent:
                await urgent.read()
                return time.perf_counter() - began_s

    return await beside_release("preempt", probe)


async def cancel() -> bool:
    async def probe(client: AsyncClient) -> float:
        async with (
            slot_taken(client) as running,
            client.generate("Next", max_tokens=2, priority=10) as waiting,
        ):
            await random_moment()
            began_s = time.perf_counter()
            running.cancel()
            await waiting.read()
            return time.perf_counter() - began_s

    return await beside_release("cancel", probe)


async def delay() -> bool:
    def token_time(cluster: Cluster) -> Measure:
        async def measure() -> float:
            async with AsyncClient(cluster.address) as client:
                stream = client.generate("Hello", max_tokens=ANSWER_TOKENS, ignore_eos=True)
                tokens = len((await stream.read()).token_ids)
                began_s = time.perf_counter()
                await stream.result()
                return (time.perf_counter() - began_s) / (ANSWER_TOKENS - tokens)

        return measure

    async with toy_cluster(0.005, toy_step_ms=3) as far, toy_cluster(0, toy_step_ms=3) as near:
        far_s, near_s = await in_turn(ROUNDS, token_time(far), token_time(near))
    print(
        f"delay: {far_s * 1e3:.3f} ms a token with 10 ms of round trip, {near_s * 1e3:.3f} ms "
        f"with none: {far_s / near_s:.3f} times (target 1.05)"
    )
    return far_s <= 1.05 * near_s


async def first() -> bool:
    async with (
        toy_cluster(toy_step_ms=0) as cluster,
        AsyncClient(cluster.address) as client,
        bare_server() as bare,
    ):

        async def ours() -> float:
            await asyncio.sleep(0.02)  # both are measured from idle
            began_s = time.perf_counter()
            stream = client.generate(f"Hello at {began_s}", max_tokens=2, ignore_eos=True)
            await stream.read()
            took_s = time.perf_counter() - began_s
            await stream.result()
            return took_s

        async def theirs() -> float:
            await asyncio.sleep(0.02)
            began_s = time.perf_counter()
            await bare.Cancel(pb.CancelRequest())
            return time.perf_counter() - began_s

        ours_s, theirs_s = await in_turn(PROBES, ours, theirs)
    print(
        f"first: {ours_s * 1e3:.2f} ms to the first token, a bare round trip {theirs_s * 1e3:.2f} "
        f"ms: {ours_s / theirs_s:.1f} times (target 8)"
    )
    return ours_s <= 8 * theirs_s


async def pauses() -> bool:
    async with (
        toy_cluster(toy_step_ms=10, max_sequences=1) as cluster,
        AsyncClient(cluster.address) as client,
        open_channel(cluster.address) as channel,
    ):
        stream = client.generate("Hello", max_tokens=30_000, ignore_eos=True)

        async def longest_gap_ms(meanwhile: Awaitable[object]) -> float:
            task, gap_s = asyncio.ensure_future(meanwhile), 0.0
            while not task.done():
                began_s = time.perf_counter()
                await stream.read()
                gap_s = max(gap_s, time.perf_counter() - began_s)
            await task
            return gap_s * 1e3

        async def long_prompts() -> None:
            for _ in range(20):
                with suppress(BatonError):  # it is refused, once it has been tokenized
                    await client.generate("x" * 250_000, priority=10).result()

        await stream.read()
        backlog = Backlog(channel, 200)
        reading = asyncio.create_task(backlog.read())
        quiet_ms = await longest_gap_ms(asyncio.sleep(3))
        text_ms = await longest_gap_ms(long_prompts())
        flood_ms = await longest_gap_ms(backlog.grow_to(100_000))
        reading.cancel()
    print(
        f"pauses: with 10 ms steps the longest gap is {quiet_ms:.0f} ms when quiet, {text_ms:.0f} "
        f"ms with long prompts, and {flood_ms:.0f} ms while 100,000 requests arrive"
    )
    return True


def main() -> int:
    parts = {part.__name__: part for part in (gaps, preempt, cancel, delay, first, pauses)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=list(parts), help="By default, all.")
    chosen = parser.parse_args().part
    met = [uvloop.run(part()) for name, part in parts.items() if chosen in (None, name)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
