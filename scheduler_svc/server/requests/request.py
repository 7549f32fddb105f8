"""The server's side of one request: its parameters, where it is, and its unsent output."""

from array import array
from asyncio import TimerHandle
from collections.abc import Callable
from dataclasses import dataclass, field
from math import inf
from time import monotonic
from typing import NamedTuple, Protocol

from baton.net.protocol import FINISH_WINDOW_TOKENS
from baton.telemetry.tracing import TraceIds
from baton.text.detokenizer import Detokenizer
from baton.text.lanes import BYTES_PER_TOKEN
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.reasons import Cause, Wait
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.server.errors import Status
from scheduler_svc.server.rates.charge import Charge
from scheduler_svc.server.rates.groups import Group
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.params import (
    Passthrough,
    Prompt,
    RequestParams,
    prompt_bytes,
)
from scheduler_svc.server.requests.parts import AnswerParser
from scheduler_svc.server.requests.reply import Reply

UNLIMITED = 2**62


class TokenRun(NamedTuple):
    tokens_each: int
    handles: list[int]
    pieces: list[bytes]


@dataclass(slots=True)
class Outbox:
    """The new tokens of a call's requests that have nothing else to send."""

    runs: list[TokenRun] = field(default_factory=list)
    texts: list[tuple[int, "array[int]", str]] = field(default_factory=list)  # by handle
    entries: int = 0  # in both, counting one for each handle


class OutputStream(Protocol):
    """The call on which a request's output goes to its client. See rpc/responses.py."""

    method: str

    def notify(self, request: "ServerRequest") -> None:
        """The request has something to send."""

    def ended(self, request: "ServerRequest") -> None:
        """It has just got its status, and still has its prompt."""

    def open_outbox(self, tokens_each: int) -> Outbox | None:
        """Its last run takes that many tokens of each request. None: the client is behind."""


@dataclass(slots=True, eq=False, repr=False)
class ServerRequest:
    handle: int
    stream: OutputStream | None  # None for an engine's own request, which has no client here
    trace: TraceIds
    arrival_s: float
    params: RequestParams
    prompt: Prompt = ""  # token ids by the time it reaches the core, and dropped at its end

    # Where it is.
    model: Model | None = None
    pending: bool = False  # it waits for its model to be known, or to be tokenized
    pending_reason: str = ""  # kept afterwards, for its trace
    core_request: Request | None = None
    status: Status | None = None  # None until it has ended
    deadline_s: float = inf
    timer: TimerHandle | None = None

    # Its answer.
    detokenizer: Detokenizer | None = None
    parser: AnswerParser | None = None
    prompt_tokens: int = 0
    output_tokens: int = 0  # the core may have more, from after a stop string
    resumed_tokens: int = 0  # those of them that its client brought
    disowned_tokens: int = 0  # were sent, and are charged, though a Finish has taken them off
    cached_tokens: int = 0  # for its usage, once it has ended
    texts: list[str] = field(default_factory=list)  # one for each of the last, unsent tokens
    late_text: str = ""  # goes before those, and belongs to tokens that the client has
    logprobs: dict[int, bytes] | None = None  # of the unsent tokens, by position
    reply: Reply | None = None

    # What its client has been told.
    credit: int = UNLIMITED
    accepted: bool = False
    announced: bool = False
    began: bool = False
    streaming: bool = False  # it has begun and not ended, and a token is only an id and a text
    backpressured: bool = False  # it is paused until its client has read more

    # If its tenant has rate limits.
    charge: Charge | None = None
    group: Group | None = None
    readmit: Callable[["ServerRequest"], bool] | None = None  # once tokenized. False: it has ended.

    has_key: bool = False
    hides_cached: bool = False  # its server's cache is shared, so a hit would tell of other tenants
    prompt_counted: bool = False  # in the metrics
    observed: bool = False  # an engine's own request, whose orders the engine does not enforce

    @property
    def key(self) -> tuple[str, str]:
        return (self.params.tenant, self.params.request_id)

    @property
    def has_unsent(self) -> bool:
        return bool(self.texts or self.reply)

    def estimated_tokens(self) -> int:
        """Its size for the queues before the core's, where its prompt may still be text."""
        return prompt_bytes(self.prompt) // BYTES_PER_TOKEN + self.params.extra_tokens() + 1

    def notify(self) -> None:
        if self.stream is not None:
            self.stream.notify(self)

    def accept(self) -> None:
        if not self.accepted:
            self.accepted = True
            self.notify()

    def new_core_request(self, prompt_tokens: int) -> Request:
        params = self.params
        self.prompt_tokens = prompt_tokens
        return Request(
            id=params.request_id,
            prompt_tokens=prompt_tokens,
            arrival_s=self.arrival_s,
            priority=params.priority,
            tenant=params.tenant,
            max_tokens=params.max_tokens,
            ignore_eos=params.runs_to_limit,
            ttft_slo_ms=params.ttft_slo_ms,
            tpot_slo_ms=params.tpot_slo_ms,
            needs=params.needs,
            adapter=params.adapter,
            session_id=params.session_id,
            ends_session=params.ends_session,
            resumed=params.resume is not None,
            payload=self,
            tag=self.trace,
        )

    def submit(self, core_request: Request) -> None:
        """Hands it to its model's core. If that refuses it, the next plan says so."""
        assert self.model is not None
        if self.readmit and not self.readmit(self):
            self.late_text, self.parser = "", None
            return
        self.core_request = core_request
        self.model.core.submit(core_request, monotonic())
        if core_request.outcome in (None, Outcome.FINISHED):
            self.accept()
        else:
            self.late_text, self.parser = "", None  # a resume gets its text once it is accepted
        self.model.plan_soon()

    def set_backpressured(self, backpressured: bool) -> None:
        assert self.model is not None and self.core_request is not None
        self.backpressured = backpressured
        self.model.core.set_backpressured(self.core_request, backpressured, monotonic())
        self.model.plan_soon()

    def cut_short(self, output_tokens: int) -> None:
        """Drops what is unsent, and takes a front end's word for the length, within a window."""
        sent = self.output_tokens - len(self.texts)
        self.output_tokens = min(max(output_tokens, sent - FINISH_WINDOW_TOKENS), sent)
        self.disowned_tokens += sent - self.output_tokens
        self.texts.clear()

    def bound_estimate(self) -> None:
        """If its server has not counted a passthrough's prompt, its sender's word is not enough."""
        prompt, vocabulary = self.prompt, self.model and self.model.vocabulary
        has_started = self.core_request is not None and self.core_request.started
        if has_started and vocabulary and isinstance(prompt, Passthrough):
            by_size = min(prompt.tokens_by_size(), vocabulary.context_tokens)
            self.prompt_tokens = max(self.prompt_tokens, by_size)

    def flush_text(self) -> None:
        """Adds what the detokenizer held back, now that the answer is complete."""
        text = self.detokenizer.flush() if self.detokenizer else ""
        if self.texts:
            self.texts[-1] += text
        else:
            self.late_text += text

    def why_waiting(self) -> str:
        """In words, or empty if it does not wait."""
        if self.pending:
            return self.pending_reason
        if self.backpressured:
            return str(Wait(Cause.READER))
        if self.model and self.core_request:
            return str(self.model.core.why_waiting(self.core_request) or "")
        return ""
