"""What a request asks for, how far it has got, and its place in the order."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum, auto
from math import inf
from typing import Any

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.sessions import Session, Turn
from scheduler_svc.core.messages import ORDINARY, RELAYED, Feature
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.flows import TenantFlow
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.reasons import Record, RequestRef, Reused, Wait

Key = tuple[float, ...]
Rank = tuple[object, ...]
Kind = tuple[frozenset[Feature], str, bool]


class Outcome(StrEnum):
    FINISHED = auto()
    CANCELLED = auto()
    TIMED_OUT = auto()
    TOO_LARGE = auto()  # it could never finish
    OVERLOADED = auto()  # a queue limit
    WEIGHTS_GONE = auto()  # no worker has the weights that began the answer
    CUT_OFF = auto()  # it lost its worker, and cannot go on elsewhere
    INVALID = auto()  # its worker found fault with it
    FAILED = auto()


@dataclass(slots=True, eq=False, repr=False)
class BaseRequest:
    """All of `entities.Request` that names no worker."""

    # Given by whoever submits it.
    id: str
    prompt_tokens: int
    arrival_s: float
    priority: int = 0
    tenant: str = ""
    max_tokens: int | None = None
    ignore_eos: bool = False
    ttft_slo_ms: float = 0.0
    tpot_slo_ms: float = 0.0
    encoder_spans: Sequence[range] = ()
    needs: frozenset[Feature] = ORDINARY
    adapter: str = ""
    session_id: str = ""
    ends_session: bool = False
    whole: bool = False  # it is a passthrough whose reply is not streamed
    why_passed: str = ""  # and not sent as tokens
    resumed: bool = False  # a scheduler has accepted it before
    extra_tokens: int = 0  # the memory that it takes beside its prompt, for the queue's limits
    hash_blocks: Callable[[int], Sequence[int]] | None = None  # block size -> block hashes
    # The block size, the prompt's hashes and the answer -> the hashes of the blocks that follow.
    hash_answer: Callable[[int, Sequence[int], "array[int]"], Sequence[int]] | None = None
    output: "array[int]" = field(default_factory=lambda: array("i"))  # not empty if it is resumed
    weights: str = ""  # the fingerprint that its answer is tied to, once it has begun
    payload: Any = None  # the submitter's own, to find its way back from a plan
    tag: object = None  # the submitter's too. Other requests' records keep it, so keep it small.

    # Kept by the core, for anyone to read.
    state: State = State.QUEUED
    history: list[Record] = field(default_factory=list)
    wait: Wait | None = None
    outcome: Outcome | None = None
    detail: str = ""  # what went wrong
    limit: int = 0  # the most tokens of prompt and answer together, or 0 until checked
    started: bool = False
    first_token_s: float | None = None
    cached_tokens: int = 0
    reused: Reused | None = None  # from its first token on, if its prompt has hashes
    preemptions: int = 0

    # The core's own.
    serial: int = 0
    urgency: int = 0
    key: Key = ()
    flow: TenantFlow = field(init=False)
    turn: Turn | None = None  # from when it is first offered room, if it has a session
    in_lane: bool = False  # it is in the overdue lane, which sets the next three
    promoted: bool = False  # it goes before all others
    protected: bool = False  # no arrival may displace it
    escalated: bool = False  # it has found no room for another `max_wait_s`
    backpressured: bool = False  # its client is not reading
    tied: bool = False  # its answer has begun, and can go on only in the attempt that began it
    pinned: bool = False  # and that cannot be preempted
    waited_s: float = 0.0  # in all, with the time of any work that it lost
    tpot_origin_s: float = 0.0  # token n, from 0, is due n * tpot_slo_ms after this
    yielded_at_tokens: int = -1  # its output's length when it last yielded
    failed_transfers: int = 0  # in a row
    deaths: int = 0
    died_at_tokens: int = 0
    _hashes: tuple[int, Sequence[int]] = (0, ())

    def __repr__(self) -> str:
        return f"<Request {self.id} {self.state}>"

    def apply_defaults(self, settings: CoreSettings) -> None:
        if targets := settings.priorities.get(self.priority):
            self.ttft_slo_ms = self.ttft_slo_ms or targets.ttft_slo_ms
            self.tpot_slo_ms = self.tpot_slo_ms or targets.tpot_slo_ms
        if not settings.prefix_cache:
            self.hash_blocks = None
        if not (settings.prefix_cache and settings.answer_cache):
            self.hash_answer = None

    @property
    def length(self) -> int:
        return self.prompt_tokens + len(self.output)

    @property
    def kind(self) -> Kind:
        """Requests of one kind can use the same workers, sizes apart."""
        return (self.needs, self.adapter, self.whole)

    @property
    def relayed(self) -> bool:
        """It is a passthrough."""
        return not RELAYED.isdisjoint(self.needs)

    @property
    def ties(self) -> bool:
        """Its first output will tie it to its attempt."""
        return self.relayed and Feature.RENDERS not in self.needs

    @property
    def opaque(self) -> bool:
        """Only its sizes are known, and only roughly. Its `output` is zeros."""
        return Feature.TOKENS not in self.needs

    @property
    def least_length(self) -> int:
        """What a worker must be able to hold in order to decode it.

        An answer with no `max_tokens` is as long as fits where it runs. It may run on a smaller
        worker than the largest, provided that leaves it ample room.
        """
        if self.max_tokens is None:
            return min(self.limit, self.length + tuning.OPEN_ANSWER_TOKENS)
        return self.limit

    @property
    def victim_priority(self) -> float:
        """Its urgency, but nobody may displace the protected, and anybody a slow reader."""
        return (
            inf if self.backpressured else -inf if self.protected or self.pinned else self.urgency
        )

    @property
    def preemptor_priority(self) -> float:
        """Its urgency, but one that has long been promoted in vain may displace the more urgent."""
        return -inf if self.promoted and self.escalated else self.urgency

    @property
    def suspect(self) -> bool:
        # Every new prefill yields one token, so that one says nothing about decoding.
        return (
            self.deaths >= tuning.SUSPECT_AFTER_DEATHS
            and len(self.output) <= self.died_at_tokens + 1
        )

    def time_left_ms(self, now_s: float) -> float:
        """Until its first token is due."""
        return self.ttft_slo_ms - (now_s - self.arrival_s) * 1e3

    def waits_for(self, session: Session, wait_ms: float, now_s: float) -> bool:
        """Whether it lets that session's KV be saved before it takes the blocks."""
        if self.promoted or self.urgency < session.urgency:
            return False
        made_late = self.ttft_slo_ms and not self.output and 0 < self.time_left_ms(now_s) < wait_ms
        return not made_late and not (self.turn and self.turn.session is session)

    def rank(self) -> Rank:
        """Its place in the one order that holds over all phases and workers. Lower goes first."""
        if self.promoted:
            return (0, self.arrival_s, self.serial)
        urgency = inf if self.backpressured else self.urgency
        served = self.flow.served
        return (1, urgency, served, not self.output, self.key, self.arrival_s, self.serial)

    def rank_as_holder(self) -> Rank:
        """When KV runs out under running answers, the last by this yields."""
        return (not self.pinned, not self.protected, self.rank())

    def rank_in_flow(self) -> tuple[bool, Key, float, int]:
        """The tail of `rank`. An answer that has begun goes first, whatever the policy."""
        return (not self.output, self.key, self.arrival_s, self.serial)

    def hashes(self, block_tokens: int) -> Sequence[int]:
        """Hashed on first use, which under most policies is at the front of the queue."""
        if self.hash_blocks is None:
            return ()
        if self._hashes[0] != block_tokens:
            self._hashes = (block_tokens, self.hash_blocks(block_tokens))
        return self._hashes[1]

    def ref(self) -> RequestRef:
        return RequestRef(self.id, self.priority, self.tag)
