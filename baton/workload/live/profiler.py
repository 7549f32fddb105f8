"""Makes live workers take steps of many shapes, and collects how long those took."""

import asyncio
import contextlib
import math
import secrets
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from baton.client import AsyncClient, AsyncStream
from baton.costs import StepShape
from baton.v1.scheduler_pb2 import ModelState, WorkerState
from baton.workload.live.prompts import Prompts
from baton.workload.rows import TraceRow

Sample = tuple[StepShape, float]  # a step, and its milliseconds

_LONGEST_PROMPT = 16_384
_STEPS_TOGETHER = 12
_PROMPT_REPEATS = 3
_BINS_AN_OCTAVE = 2


class Probe(NamedTuple):
    """Prompts sent together. With an answer of one token, they are sent one after another."""

    sequences: int
    prompt_tokens: int
    answer_tokens: int


def plan(model: ModelState) -> list[list[Probe]]:
    """Sweeps of probes, each of which grows one dimension of a step."""
    room = min(worker.kv_blocks * worker.block_tokens for worker in model.workers)
    slots = min(worker.max_sequences for worker in model.workers)
    longest = min(model.context_tokens, room)

    def decodes(sequences: int, prompt_tokens: int) -> Probe:
        # The first must still be decoding when the last has been prefilled.
        head_start = (sequences - 1) * (prompt_tokens + 32) // 64
        return Probe(sequences, prompt_tokens, 2 * _STEPS_TOGETHER + head_start)

    def fits(probe: Probe) -> bool:
        length = probe.prompt_tokens + probe.answer_tokens
        together = probe.sequences if probe.answer_tokens > 1 else 1
        return length <= longest and together * probe.prompt_tokens <= room / 2

    prompts = _sizes(8, min(_LONGEST_PROMPT, longest // 2), 2)
    sweeps = [
        [Probe(_PROMPT_REPEATS if tokens <= 2048 else 1, tokens, 1) for tokens in prompts],
        [decodes(sequences, 8) for sequences in _sizes(1, slots, 2)],
        [decodes(min(4, slots), tokens) for tokens in _sizes(128, _LONGEST_PROMPT, 4)],
        [decodes(min(32, slots), tokens) for tokens in _sizes(128, 2048, 4)],
    ]
    return [list(filter(fits, sweep)) for sweep in sweeps]


class Profiler:
    def __init__(self, client: AsyncClient, model: ModelState, workers: Sequence[WorkerState]):
        self.samples: set[Sample] = set()  # a set, since each listing repeats most of the last
        self.probes_run = 0
        self._client, self._model, self._workers = client, model, workers
        self._prompts = Prompts(model.vocab_size, secrets.randbits(64))
        self._sent = 0

    async def run(
        self, sweeps: list[list[Probe]], budget_s: float, progress: Callable[[int], None]
    ) -> None:
        """Takes the sweeps in turn, and leaves one once its next probe would take too long."""
        deadline_s = time.monotonic() + budget_s
        turns = deque(deque(sweep) for sweep in sweeps if sweep)
        while turns and (started_s := time.monotonic()) < deadline_s:
            sweep = turns.popleft()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(deadline_s - started_s):
                    await self._run(sweep.popleft())
                self.probes_run += 1
            took_s = time.monotonic() - started_s
            await self._collect()
            progress(self.probes_run)
            if sweep and 4 * took_s < deadline_s - time.monotonic():
                turns.append(sweep)

    async def _run(self, probe: Probe) -> None:
        if probe.answer_tokens == 1:
            for _ in range(probe.sequences):
                await self._start(probe).result()
            return
        async with contextlib.AsyncExitStack() as stack:
            streams = [self._start(probe) for _ in range(probe.sequences)]
            for stream in streams:
                await stack.enter_async_context(stream)
            for stream in streams:
                tokens = 0
                while tokens < _STEPS_TOGETHER and (piece := await stream.read()):
                    tokens += len(piece.token_ids)

    def _next_prompt(self, probe: Probe) -> list[int]:
        self._sent += 1
        return self._prompts.make(self._sent, TraceRow(0, probe.prompt_tokens, 1))

    def _start(self, probe: Probe) -> AsyncStream:
        prompt = self._next_prompt(probe)
        return self._client.generate(
            prompt, model=self._model.name, max_tokens=probe.answer_tokens, ignore_eos=True
        )

    async def _collect(self) -> None:
        for worker in self._workers:
            self.samples.update(
                (StepShape(s.decodes, s.context_tokens, s.chunk_tokens, s.chunk_pairs), ms)
                for s in await self._client.steps(worker.name)
                if (ms := s.duration_ms) > 0
            )


def typical_steps(samples: Iterable[Sample]) -> list[Sample]:
    """The median step of each kind, so that a thousand like decodes count as one chunk does."""
    kinds = defaultdict(list)
    for shape, ms in sorted(samples):
        kind = tuple(round(_BINS_AN_OCTAVE * math.log2(1 + size)) for size in shape)
        kinds[kind].append((ms, shape))
    return [(shape, ms) for ms, shape in map(statistics.median_low, kinds.values())]


async def message_ms(client: AsyncClient) -> float:
    """Half a round trip to the scheduler from here, which stands in for a worker's."""
    times_s = []
    for _ in range(15):
        started_s = time.perf_counter()
        await client.cluster()
        times_s.append(time.perf_counter() - started_s)
    return min(times_s) * 1000 / 2


def _sizes(size: int, largest: int, growth: int) -> Iterator[int]:
    while size < largest:
        yield size
        size *= growth
    yield max(1, largest)
