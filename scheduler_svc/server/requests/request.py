"""The server's side of one request. It is plain data: no task, no message and no span."""

from __future__ import annotations

from asyncio import TimerHandle
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from baton.telemetry.tracing import TraceIds
from baton.v1 import scheduler_pb2
from scheduler_svc.core.reasons import Cause, Wait
from scheduler_svc.core.request import Request
from scheduler_svc.server.errors import Status
from scheduler_svc.server.requests.output_queue import Reply
from scheduler_svc.server.requests.vocabulary import Detokenizer
from scheduler_svc.server.rpc.validation import Prompt, RequestParams

if TYPE_CHECKING:
    from scheduler_svc.server.requests.model import Model
    from scheduler_svc.server.requests.pending import PendingRequests
    from scheduler_svc.server.rpc.responses import Outbox

UNLIMITED = 2**62


@dataclass(slots=True, eq=False, repr=False)
class ServerRequest:
    handle: int
    outbox: Outbox
    trace: TraceIds
    arrival_s: float
    params: RequestParams
    prompt: Prompt = ""  # token ids by the time it reaches the core, and dropped at its end

    # Where it is.
    pending: PendingRequests | None = None
    model: Model | None = None
    pending_reason: str = ""  # why it was last put in a pending
    core_request: Request | None = None
    status: Status | None = None
    deadline_s: float = inf
    timer: TimerHandle | None = None

    # Its answer.
    detokenizer: Detokenizer | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0  # the core may have more, from after a stop string
    texts: list[str] = field(default_factory=list)  # one for each of the last, unsent tokens
    loose_text: str = ""  # goes before those, and belongs to tokens that the client has
    logprobs: dict[int, bytes] | None = None  # of the unsent tokens, by position
    reply: Reply | None = None  # what is unsent of a passthrough's

    # What its client has been told.
    credit: int = UNLIMITED
    accepted: bool = False
    announced: bool = False
    began: bool = False
    plain: bool = False  # it has begun and not ended, and a token is only an id and a text
    held: bool = False

    observed: bool = False  # an engine's own request, whose orders the engine does not enforce

    @property
    def has_unsent(self) -> bool:
        return bool(self.texts or self.reply)

    def new_request(self, prompt_tokens: int) -> Request:
        """Makes the core's side of it."""
        params = self.params
        self.prompt_tokens = prompt_tokens
        self.core_request = Request(
            id=params.request_id,
            prompt_tokens=prompt_tokens,
            arrival_s=self.arrival_s,
            priority=params.priority,
            tenant=params.tenant,
            max_tokens=params.max_tokens,
            ignore_eos=params.ignore_eos and not params.stop and not params.stop_token_ids,
            ttft_slo_ms=params.ttft_slo_ms,
            tpot_slo_ms=params.tpot_slo_ms,
            needs=params.needs,
            adapter=params.adapter,
            resumed=params.resume is not None,
            payload=self,
            tag=self.trace,
        )
        return self.core_request

    def why_waiting(self) -> str:
        """In words, or empty if it does not wait."""
        if self.pending is not None:
            return self.pending_reason
        if self.held:
            return str(Wait(Cause.READER))
        wait = (
            self.model.core.why_waiting(self.core_request)
            if self.model and self.core_request
            else None
        )
        return str(wait or "")

    def usage(self) -> scheduler_pb2.Usage:
        core_request = self.core_request
        return scheduler_pb2.Usage(
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            cached_tokens=core_request.cached_tokens if core_request else 0,
            preemptions=core_request.preemptions if core_request else 0,
        )
