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

from scheduler_svc.server.errors import Refusal, Status
from scheduler_svc.server.requests.fair_queue import FairQueue
from scheduler_svc.server.requests.pending import weight_tokens
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.requests.vocabulary import Prepared, Vocabulary, prepare
from scheduler_svc.server.rpc.validation import Prompt, RequestParams
from scheduler_svc.server.threads import off_loop

log = logging.getLogger(__name__)

Result = Prepared | Status

_LANE_TOKENS = (2_048, 32_768)  # the longest prompts of each lane but the last
_BATCH_TOKENS = 4_096
_BATCH_REQUESTS = 32

_BROKEN = Status(StatusCode.INTERNAL, "the model's tokenizer failed on this request")


class TokenizerPool:
    def __init__(
        self, vocabulary: Vocabulary, done: Callable[[ServerRequest, Result], None]
    ) -> None:
        self.vocabulary = vocabulary
        self._done = done
        self._lanes = [FairQueue() for _ in range(len(_LANE_TOKENS) + 1)]
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def add(self, request: ServerRequest, urgency: int) -> None:
        lane = bisect_left(_LANE_TOKENS, weight_tokens(request))
        self._lanes[lane].add(request, urgency)
        if lane not in self._tasks:
            self._tasks[lane] = asyncio.create_task(self._run(lane))

    def refile(self, request: ServerRequest, urgency: int) -> None:
        """Follows a change of priority."""
        for lane in self._lanes:
            if request in lane:
                lane.remove(request)
                lane.add(request, urgency)

    async def settle(self, timeout_s: float) -> None:
        """Waits for the lanes that are busy now to run dry."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()), timeout=timeout_s)

    async def _run(self, lane: int) -> None:
        try:
            while requests := _next_batch(self._lanes[lane]):
                inputs = [(request.params, request.prompt) for request in requests]
                results = await off_loop(partial(_prepare_all, self.vocabulary, inputs))
                for request, result in zip(requests, results, strict=True):
                    if request.status is None:
                        self._done(request, result)
        finally:
            del self._tasks[lane]


def _next_batch(lane: FairQueue) -> list[ServerRequest]:
    requests: list[ServerRequest] = []
    tokens = 0
    while lane and tokens < _BATCH_TOKENS and len(requests) < _BATCH_REQUESTS:
        request = lane.pop()
        if request.status is None:
            requests.append(request)
            tokens += weight_tokens(request)
    return requests


def _prepare_all(
    vocabulary: Vocabulary, inputs: list[tuple[RequestParams, Prompt]]
) -> list[Result]:
    results: list[Result] = []
    for params, prompt in inputs:
        try:
            results.append(prepare(vocabulary, params, prompt))
        except Refusal as refused:
            results.append(refused.status)
        except BaseException as error:  # a panic in the tokenizer's Rust is no Exception
            # Only the type is logged, because the message may quote the prompt.
            log.error("%s while tokenizing request %s", type(error).__name__, params.request_id)
            results.append(_BROKEN)
    return results
