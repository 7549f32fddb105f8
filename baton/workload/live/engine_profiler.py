"""Times an attached engine's steps from outside, since it reports none.

A prompt that runs alone is taken as one step, and the gap between an answer's tokens as another.
"""

import asyncio
import math
import time
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from grpc import StatusCode

from baton.client import BatonError
from baton.costs import StepShape
from baton.profile import Overheads
from baton.v1 import common_pb2
from baton.v1.scheduler_pb2 import ModelState, WorkerState
from baton.workload.live.client import CountingClient
from baton.workload.live.overheads import FIRST_TOKEN_MESSAGES
from baton.workload.live.profiler import Probe, Profiler

# Tokens arrive in reports that are some steps apart, so an answer must span several of those.
_EXTRA_TOKENS = 48


class _Mark(NamedTuple):
    at_s: float
    tokens: int  # in the answer by then


async def reports_steps(client: CountingClient, model: ModelState) -> bool:
    """Runs a request, after which one of Baton's own workers would list a step."""
    await client.generate([0], model=model.name, max_tokens=2, ignore_eos=True).result()
    return any([await client.steps(worker.name) for worker in model.workers])


class EngineProfiler(Profiler):
    def __init__(self, client: CountingClient, model: ModelState, workers: Sequence[WorkerState]):
        super().__init__(client, model, workers)
        self._counting = client
        self._decoders = sum(each.role != common_pb2.ROLE_PREFILL for each in workers)

    def take_overheads(self, message_ms: float) -> Overheads:
        """Takes out of the prompts' times what the quickest waited beyond a decode step."""
        prefills = {(shape, ms) for shape, ms in self.samples if shape.chunk_tokens}
        decodes = self.samples - prefills
        if not (prefills and decodes):
            return Overheads()
        extra_ms = max(0.0, min(ms for _, ms in prefills) - min(ms for _, ms in decodes))
        self.samples = decodes | {(shape, ms - extra_ms) for shape, ms in prefills}
        return Overheads(request_ms=max(0.0, extra_ms - FIRST_TOKEN_MESSAGES * message_ms))

    async def _run(self, probe: Probe) -> None:
        if probe.answer_tokens > 1:
            await self._time_decodes(probe)
            return
        for _ in range(probe.sequences):
            sent, *first = await self._answer(probe)
            shape = StepShape().with_chunk(0, probe.prompt_tokens)
            self.samples.update((shape, (mark.at_s - sent.at_s) * 1000) for mark in first)

    async def _time_decodes(self, probe: Probe) -> None:
        """Only the time in which all of the answers were being written counts."""
        room = min(each.kv_blocks * each.block_tokens for each in self._workers) // probe.sequences
        most = min(self._model.context_tokens, room) - probe.prompt_tokens
        if most < 2:
            return
        probe = probe._replace(answer_tokens=min(probe.answer_tokens + _EXTRA_TOKENS, most))
        answers = await asyncio.gather(*(self._answer(probe) for _ in range(probe.sequences)))
        if min(map(len, answers)) < 2:
            return
        start_s = max(marks[1].at_s for marks in answers)
        end_s = min(marks[-1].at_s for marks in answers)
        spans = [[mark for mark in marks if start_s <= mark.at_s <= end_s] for marks in answers]
        if probe.sequences == 1 and len(spans[0]) == 1:  # all of it came in one report
            spans = answers
        if gaps_ms := [_gap_ms(span[0], span[-1]) for span in spans if len(span) > 1]:
            decodes = math.ceil(probe.sequences / self._decoders)
            length = probe.prompt_tokens + probe.answer_tokens // 2
            self.samples.add((StepShape(decodes, decodes * length), median(gaps_ms)))

    async def _answer(self, probe: Probe) -> list[_Mark]:
        """When it was sent, and each time that its answer grew."""
        prompt = self._next_prompt(probe)
        marks = [_Mark(time.perf_counter(), 0)]

        def on_progress(tokens: int) -> None:
            if tokens > marks[-1].tokens:
                marks.append(_Mark(time.perf_counter(), tokens))

        try:
            await self._counting.count(
                prompt,
                on_progress,
                model=self._model.name,
                max_tokens=probe.answer_tokens,
                ignore_eos=True,
            )
        except BatonError as error:
            # llama-server fails an answer that is not UTF-8, as one to a random prompt may be.
            if error.code is not StatusCode.INTERNAL:
                raise
        return marks

    async def _collect(self) -> None:
        """Each probe has added its own samples."""


def _gap_ms(first: _Mark, last: _Mark) -> float:
    return (last.at_s - first.at_s) * 1000 / (last.tokens - first.tokens)
