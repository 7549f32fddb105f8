"""Takes one model's requests to its core. Text is tokenized on the way, off the loop.

Each model has its own lanes, so a flood on one leaves the others their share of the CPU.
"""

import logging
from array import array
from concurrent.futures import Future
from functools import partial

from grpc import StatusCode

from baton.text.cache import SegmentCache
from baton.text.lanes import Job, Lanes, Share
from baton.text.prompts import compiles_grammar
from scheduler_svc.core.messages import Feature
from scheduler_svc.server.errors import Refusal, Status
from scheduler_svc.server.requests.checked_grammars import CheckedGrammars
from scheduler_svc.server.requests.hashers import BodyHasher, PromptHasher
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.params import Passthrough, Prompt, RequestParams, prompt_bytes
from scheduler_svc.server.requests.pending import NO_WORKER, TOKENIZING, End, PendingRequests
from scheduler_svc.server.requests.preparation import Prepared, prepare
from scheduler_svc.server.requests.reply import Reply
from scheduler_svc.server.requests.request import ServerRequest

log = logging.getLogger(__name__)

_BROKEN = Status(StatusCode.INTERNAL, "the model's tokenizer failed on this request")


class InputProcessor:
    def __init__(self, model: Model, segments: SegmentCache, end: End) -> None:
        self.pending = PendingRequests(end)
        self._model = model
        self._end = end
        self._segments = segments
        self._lanes = Lanes()
        self._grammars = CheckedGrammars()
        self._jobs: dict[ServerRequest, Job] = {}

    def add(self, request: ServerRequest) -> None:
        """Raises Refusal."""
        model, params, prompt = self._model, request.params, request.prompt
        request.model = model
        if params.grammar:
            params.grammar_checked = self._grammars.knows(params.tenant, params.grammar)
        if isinstance(prompt, Passthrough):
            self._submit_passthrough(request, prompt)
        elif isinstance(prompt, array) and not params.needs_preparing:
            if model.vocabulary:
                model.vocabulary.check(params, prompt)
            self._submit(request, prompt)
        elif model.vocabulary is None:
            self.pending.add(request, model.settings, NO_WORKER)
            request.accept()
        else:
            self.pending.add(request, model.settings, request.pending_reason or TOKENIZING)
            self.tokenize(request)

    def tokenize(self, request: ServerRequest) -> None:
        """Queues a pending request. The model must have its vocabulary."""
        settings, params = self._model.settings, request.params
        weight = settings.tenant(params.tenant).weight
        job = self._jobs[request] = Job(
            partial(self._prepare, params, request.prompt),
            partial(self._on_prepared, request),
            Share(params.tenant, weight, settings.urgency(params.priority)),
            request.estimated_tokens(),
            compiles_grammar(request.prompt, params.grammar),
        )
        self._lanes.add(job)

    def discard(self, request: ServerRequest) -> bool:
        """Whether it was queued to be tokenized, and now is not."""
        job = self._jobs.pop(request, None)
        return job is not None and self._lanes.discard(job)

    def reprioritize(self, request: ServerRequest) -> None:
        if self.discard(request):
            self.tokenize(request)

    async def wait_idle(self, timeout_s: float) -> None:
        await self._lanes.wait_idle(timeout_s)

    def _prepare(self, params: RequestParams, prompt: Prompt) -> Prepared | Status:
        """On a thread."""
        assert self._model.vocabulary is not None
        try:
            return prepare(self._model.vocabulary, params, prompt, self._segments)
        except Refusal as refused:
            return refused.status
        except BaseException as error:  # a panic in the tokenizer's Rust is no Exception
            # Only the type is logged, because the message may quote the prompt.
            log.error("%s while tokenizing request %s", type(error).__name__, params.request_id)
            return _BROKEN

    def _on_prepared(self, request: ServerRequest, outcome: "Future[Prepared | Status]") -> None:
        self._jobs.pop(request, None)
        if request.status is not None:
            return
        self.pending.remove(request)
        if isinstance(result := outcome.result(), Status):
            self._end(request, result)
            return
        request.prompt, request.params.grammar = result.token_ids, result.grammar
        request.parser, request.detokenizer = result.parser, result.detokenizer
        request.late_text = result.late_text
        if result.grammar:
            request.params.needs |= {Feature.GRAMMAR}
            self._grammars.add(request.params.tenant, result.grammar)
        if (status := result.status) is None:
            self._submit(request, result.token_ids)
        else:
            request.prompt_tokens = len(result.token_ids)
            request.accept()
            self._end(request, status)

    def _submit_passthrough(self, request: ServerRequest, prompt: Passthrough) -> None:
        core_request = request.new_core_request(prompt.prompt_tokens)
        unestimated = max(0, prompt_bytes(prompt) // 4 - prompt.prompt_tokens)
        core_request.extra_tokens = unestimated + request.params.extra_tokens()
        core_request.whole, core_request.why_passed = prompt.whole, prompt.reason
        if Feature.EMBEDDINGS not in request.params.needs:
            salt = self._model.salts.for_blocks(self._model.settings, request.params)
            core_request.hash_blocks = BodyHasher(prompt, f"{salt}\n{request.params.adapter}")
        request.reply = Reply(resumable=not core_request.ties)
        if resume := request.params.resume:
            request.reply.token_ids += resume.token_ids
            core_request.output = array("i", [0]) * len(resume.token_ids)
            core_request.weights = resume.weights
        request.submit(core_request)

    def _submit(self, request: ServerRequest, token_ids: "array[int]") -> None:
        params, spans = request.params, request.params.encoder_spans
        salt = self._model.salts.for_blocks(self._model.settings, params)
        core_request = request.new_core_request(len(token_ids))
        core_request.encoder_spans = tuple(range(at, at + size) for at, size, _ in spans)
        core_request.extra_tokens = params.extra_tokens()
        core_request.hash_blocks = hasher = PromptHasher(token_ids, salt, spans)
        if not spans:  # a worker would not know how one marks the prompt's last block
            core_request.hash_answer = hasher.answer
        if resume := params.resume:
            core_request.output, core_request.weights = resume.token_ids, resume.weights
        request.submit(core_request)
