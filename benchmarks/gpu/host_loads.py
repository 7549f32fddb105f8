"""The job that loads prefixes from a real worker's host memory, alone and beside its decodes.

It plays the scheduler, so that loads follow each other with no gap. Six long prompts take turns on
a device that has room for four at most, so each load evicts an earlier one.
"""

import asyncio
import contextlib
import itertools
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator

import torch

from baton.v1 import worker_pb2 as pb
from benchmarks.gpu.job import Job
from benchmarks.gpu.plain.model import Bench
from benchmarks.gpu.step_times import BLOCK_TOKENS, new_bench
from tests.support.cluster import Part, as_flags, wait_until
from tests.support.fakes import worker_script as script

_PROMPTS, _LOADS_AT_ONCE = 6, 2
_PROMPT_TOKENS, _PHASE_STEPS, _LOADS_ALONE = 16_384, 128, 24
_PATIENCE_S = 3600  # the job's own limit comes first


def measure(job: Job) -> None:
    bench = new_bench(job)
    job.record(link_gb_s=link_gb_s(bench))
    asyncio.run(_measure(job, bench))


def link_gb_s(bench: Bench) -> float:
    """One large copy from pinned memory."""
    target = bench.noise(2**29 // bench.shrink**2)
    source = torch.empty(target.shape, dtype=target.dtype, pin_memory=target.is_cuda).copy_(target)
    return source.nbytes / bench.median_ms(lambda: target.copy_(source, non_blocking=True)) / 1e6


class Driver:
    def __init__(self, job: Job, vocab_size: int) -> None:
        self._steps = max(job.size(_PHASE_STEPS), 2)
        self._decoding = dict(enumerate(job.prompts(vocab_size), 1))
        self._prompts = [job.prompts(vocab_size, 1, _PROMPT_TOKENS)[0] for _ in range(_PROMPTS)]
        # Hashed once, and not between two loads.
        self._turns = itertools.cycle([script.place(0, prompt, 1) for prompt in self._prompts])
        self._ids = itertools.count(len(self._decoding) + 1)
        self._answer_tokens = 4 * self._steps + 2
        self.prompt_tokens = len(self._prompts[0])

    @property
    def kv_tokens(self) -> int:
        lengths = [len(prompt) + self._answer_tokens for prompt in self._decoding.values()]
        lengths += [self.prompt_tokens + 1] * _LOADS_AT_ONCE
        return sum(length + -length % BLOCK_TOKENS for length in lengths)

    async def prepare(self, worker: script.Attached) -> None:
        self._worker = worker
        for attempt, prompt in self._decoding.items():
            await self._prefill(attempt, prompt, self._answer_tokens)
        for prompt in self._prompts:
            await self._prefill(attempt := next(self._ids), prompt, 1)
            hashes = script.block_hashes(prompt)
            worker.order(script.copy(attempt, hashes, pb.TIER_HOST))
            if (await worker.copied(attempt))[0] < len(hashes):
                raise RuntimeError(f"a save stopped short: {worker.copies[attempt]}")

    async def step_ms(self) -> float:
        worker, began_s = self._worker, time.perf_counter()
        tokens = len(worker.tokens[1]) + self._steps
        positions = [len(prompt) + tokens - 1 for prompt in self._decoding.values()]
        worker.order(pb.Order(grants=pb.Grants(attempts=self._decoding, positions=positions)))
        await worker.until(lambda: len(worker.tokens[1]) == tokens)
        return (time.perf_counter() - began_s) * 1000 / self._steps

    async def load_gb_s(self, goes_on: Callable[[int], bool]) -> float:
        """Starts loads for as long as `goes_on`, which is told how many there have been."""
        worker, began_s, blocks = self._worker, time.perf_counter(), 0
        loading = deque(self._load() for _ in range(_LOADS_AT_ONCE))
        for count in itertools.count(_LOADS_AT_ONCE):
            if not loading:
                break
            blocks += (await worker.copied(attempt := loading.popleft()))[1]
            if error := worker.copies[attempt].error:
                raise RuntimeError(f"a load failed: {error}")
            worker.order(pb.Order(release=attempt))
            if goes_on(count):
                loading.append(self._load())
        size_bytes = blocks * BLOCK_TOKENS * worker.hello.model.kv_bytes_per_token
        return size_bytes / (time.perf_counter() - began_s) / 1e9

    def _load(self) -> int:
        order = next(self._turns)
        order.place.attempt = attempt = next(self._ids)
        self._worker.order(order, script.copy(attempt, order.place.block_hashes, pb.TIER_DEVICE))
        return attempt

    async def _prefill(self, attempt: int, prompt: list[int], max_tokens: int) -> None:
        self._worker.order(script.place(attempt, prompt, max_tokens))
        size = self._worker.hello.budgets.batch_tokens
        for start in range(0, len(prompt), size):
            await self._worker.run_batch((attempt, start, min(start + size, len(prompt))))


async def _measure(job: Job, bench: Bench) -> None:
    shape, driver = bench.shape, Driver(job, bench.shape.vocab)
    token_bytes = 2 * shape.layers * shape.kv_heads * shape.head_dim * bench.dtype.itemsize
    cache_gib = _PROMPTS * driver.prompt_tokens * token_bytes / 2**30
    async with script.ScriptedScheduler() as scheduler:
        scheduler.report_steps = 8
        sizes = {"kv_tokens": driver.kv_tokens, "host_cache_gib": cache_gib, "host_swap_gib": 0}
        with _worker(job, scheduler=scheduler.address, **sizes) as process:
            await _wait_for_log(process, "joined the scheduler")
            if job.device == "cuda":
                await _wait_for_log(process, "pinned")
            await driver.prepare(await scheduler.joined(process.name))
            await _time(job, driver)


async def _time(job: Job, driver: Driver) -> None:
    await driver.step_ms()
    await driver.load_gb_s(lambda count: count < _PROMPTS)
    job.record(load_gb_s=await driver.load_gb_s(lambda count: count < _LOADS_ALONE))
    before_ms = await driver.step_ms()
    beside = asyncio.create_task(driver.step_ms())
    job.record(beside_gb_s=await driver.load_gb_s(lambda _: not beside.done()))
    # Contexts grow, so the decodes alone are timed before and after.
    job.record(beside_ms=await beside, alone_ms=(before_ms + await driver.step_ms()) / 2)


@contextlib.contextmanager
def _worker(job: Job, **settings: object) -> Iterator[Part]:
    flags = as_flags(
        name="worker", mixed=True, exit_with_stdin=True, **job.model_settings(), **settings
    )
    with tempfile.TemporaryDirectory() as folder:
        process = Part("worker", ["decode", *flags], folder)
        try:
            yield process
        finally:
            process.kill()
            print(process.log(), end="")


async def _wait_for_log(process: Part, words: str) -> None:
    def has_logged() -> bool:
        if process.process.poll() is not None:
            raise RuntimeError(f"the worker exited with status {process.process.returncode}")
        return words in process.log()

    await asyncio.to_thread(wait_until, has_logged, words, _PATIENCE_S)
