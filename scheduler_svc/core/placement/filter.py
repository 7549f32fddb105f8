"""Filter: which workers have room for a request, and which would have after a preemption."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import NamedTuple

from scheduler_svc.core.placement import eligibility, headroom, kv_forecast
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.fleet import Fleet
from scheduler_svc.core.state.reasons import Cause, Wait
from scheduler_svc.core.state.view import Candidate, ClusterView
from scheduler_svc.core.state.worker_group import WorkerGroup


@dataclass(slots=True)
class Holdback:
    """Room on one worker that is held back for requests earlier in the order, which still wait."""

    blocks: int = 0
    slots: int = 0
    # Only a request more urgent than this may look for room here at all. That happens when the
    # earlier one is ahead by being overdue.
    closed_from: float = inf
    behind: Request | None = None
    headroom: bool = False  # one of them waits for pinned work to end

    def close(self, urgency: float, behind: Request) -> None:
        if urgency < self.closed_from:
            self.closed_from, self.behind = urgency, behind


class Filtered(NamedTuple):
    fit: list[Candidate]
    full: list[Candidate]  # they lack room that victims might free
    waits: list[Wait]  # why, for each that does not fit


def filter_workers(
    view: ClusterView,
    request: Request,
    candidates: list[Candidate],
    holdbacks: Mapping[Worker, Holdback],
) -> Filtered:
    fit, full, waits = result = Filtered([], [], [])
    for candidate in candidates:
        worker, holdback = candidate.worker, holdbacks[candidate.worker]
        if wait := _barred(view, request, candidate, holdback):
            waits.append(wait)
            continue
        wait = _lack(candidate, holdback)
        if wait and not _could_be_freed(worker, request):
            waits.append(wait)
        elif later := kv_forecast.lack(view, request, candidate):
            waits.append(wait or later)
        elif wait:
            waits.append(wait)
            full.append(candidate)
        else:
            fit.append(candidate)
    return result


def _barred(
    view: ClusterView, request: Request, candidate: Candidate, holdback: Holdback
) -> Wait | None:
    """What keeps it off this worker, however much room there is."""
    worker = candidate.worker
    if holdback.behind and request.urgency >= holdback.closed_from:
        return Wait(Cause.BEHIND, worker.name, behind=holdback.behind.ref())
    if request.suspect:
        others = (*(a.request for a in worker.suspects if a.has_slot), *worker.reservations)
        if any(other.suspect and other is not request for other in others):
            return Wait(Cause.SUSPECT, worker.name)
    if worker.stepped or not headroom.applies(view, request, candidate):
        return None
    lacking = holdback.headroom or headroom.is_lacking(view, request, candidate)
    return Wait(Cause.HEADROOM, worker.name) if lacking else None


def _lack(candidate: Candidate, holdback: Holdback) -> Wait | None:
    """The one kind of verdict that preemption can answer."""
    worker = candidate.worker
    short = candidate.blocks - max(0, worker.free_blocks - holdback.blocks)
    if short > 0:
        return Wait(Cause.KV, worker.name, short)
    if worker.free_slots <= holdback.slots:
        return Wait(Cause.SLOTS, worker.name)
    return None


def _could_be_freed(worker: Worker, request: Request) -> bool:
    """A quick test that spares a full worker the search for victims."""
    return not worker.runners or bool(worker.stopping) or worker.has_victims_for(request)


def decode_is_full(view: ClusterView, request: Request, eligible: eligibility.Eligible) -> bool:
    """With strict roles, a prompt is not prefilled until a decode slot is in prospect for it.

    Otherwise its client would get one token and then a long silence.
    """
    if view.fleet.lending or request.promoted or request.limit == request.length + 1:
        return False
    if not eligible.hands_off:
        return False
    cutoff = view.settings.preemptible_above(request.preemptor_priority)
    decoders = eligibility.decoders(view.fleet, request, request.weights)
    return bool(decoders) and open_decode_slots(view.fleet, decoders, cutoff) <= 0


def open_decode_slots(fleet: Fleet, decoders: list[WorkerGroup], cutoff: float) -> int:
    """Those that no request up to that `victim_priority` has, or is bound for."""
    slots = sum(group.slots for group in decoders)
    weights = {group.example.spec.weights for group in decoders}
    for group in fleet.groups:
        if group.example.spec.weights in weights:
            runners, holders = group.totals()
            takers = runners if group in decoders else holders
            slots -= sum([count for priority, count in takers.items() if priority <= cutoff])
    return slots
