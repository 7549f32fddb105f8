"""Tokenizes one model's requests off the loop, the most urgent first and tenants in turn.

Each model has lanes of its own, and each lane runs one thread at a time. So a flood on one model
leaves the others their share of the CPU, and a short prompt never waits behind a huge one.
"""

import asyncio
import logging
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

from grpc import StatusCode

from scheduler_svc.server.errors import Ending, Refusal
from scheduler_svc.server.job import Job
from scheduler_svc.server.lobby import weight_tokens
from scheduler_svc.server.threads import off_loop
from scheduler_svc.server.turns import Turns
from scheduler_svc.server.validation import Ask, Prompt
from scheduler_svc.server.vocabulary import Prepared, Vocabulary, prepare

log = logging.getLogger(__name__)

Result = Prepared | Ending

_LANE_TOKENS = (2_048, 32_768)  # the longest prompts of each lane but the last
_BATCH_TOKENS = 4_096
_BATCH_JOBS = 32

_BROKEN = Ending(StatusCode.INTERNAL, "the model's tokenizer failed on this request")


class Tokenizing:
    def __init__(self, vocabulary: Vocabulary, done: Callable[[Job, Result], None]) -> None:
        self.vocabulary = vocabulary
        self._done = done
        self._lanes = [Turns() for _ in range(len(_LANE_TOKENS) + 1)]
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def add(self, job: Job, urgency: int) -> None:
        lane = bisect_left(_LANE_TOKENS, weight_tokens(job))
        self._lanes[lane].add(job, urgency)
        if lane not in self._tasks:
            self._tasks[lane] = asyncio.create_task(self._run(lane))

    def refile(self, job: Job, urgency: int) -> None:
        """Follows a change of priority."""
        for lane in self._lanes:
            if job in lane:
                lane.remove(job)
                lane.add(job, urgency)

    async def settle(self, timeout_s: float) -> None:
        """Waits for the lanes that are busy now to run dry."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()), timeout=timeout_s)

    async def _run(self, lane: int) -> None:
        try:
            while jobs := _next_batch(self._lanes[lane]):
                inputs = [(job.ask, job.prompt) for job in jobs]
                results = await off_loop(partial(_prepare_all, self.vocabulary, inputs))
                for job, result in zip(jobs, results, strict=True):
                    if job.ending is None:
                        self._done(job, result)
        finally:
            del self._tasks[lane]


def _next_batch(lane: Turns) -> list[Job]:
    jobs: list[Job] = []
    tokens = 0
    while lane and tokens < _BATCH_TOKENS and len(jobs) < _BATCH_JOBS:
        job = lane.pop()
        if job.ending is None:
            jobs.append(job)
            tokens += weight_tokens(job)
    return jobs


def _prepare_all(vocabulary: Vocabulary, inputs: list[tuple[Ask, Prompt]]) -> list[Result]:
    results: list[Result] = []
    for ask, prompt in inputs:
        try:
            results.append(prepare(vocabulary, ask, prompt))
        except Refusal as refused:
            results.append(refused.ending)
        except BaseException as error:  # a panic in the tokenizer's Rust is no Exception
            # Only the type is logged, because the message may quote the prompt.
            log.error("%s while tokenizing request %s", type(error).__name__, ask.request_id)
            results.append(_BROKEN)
    return results
