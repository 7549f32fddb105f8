"""Decides what each request is charged. docs/usage.md has the rules."""

import time
from array import array
from collections import deque

from scheduler_svc.server import limits
from scheduler_svc.server.requests.params import Passthrough
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.usage.identity import Identity, identify, low_bytes
from scheduler_svc.server.usage.log import Part, UsageLog

#: A call's latest complete answers, by handle. Their ends may not have reached its client.
RecentAnswers = dict[int, Part]

_NO_TOKENS = array("i")


class Meter:
    def __init__(self) -> None:
        self.log = UsageLog()
        self.uncharged: dict[ServerRequest, Identity] = {}  # ended, with some still to be sent
        self._recent: deque[tuple[RecentAnswers, int, Part]] = deque()  # of all calls
        self._recent_bytes = 0

    def ended(self, request: ServerRequest) -> None:
        """Call it while the request still has its prompt."""
        params, prompt = request.params, request.prompt
        if not (_has_answer(request) and isinstance(prompt, array | Passthrough)):
            return
        identity = self.uncharged[request] = identify(params, _model_name(request), prompt)
        if request.core_request and not request.hides_cached:
            request.cached_tokens = min(request.core_request.cached_tokens, request.prompt_tokens)
        # A resume finds its own prompt in the cache, which must not make that cheaper.
        if (params.resume or params.batch_id) and (before := self.log.find_open(identity)):
            request.cached_tokens = min(request.cached_tokens, before.cached_tokens)

    def charge(self, request: ServerRequest, recent: RecentAnswers | None = None) -> None:
        """Nothing more of it will be sent. `recent` is its call's, if its end is being sent."""
        if (identity := self.uncharged.pop(request, None)) is None:
            return
        if (part := _part(request, identity, end_is_sent=recent is not None)) is None:
            return
        self.log.count(request.params.tenant, _model_name(request), part, time.time())
        if not part.complete or part.resumed_tokens is not None or part.choice is not None:
            self.log.list_part(part)
        if recent is not None and part.complete and not part.in_doubt:
            self._remember(recent, request.handle, part)

    def doubt(self, recent: RecentAnswers, handle: int) -> None:
        """The client may have missed that answer's end, and so may resume it."""
        if part := recent.pop(handle, None):
            part.in_doubt = True
            self.log.list_part(part)

    def _remember(self, recent: RecentAnswers, handle: int, part: Part) -> None:
        recent[handle] = part
        self._recent.append((recent, handle, part))
        self._recent_bytes += part.size_bytes
        while self._recent_bytes > limits.MAX_RECENT_ANSWERS_BYTES:
            recent, handle, oldest = self._recent.popleft()
            self._recent_bytes -= oldest.size_bytes
            if recent.get(handle) is oldest:
                del recent[handle]


def _has_answer(request: ServerRequest) -> bool:
    has_output = request.began or request.has_unsent or (request.reply is not None)
    is_success = request.status is not None and bool(request.status.finish_reason)
    return request.model is not None and (has_output or is_success)


def _model_name(request: ServerRequest) -> str:
    assert request.model is not None
    return request.params.adapter or request.model.name


def _part(request: ServerRequest, identity: Identity, *, end_is_sent: bool) -> Part | None:
    """None: it is free, since its client got no part of an answer."""
    params, reply = request.params, request.reply
    complete = end_is_sent and request.status is not None and bool(request.status.finish_reason)
    resumed = params.resume.token_ids if params.resume else _NO_TOKENS
    if reply is not None:
        token_ids, is_free = reply.token_ids, not 200 <= reply.sent_status < 300
    else:
        token_ids = request.core_request.output if request.core_request else resumed
        is_free = not (complete or request.began)
    if is_free:
        return None
    sent = request.output_tokens - len(request.texts) + request.disowned_tokens
    return Part(
        identity,
        request.prompt_tokens,
        request.cached_tokens,
        sent,
        low_bytes(token_ids, sent),
        resumed_tokens=request.resumed_tokens if params.resume or params.batch_id else None,
        choice=params.choice.number if params.choice else None,
        complete=complete,
        # Its gateway may die before it has stored the result.
        in_doubt=complete and bool(params.batch_id),
    )
