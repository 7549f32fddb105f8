"""Measures what it costs to have the scheduler in another process, on real toy clusters.

    relay   the scheduler process's CPU for each token, with 256 streams from `baton bench`, beside
            a bare grpc.aio server that sends a message a token
    delay   the time of a token with 3 ms steps and 10 ms of round trip, beside that with none
    first   the time to the first token on an idle cluster with steps that take no time, beside one
            bare gRPC round trip
    pauses  the longest gap in a stream while a long prompt is tokenized, and while 100,000
            requests arrive, beside that in a quiet spell

Each takes turns with its baseline, and gives medians. It exits with 1 if a target is missed.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

import psutil
import uvloop

from baton.client import AsyncClient, BatonError
from baton.net.channels import open_channel
from baton.v1 import scheduler_pb2 as pb
from baton.v1.scheduler_pb2_grpc import SchedulerServiceStub
from benchmarks.backlog import Backlog
from benchmarks.delay_line import delayed
from tests.support.cluster import Cluster, as_flags, run_baton

STREAMS = 256
ANSWER_TOKENS = 512
BARE_TOKENS = 40
ROUNDS = 5
PROBES = 200

Measure = Callable[[], Awaitable[float]]


async def in_turn(rounds: int, *measures: Measure) -> list[float]:
    """The median of each, after a round of warming up."""
    values = [[await measure() for measure in measures] for _ in range(rounds + 1)]
    return [statistics.median(each) for each in zip(*values[1:], strict=True)]


def cpu_s(pid: int) -> float:
    return sum(psutil.Process(pid).cpu_times()[:2])


@asynccontextmanager
async def bare_server() -> AsyncIterator[tuple[int, SchedulerServiceStub]]:
    command = [sys.executable, "-m", "benchmarks.bare_grpc"]
    server = await asyncio.create_subprocess_exec(
        *command, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    try:
        port = int(await server.stdout.readline())
        async with open_channel(f"127.0.0.1:{port}", options=()) as channel:
            yield server.pid, SchedulerServiceStub(channel)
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


async def relay() -> bool:
    flags = {"max_sequences": STREAMS, "kv_tokens": 2**19, "toy_step_ms": 10}
    async with toy_cluster(**flags) as cluster, bare_server() as (bare_pid, bare):

        async def ours(streams: int = STREAMS) -> float:
            size = as_flags(requests=streams, input_tokens=64, output_tokens=ANSWER_TOKENS)
            before_s = cpu_s(cluster.scheduler.process.pid)
            done = await asyncio.to_thread(
                run_baton, "bench", "--scheduler", cluster.address, *size
            )
            done.check_returncode()
            return (cpu_s(cluster.scheduler.process.pid) - before_s) / (streams * ANSWER_TOKENS)

        async def read_bare() -> int:
            request = pb.GenerateRequest(sampling={"max_tokens": BARE_TOKENS})
            return len([response async for response in bare.Generate(request)])

        async def theirs() -> float:
            before_s = cpu_s(bare_pid)
            tokens = sum(await asyncio.gather(*(read_bare() for _ in range(STREAMS))))
            return (cpu_s(bare_pid) - before_s) / tokens

        ours_s, theirs_s, step_s = await in_turn(3, ours, theirs, partial(ours, 1))
    print(
        f"relay: {ours_s * 1e6:.2f} us of CPU a token, bare gRPC {theirs_s * 1e6:.1f} us: "
        f"{theirs_s / ours_s:.1f} times less (target 10); "
        f"a step of one stream takes {step_s * 1e3:.2f} ms"
    )
    return theirs_s >= 10 * ours_s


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
        bare_server() as (_, bare),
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
    parts = {part.__name__: part for part in (relay, delay, first, pauses)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", nargs="?", choices=list(parts), help="By default, all.")
    chosen = parser.parse_args().part
    met = [uvloop.run(part()) for name, part in parts.items() if chosen in (None, name)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
