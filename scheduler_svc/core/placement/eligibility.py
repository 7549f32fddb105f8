"""Which workers may take a request at all. It is worked out for groups, and not for each worker."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.messages import Role
from scheduler_svc.core.state.entities import Attempt, Health, Request, Worker
from scheduler_svc.core.state.fleet import Fleet
from scheduler_svc.core.state.lifecycle import State
from scheduler_svc.core.state.view import ClusterView
from scheduler_svc.core.state.worker_group import WorkerGroup


class Subgroup(NamedTuple):
    """The workers of a group that are large enough. There is at least one."""

    group: WorkerGroup
    least_length: int
    decode_length: float  # on one this large it would decode too, and not be handed off


class Eligible(NamedTuple):
    named: dict[Worker, bool]  # with whether it would decode there
    subgroups: Sequence[Subgroup] = ()
    source: Worker | None = None  # it has the KV, and is eligible only if it is named

    def __bool__(self) -> bool:
        return bool(self.named or self.subgroups)

    @property
    def hands_off(self) -> bool:
        """Whether it would decode on none of them."""
        stays = (each.decode_length <= each.group.longest for each in self.subgroups)
        return not (any(self.named.values()) or any(stays))


def decoders(fleet: Fleet, request: Request, weights: str) -> list[WorkerGroup]:
    """The groups with a worker that could write the whole of its answer."""
    length = request.least_length
    return [
        group
        for group in fleet.groups
        if group.decodes
        and length <= group.longest
        and group.example.serves(request)
        and weights in ("", group.example.spec.weights)
    ]


def only_other_weights_fit(fleet: Fleet, request: Request) -> bool:
    return bool(decoders(fleet, request, "")) and not decoders(fleet, request, request.weights)


def for_prompt(fleet: Fleet, request: Request) -> Eligible:
    """Where it could be prefilled."""
    if owner := request.owner:
        return Eligible({} if owner.health is Health.STALLED else {owner: True})
    able, length = decoders(fleet, request, request.weights), request.length
    whole_length = max(length, request.least_length)
    links = {group.example.link for group in able} - {None}
    own_links = {g.example.link for g in able if g.example.role is not Role.PREFILL} - {None}
    found = []
    for group in fleet.groups:
        worker = group.example
        if group.prefills and length <= group.longest and _takes_prompt(worker, request):
            stays = group in able and not (worker.role is Role.PREFILL and worker.link in own_links)
            if worker.link in links:
                found.append(Subgroup(group, length, whole_length if stays else inf))
            elif stays and whole_length <= group.longest:
                found.append(Subgroup(group, whole_length, whole_length))
    if found and request.failed_transfers < tuning.HOPELESS_TRANSFERS:
        return Eligible({}, found)
    # What no pair of workers can serve, or hand over, runs whole wherever it can.
    if able and fleet.ready:
        able = [g for g in able if length <= g.longest and _takes_prompt(g.example, request)]
        return Eligible({}, [Subgroup(g, whole_length, whole_length) for g in able] or found)
    draining = {} if able else _draining_for(fleet, request)
    return Eligible(draining, () if draining else found)


def destinations(fleet: Fleet, attempt: Attempt) -> Eligible:
    """The other workers to which its KV could move."""
    here, length = attempt.worker, attempt.request.least_length
    subgroups = [
        Subgroup(group, length, length)
        for group in decoders(fleet, attempt.request, here.spec.weights)
        if here.link and here.link == group.example.link and length <= group.longest_besides(here)
    ]
    return Eligible({}, subgroups, here)


def for_resuming(view: ClusterView, attempt: Attempt) -> Eligible:
    """For a request that has KV on some worker."""
    here, request = attempt.worker, attempt.request
    if not attempt.prefilled or request.state is State.SWAPPED:
        return Eligible({here: attempt.decodes})
    others = destinations(view.fleet, attempt)
    if not view.fleet.may_stay(attempt) or (here.health is Health.DRAINING and others):
        return others
    moving = view.settings.preemption_mode in ("auto", "move")
    if request.failed_transfers or (attempt.decodes and not moving):
        return Eligible({here: True})
    return Eligible({here: True}, others.subgroups, here)


def _draining_for(fleet: Fleet, request: Request) -> dict[Worker, bool]:
    """An answer whose weights are being retired ends where it began."""
    length = max(request.length, request.least_length)
    return {
        worker: True
        for worker in (fleet.draining if request.output else ())
        if not worker.drained and length <= worker.max_length and _takes_prompt(worker, request)
    }


def _takes_prompt(worker: Worker, request: Request) -> bool:
    spans, spec = request.encoder_spans, worker.spec
    return (
        worker.serves(request)
        and request.weights in ("", spec.weights)
        and not (spans and max(map(len, spans)) > spec.encoder_tokens)
    )
