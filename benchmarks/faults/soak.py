"""Watches a scheduler's memory while requests end in every way that they can.

Requests come in waves, each on a connection of its own, with ever new ids, tenants and priorities.
They finish, are cancelled, time out, are refused or lose their connection, and workers are killed
under them. It exits with 1 if memory grows by more than 5% over the last 70% of the run.
"""

import argparse
import asyncio
import random
import sys
import tempfile
import time
from collections import Counter

import grpc
import psutil

from baton.net.channels import open_channel
from baton.v1 import scheduler_pb2, scheduler_pb2_grpc
from tests.support.cluster import Cluster

WAVE_REQUESTS = 500
MAX_WAITING_REQUESTS = 100  # so that some of each wave find the queue full
WAVES_PER_HANG_UP = 10
SAMPLES = 10
WARM_SAMPLES = 3
MOST_GROWTH = 0.05

FATES = {
    "finish": 35,
    "finish from text": 5,
    "resume": 5,
    "cancel when accepted": 15,
    "cancel when begun": 5,
    "time out": 20,
    "malformed": 5,
    "too long": 5,
    "unknown model": 5,
}
CODES = {code.value[0]: code.name for code in grpc.StatusCode}


def add_start(
    message: scheduler_pb2.GenerateManyRequest, serial: int, fate: str, rng: random.Random
) -> None:
    start = message.starts.add(handle=serial)
    request, sampling = start.request, start.request.sampling
    request.request_id = f"request-{serial}"
    request.tenant = f"tenant-{serial // 100 + rng.randrange(4)}"
    request.priority = serial // 1000 + rng.randrange(3)
    sampling.max_tokens, sampling.ignore_eos = rng.randint(1, 3), True
    prompt = rng.randbytes(rng.choice([4, 4, 4, 20]))  # the longer one has a block to cache
    if fate == "finish from text":
        request.prompt = prompt.hex()
        sampling.stop.append(f"stop {serial}")
    else:
        request.prompt_token_ids.extend(prompt)
    match fate:
        case "resume":
            request.resume.token_ids.append(1)
        case "cancel when accepted" | "cancel when begun":
            sampling.max_tokens = 100
        case "time out":
            sampling.max_tokens, start.timeout_ms = 100, rng.uniform(1, 100)
        case "malformed":
            sampling.temperature = -1
        case "too long":
            sampling.max_tokens = 10**6
        case "unknown model":
            request.model = f"model-{serial}"


class Soak:
    def __init__(self, cluster: Cluster, seed: int) -> None:
        self.ends: Counter[str] = Counter()
        self.kills = 0
        self._cluster, self._rng = cluster, random.Random(seed)

    async def wave(self, index: int, kill: bool) -> None:
        serials = range(index * WAVE_REQUESTS, (index + 1) * WAVE_REQUESTS)
        drawn = self._rng.choices(list(FATES), list(FATES.values()), k=WAVE_REQUESTS)
        fates = dict(zip(serials, drawn, strict=True))
        starts = scheduler_pb2.GenerateManyRequest()
        for serial, fate in fates.items():
            add_start(starts, serial, fate, self._rng)
        hang_up = index % WAVES_PER_HANG_UP == 1
        address = self._cluster.address
        async with open_channel(address) as channel:
            call = scheduler_pb2_grpc.SchedulerServiceStub(channel).GenerateMany(timeout=300)
            await call.write(starts)
            async for response in call:
                if cancels := self._take(response, fates):
                    await call.write(scheduler_pb2.GenerateManyRequest(cancels=cancels))
                if kill and response.began:
                    self._kill_worker()
                    kill = False
                if not fates or (hang_up and len(fates) < WAVE_REQUESTS // 2):
                    break
        self.ends["connection closed"] += len(fates)

    def _take(
        self, response: scheduler_pb2.GenerateManyResponse, fates: dict[int, str]
    ) -> list[int]:
        """Counts the ends, and returns the requests to cancel."""
        cancels = [a.handle for a in response.accepted if fates[a.handle] == "cancel when accepted"]
        cancels += [b.handle for b in response.began if fates[b.handle] == "cancel when begun"]
        for ended in response.ended:
            del fates[ended.handle]
            self.ends[CODES[ended.code]] += 1
        return cancels

    def _kill_worker(self) -> None:
        """It comes back under a new name, as a pod would."""
        name = next(iter(self._cluster.workers))
        self._cluster.workers.pop(name).kill()
        self.kills += 1
        role = name.partition("-")[0]
        add_worker(self._cluster, role, f"{role}-{self.kills}")


def add_worker(cluster: Cluster, role: str, name: str) -> None:
    cluster.add(role, name, toy_step_ms=20, kv_tokens=32_768, max_sequences=64)


async def run(cluster: Cluster, requests: int, kills: int, seed: int) -> bool:
    soak, scheduler = Soak(cluster, seed), psutil.Process(cluster.scheduler.process.pid)
    waves, began_s, sizes = -(-requests // WAVE_REQUESTS), time.monotonic(), []
    for index in range(waves):
        await soak.wave(index, kill=soak.kills < (index + 1) * kills // waves)
        if len(sizes) < (index + 1) * SAMPLES // waves:
            sizes.append(scheduler.memory_info().rss)
            progress = (
                f"{(index + 1) * WAVE_REQUESTS:9} requests {time.monotonic() - began_s:6.0f} s"
            )
            print(f"{progress} {sizes[-1] / 1e6:7.1f} MB", flush=True)
    await asyncio.to_thread(cluster.wait_ready)
    await asyncio.to_thread(cluster.wait_idle)

    for end, count in soak.ends.most_common():
        print(f"{count:9} {end}")
    growth = sizes[-1] / sizes[WARM_SAMPLES - 1] - 1
    cpu_us = sum(scheduler.cpu_times()[:2]) / soak.ends.total() * 1e6
    print(f"{soak.kills} workers killed, {cpu_us:.0f} µs of scheduler CPU a request")
    print(f"memory grew by {growth:.1%} over the last 70% of the run")
    return growth <= MOST_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.requests < SAMPLES * WAVE_REQUESTS:
        parser.error(f"--requests must be at least {SAMPLES * WAVE_REQUESTS}")
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(folder, max_waiting_requests=MAX_WAITING_REQUESTS) as cluster,
    ):
        for role in ("prefill", "decode"):
            add_worker(cluster, role, f"{role}-0")
        cluster.wait_ready()
        flat = asyncio.run(run(cluster, arguments.requests, arguments.kills, arguments.seed))
    return int(not flat)


if __name__ == "__main__":
    sys.exit(main())
