"""The server's side of one request. It is plain data: no task, no message and no span."""

from __future__ import annotations

from asyncio import TimerHandle
from dataclasses import dataclass, field
from math import inf
from typing import TYPE_CHECKING

from baton.tracing import TraceIds
from baton.v1 import scheduler_pb2
from scheduler_svc.core.reasons import Cause, Wait
from scheduler_svc.core.request import Request
from scheduler_svc.server.errors import Ending
from scheduler_svc.server.reply import Reply
from scheduler_svc.server.validation import Ask, Prompt
from scheduler_svc.server.vocabulary import Voice

if TYPE_CHECKING:
    from scheduler_svc.server.lobby import Lobby
    from scheduler_svc.server.model import Model
    from scheduler_svc.server.outbox import Outbox

UNLIMITED = 2**62


@dataclass(slots=True, eq=False, repr=False)
class Job:
    handle: int
    outbox: Outbox
    trace: TraceIds
    arrival_s: float
    ask: Ask
    prompt: Prompt = ""  # token ids by the time it reaches the core, and dropped at its end

    # Where it is.
    lobby: Lobby | None = None
    model: Model | None = None
    lobby_wait: str = ""  # why it was last put in a lobby
    request: Request | None = None
    ending: Ending | None = None
    deadline_s: float = inf
    timer: TimerHandle | None = None

    # Its answer.
    voice: Voice | None = None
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
        ask = self.ask
        self.prompt_tokens = prompt_tokens
        self.request = Request(
            id=ask.request_id,
            prompt_tokens=prompt_tokens,
            arrival_s=self.arrival_s,
            priority=ask.priority,
            tenant=ask.tenant,
            max_tokens=ask.max_tokens,
            ignore_eos=ask.ignore_eos and not ask.stop and not ask.stop_token_ids,
            ttft_slo_ms=ask.ttft_slo_ms,
            tpot_slo_ms=ask.tpot_slo_ms,
            needs=ask.needs,
            adapter=ask.adapter,
            resumed=ask.resume is not None,
            payload=self,
            tag=self.trace,
        )
        return self.request

    def why_waiting(self) -> str:
        """In words, or empty if it does not wait."""
        if self.lobby is not None:
            return self.lobby_wait
        if self.held:
            return str(Wait(Cause.READER))
        wait = self.model.core.why_waiting(self.request) if self.model and self.request else None
        return str(wait or "")

    def usage(self) -> scheduler_pb2.Usage:
        request = self.request
        return scheduler_pb2.Usage(
            prompt_tokens=self.prompt_tokens,
            output_tokens=self.output_tokens,
            cached_tokens=request.cached_tokens if request else 0,
            preemptions=request.preemptions if request else 0,
        )
