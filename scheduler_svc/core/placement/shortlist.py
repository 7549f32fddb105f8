"""Picks the few eligible workers that are weighed, from the indexes of load and of prefixes."""

from collections.abc import Iterable, Sequence
from itertools import islice

from scheduler_svc.core import tuning
from scheduler_svc.core.placement.eligibility import Eligible, Subgroup
from scheduler_svc.core.state import worker_group
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.view import Candidate, ClusterView


def likeliest(view: ClusterView, request: Request, eligible: Eligible) -> list[Candidate]:
    """Of each group, the least loaded and those that have the most of its prefix."""
    chosen, most = dict(eligible.named), view.settings.workers_weighed
    order = worker_group.for_answers if eligible.source else worker_group.for_prompts
    for subgroup in eligible.subgroups:
        group = subgroup.group
        if len(group.workers) <= most:
            _take(chosen, eligible, subgroup, group.workers, most)
            continue
        _take(chosen, eligible, subgroup, group.sorted_by(order), most)
        if holders := _with_prefix(view, request, group.example):
            _take(chosen, eligible, subgroup, filter(group.workers.__contains__, holders), most)
    return [Candidate.of(request, worker, decodes) for worker, decodes in chosen.items()]


def fallbacks(
    view: ClusterView, request: Request, eligible: Eligible, weighed: Sequence[Candidate]
) -> list[Candidate]:
    """For when those have no room: the ones with the most, and with the least urgent victims."""
    chosen: dict[Worker, bool] = {}
    most = view.settings.workers_weighed
    for subgroup in eligible.subgroups:
        group = subgroup.group
        if len(group.workers) > most:
            _take(chosen, eligible, subgroup, group.sorted_by(worker_group.by_room), most)
            if (by_victims := group.sorted_by(worker_group.by_victims))[0].has_victims_for(request):
                _take(chosen, eligible, subgroup, by_victims, most)
            if group.example.pins(request):
                _take(chosen, eligible, subgroup, group.sorted_by(worker_group.by_pinned), most)
    for candidate in weighed:
        chosen.pop(candidate.worker, None)
    return [Candidate.of(request, worker, decodes) for worker, decodes in chosen.items()]


def _with_prefix(view: ClusterView, request: Request, example: Worker) -> Sequence[Worker]:
    if attempt := request.attempt:
        return [attempt.prefetch_target] if attempt.prefetch_target else ()
    holders = view.fleet.prefixes.holders(example.prefix_of(request))[: tuning.PREFIX_HOLDERS]
    last = view.cache.last_on.get(request.turn.session) if request.turn else None
    return list(dict.fromkeys((last, *holders) if last else holders))


def _take(
    chosen: dict[Worker, bool],
    eligible: Eligible,
    subgroup: Subgroup,
    workers: Iterable[Worker],
    most: int,
) -> None:
    _, least_length, decode_length = subgroup
    able = (w for w in workers if w.max_length >= least_length and w is not eligible.source)
    for worker in islice(able, most):
        chosen[worker] = worker.max_length >= decode_length
