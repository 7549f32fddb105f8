"""What the stages that only read may see: filter, score and victims."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Protocol

from baton.costs import StepShape
from scheduler_svc.core import tuning
from scheduler_svc.core.cache.sessions import Session
from scheduler_svc.core.prediction.slack import Slack
from scheduler_svc.core.prediction.urgency import ExpectedUrgency
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.fleet import Fleet
from scheduler_svc.core.state.waiting.queues import WaitingQueues


@dataclass(slots=True)
class Candidate:
    """A worker on which a waiting request could go on, and what the stages find out about it."""

    worker: Worker
    decodes: bool  # the request would decode there, and not be handed off
    blocks: int  # that it would take
    prefills: bool  # its prompt would be computed there

    cost_ms: float = 0.0  # the sum of the scores
    ahead: Sequence[Request] = ()  # the prompts there that go before it
    wants_prompt: bool = True  # the worker could begin it at once
    lent: bool = False  # the phase is not this worker's own
    behind: bool = False  # the worker is not keeping up with the phase
    late: bool = False  # its first token would miss its target

    @classmethod
    def of(cls, request: Request, worker: Worker, decodes: bool) -> "Candidate":
        blocks = worker.blocks_to_start(request, decodes)
        return cls(worker, decodes, blocks, request.attempt is None)


class Score(Protocol):
    """What it would cost to put a request on a candidate, in milliseconds. The least sum wins."""

    def __call__(self, view: "ClusterView", request: Request, candidate: Candidate) -> float: ...


class SessionPlaces(Protocol):
    @property
    def last_on(self) -> Mapping[Session, Worker]: ...
    @property
    def kept_on(self) -> Mapping[Session, Worker]: ...


class ClusterView(Protocol):
    @property
    def now_s(self) -> float: ...
    @property
    def settings(self) -> CoreSettings: ...
    @property
    def fleet(self) -> Fleet: ...
    @property
    def cache(self) -> SessionPlaces: ...
    @property
    def queues(self) -> WaitingQueues: ...
    @property
    def scores(self) -> Sequence[Score]: ...
    @property
    def urgency(self) -> ExpectedUrgency: ...


def recent_slack(worker: Worker, now_s: float) -> Slack:
    """Good enough to compare workers by. It may be a step or so old."""
    cache = worker.slack_cache
    if cache.slack and worker.decoding and now_s < cache.measured_s + tuning.SLACK_FRESH_S:
        return cache.slack
    return exact_slack(worker, now_s)


def exact_slack(worker: Worker, now_s: float) -> Slack:
    cache = worker.slack_cache
    if cache.slack is None or cache.stale:
        cache.slack = _measure_slack(worker, *worker.next_batch_at(now_s))
        cache.stale, cache.measured_s = False, now_s
    return cache.slack


def _measure_slack(worker: Worker, start_s: float, steps_ahead: int) -> Slack:
    decodes = context_tokens = 0
    untargeted = inf
    targeted: list[Request] = []
    for attempt in worker.decoding:
        request = attempt.request
        length = request.prompt_tokens + len(request.output)
        if attempt.granted >= length:
            decodes += 1
            context_tokens += length
            if request.tpot_slo_ms:
                targeted.append(request)
            elif request.urgency < untargeted:
                untargeted = request.urgency
    # These have their last chunks in flight.
    joining = [a.request for a in worker.prefilling if a.decodes and a.ordered == a.request.length]
    shape = StepShape(decodes + len(joining), context_tokens + sum([r.length for r in joining]))
    slack = Slack(worker.timing, shape, worker.settings.max_stall_ms, untargeted)

    def add(request: Request, due_ms: float, token: int) -> None:
        tokens = worker.answers.nearly_all_reach(request.urgency)
        later_tokens = min(tokens, request.limit - request.prompt_tokens) - token - 1
        slack.add(request.urgency, request.tpot_slo_ms, due_ms, later_tokens)

    for request in joining:
        if request.tpot_slo_ms:
            add(request, request.tpot_slo_ms * (1 - tuning.TPOT_MARGIN), len(request.output) + 1)
    by_urgency, ahead = slack.by_urgency, steps_ahead - tuning.TPOT_MARGIN
    for request in reversed(targeted):  # the newest have the least slack, and the rest then pass
        tpot_ms, written = request.tpot_slo_ms, len(request.output)
        due_ms = (request.tpot_origin_s - start_s) * 1e3 + tpot_ms * (written + ahead)
        least = by_urgency.get(request.urgency)
        if least is None or due_ms < least.utmost or tpot_ms < least.mean:
            add(request, due_ms, written + steps_ahead)
    return slack
