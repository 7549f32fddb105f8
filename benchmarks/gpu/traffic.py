"""The requests that a serving job sends, and what it measures as a client sees it."""

import asyncio
import itertools
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from baton.client import AsyncClient, AsyncStream
from baton.v1.scheduler_pb2 import ModelState
from benchmarks.gpu.job import Job

BACKGROUND_PRIORITY = 10
URGENT_REQUESTS = 8
BUSY_SAMPLES = 8
LONG_PROMPTS = 5
RESUME_S = 60


class Traffic(NamedTuple):
    job: Job
    client: AsyncClient
    vocab_size: int
    record: Callable[..., None]

    @property
    def period_s(self) -> float:
        return 0.1 if self.job.is_tiny else 1

    @property
    def endless_tokens(self) -> int:
        """An answer this long outlasts a measurement."""
        return 16384 if self.job.is_tiny else 3584

    def send(self, prompts: list[list[int]], tokens: int, priority: int = 0) -> list[AsyncStream]:
        return [
            self.client.generate(prompt, max_tokens=tokens, ignore_eos=True, priority=priority)
            for prompt in prompts
        ]

    async def ttft_ms(self, prompt_tokens: int, max_tokens: int, delay_s: float = 0) -> float:
        await asyncio.sleep(delay_s)
        prompts = self.job.prompts(self.vocab_size, 1, prompt_tokens)
        began_s = time.perf_counter()
        [stream] = self.send(prompts, max_tokens)
        return ((await arrivals_of(stream, []))[0] - began_s) * 1e3

    async def state(self) -> ModelState:
        (model,) = (await self.client.cluster(1000)).models
        return model

    async def cut_in(self) -> None:
        """Urgent prompts of 1,024 tokens arrive in turn, while background work has every slot."""

        async def urgent_ms() -> list[float]:
            return [await self.ttft_ms(1024, 4) for _ in range(self.job.size(URGENT_REQUESTS))]

        self.record(idle_ms=statistics.median(await urgent_ms()))
        slots = sum(worker.max_sequences for worker in (await self.state()).workers)
        prompts = [
            self.job.prompts(self.vocab_size, 1, 128)[0] for _ in range(slots + slots // 4 + 1)
        ]
        background = self.send(prompts, self.endless_tokens, BACKGROUND_PRIORITY)
        await background[0].read()
        await self._until_full()
        ttfts_ms = await urgent_ms()
        requests = (await self.state()).requests
        self.record(
            urgent_ms=statistics.median(ttfts_ms),
            urgent_worst_ms=max(ttfts_ms),
            overtaken=sum(not request.output_tokens for request in requests),
        )
        victims = {each.request_id: each.output_tokens for each in requests if each.preemptions}
        self.record(preempted=len(victims), resumed=await self._count_resumed(victims))

    async def _until_full(self) -> None:
        """Until answers go on, and yet no further one has begun."""
        begun, tokens = 0, 0
        while True:
            await asyncio.sleep(self.period_s / 2)
            lengths = [request.output_tokens for request in (await self.state()).requests]
            before, begun = begun, sum(length > 1 for length in lengths)
            if begun and begun == before and sum(lengths) > tokens:
                return
            tokens = sum(lengths)

    async def _count_resumed(self, victims: dict[str, int]) -> int:
        """Waits for the first of them. The rest may lack room until other answers end."""
        deadline_s, resumed = time.monotonic() + RESUME_S, 0
        while victims and not resumed and time.monotonic() < deadline_s:
            await asyncio.sleep(self.period_s / 2)
            lengths = {r.request_id: r.output_tokens for r in (await self.state()).requests}
            resumed = sum(lengths.get(name, 0) > tokens for name, tokens in victims.items())
        return resumed

    async def throughput(self) -> None:
        """64 requests of 1,024 tokens in and 128 out. A second token waits for any hand-off."""
        for output_tokens in (2, self.job.output_tokens):  # the first warms up
            prompts = self.job.prompts(self.vocab_size)
            began_s = time.perf_counter()
            streams = self.send(prompts, output_tokens)
            answers = await asyncio.gather(*(arrivals_of(stream, []) for stream in streams))
        self.record(
            tokens_per_s=sum(map(len, answers)) / (time.perf_counter() - began_s),
            second_token_ms=statistics.median(times[1] - times[0] for times in answers) * 1e3,
        )

    async def steady_decode(self) -> None:
        """64 long answers, first alone, and then while a prompt of 8,192 arrives every second.

        The contexts have grown by the second half, which counts against it.
        """
        streams = self.send(self.job.prompts(self.vocab_size), self.endless_tokens)
        await asyncio.gather(*(stream.read() for stream in streams))
        arrivals: list[list[float]] = [[] for _ in streams]
        async with asyncio.TaskGroup() as group:
            readers = list(map(group.create_task, map(arrivals_of, streams, arrivals)))
            await asyncio.sleep(self.period_s)  # until the last prompt is out of the GPU's figure
            alone_s = time.perf_counter()
            await self._sample_busy()
            await another_token(arrivals, self.period_s / 10)
            loaded_s = time.perf_counter()
            delays_s = [index * self.period_s for index in range(self.job.size(LONG_PROMPTS))]
            ttfts_ms = await asyncio.gather(*(self.ttft_ms(8192, 1, s) for s in delays_s))
            if any(reader.done() for reader in readers):
                raise RuntimeError("a decode ended before the measurement did")
            await another_token(arrivals, self.period_s / 10)  # so that a last stall has ended too
            for reader in readers:
                reader.cancel()
        self.record(
            alone_gap_ms=p99_gap_ms(arrivals, alone_s, loaded_s),
            loaded_gap_ms=p99_gap_ms(arrivals, loaded_s, time.perf_counter()),
            long_ttft_ms=statistics.median(ttfts_ms),
        )

    async def _sample_busy(self) -> None:
        """The share of the time in which a kernel ran, where nvidia-smi can tell."""
        percents = []
        for _ in range(BUSY_SAMPLES):
            await asyncio.sleep(self.period_s / 2)
            if self.job.device == "cuda" and shutil.which("nvidia-smi"):
                percents += await asyncio.to_thread(busy_percent)
        if percents:
            self.record(busy_percent=statistics.mean(percents))


def busy_percent() -> list[float]:
    """Empty if the GPU does not say, as with MIG."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", f"--id={gpu}"]
    said = subprocess.run(["nvidia-smi", *query], capture_output=True, text=True).stdout.strip()
    return [float(said)] if said.isdigit() else []


async def arrivals_of(stream: AsyncStream, times_s: list[float]) -> list[float]:
    """Adds the time of each token as it comes."""
    async for piece in stream:
        times_s += [time.perf_counter()] * len(piece.token_ids)
    return times_s


async def another_token(arrivals: list[list[float]], poll_s: float) -> None:
    """Waits until each stream has had one, and so a gap has ended."""
    counts = [max(len(times_s), 1) for times_s in arrivals]
    while any(len(a) <= count for a, count in zip(arrivals, counts, strict=True)):  # noqa: ASYNC110
        await asyncio.sleep(poll_s)


def p99_gap_ms(arrivals: list[list[float]], from_s: float, to_s: float) -> float:
    """Tokens that come in one event share the time since the last event."""
    gaps_s = []
    for times_s in arrivals:
        events = [(at_s, len(list(tokens))) for at_s, tokens in itertools.groupby(times_s)]
        for (before_s, _), (at_s, tokens) in itertools.pairwise(events):
            gaps_s += [(at_s - before_s) / tokens] * tokens * (from_s <= at_s < to_s)
    return float(np.percentile(gaps_s, 99)) * 1e3
