"""Takes one model's requests to its core. Text is tokenized on the way, off the loop.

Prompts are sorted into lanes by length, and each lane runs one thread at a time. So a flood on one
model leaves the others their share of the CPU, and a short prompt never waits behind a huge one.
"""

import asyncio
import logging
from array import array
from bisect import bisect_left
from functools import partial

from grpc import StatusCode

from baton.hashing import block_hashes
from scheduler_svc.server.errors import Refusal, Status
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.params import Passthrough, Prompt, RequestParams, prompt_bytes
from scheduler_svc.server.requests.pending import NO_WORKER, TOKENIZING, End, PendingRequests
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.requests.tokenizer_queue import TokenizerQueue
from scheduler_svc.server.requests.vocabulary import Prepared, Vocabulary, prepare
from scheduler_svc.server.threads import off_loop

log = logging.getLogger(__name__)

_LANE_TOKENS = (2_048, 32_768)  # the longest prompts of each lane but the last
_BATCH_TOKENS = 4_096
_BATCH_REQUESTS = 32

_BROKEN = Status(StatusCode.INTERNAL, "the model's tokenizer failed on this request")


class InputProcessor:
    def __init__(self, model: Model, cache_secret: str, end: End) -> None:
        self.pending = PendingRequests(end)
        self._model = model
        self._cache_secret = cache_secret
        self._end = end
        self._lanes = [TokenizerQueue() for _ in range(len(_LANE_TOKENS) + 1)]
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def add(self, request: ServerRequest) -> None:
        """Raises Refusal."""
        model, prompt, resume = self._model, request.prompt, request.params.resume
        request.model = model
        if isinstance(prompt, Passthrough):
            core_request = request.new_core_request(prompt.prompt_tokens)
            core_request.extra_tokens = max(0, prompt_bytes(prompt) // 4 - prompt.prompt_tokens)
            request.submit(core_request)
        elif isinstance(prompt, array) and not (resume and resume.token_ids):
            if model.vocabulary:
                model.vocabulary.check(request.params, prompt)
            self._submit(request, prompt)
        elif model.vocabulary is None:
            self.pending.add(request, model.settings, NO_WORKER)
            request.accept()
        else:
            self.pending.add(request, model.settings, request.pending_reason or TOKENIZING)
            self.tokenize(request)

    def tokenize(self, request: ServerRequest) -> None:
        """Queues a pending request. The model must have its vocabulary."""
        lane = bisect_left(_LANE_TOKENS, request.estimated_tokens())
        self._lanes[lane].add(request, self._model.settings.urgency(request.params.priority))
        if lane not in self._tasks:
            self._tasks[lane] = asyncio.create_task(self._run(lane))

    def reprioritize(self, request: ServerRequest) -> None:
        if any(lane.discard(request) for lane in self._lanes):
            self.tokenize(request)

    async def wait_idle(self, timeout_s: float) -> None:
        """Waits for the lanes that are busy now to be empty."""
        if self._tasks:
            await asyncio.wait(list(self._tasks.values()), timeout=timeout_s)

    async def _run(self, lane: int) -> None:
        try:
            while requests := _next_batch(self._lanes[lane]):
                assert self._model.vocabulary is not None
                inputs = [(request.params, request.prompt) for request in requests]
                results = await off_loop(partial(_prepare_all, self._model.vocabulary, inputs))
                for request, result in zip(requests, results, strict=True):
                    if request.status is None:
                        self._on_prepared(request, result)
        finally:
            del self._tasks[lane]

    def _on_prepared(self, request: ServerRequest, result: Prepared | Status) -> None:
        self.pending.remove(request)
        if isinstance(result, Status):
            self._end(request, result)
            return
        request.prompt, request.detokenizer, request.late_text, status = result
        if status is None:
            self._submit(request, result.token_ids)
        else:
            request.prompt_tokens = len(result.token_ids)
            request.accept()
            self._end(request, status)

    def _submit(self, request: ServerRequest, token_ids: "array[int]") -> None:
        params, spans = request.params, request.params.encoder_spans
        salt = self._cache_secret + self._model.settings.cache_salt(params.tenant)
        core_request = request.new_core_request(len(token_ids))
        core_request.encoder_spans = tuple(range(at, at + size) for at, size, _ in spans)
        core_request.extra_tokens = params.extra_tokens()
        core_request.hash_blocks = partial(block_hashes, token_ids, salt=salt, encoder_spans=spans)
        if resume := params.resume:
            core_request.output, core_request.weights = resume.token_ids, resume.weights
        request.submit(core_request)


def _next_batch(lane: TokenizerQueue) -> list[ServerRequest]:
    requests: list[ServerRequest] = []
    tokens = 0
    while lane and tokens < _BATCH_TOKENS and len(requests) < _BATCH_REQUESTS:
        request = lane.pop()
        if request.status is None:
            requests.append(request)
            tokens += request.estimated_tokens()
    return requests


def _prepare_all(
    vocabulary: Vocabulary, inputs: list[tuple[RequestParams, Prompt]]
) -> list[Prepared | Status]:
    results: list[Prepared | Status] = []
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
