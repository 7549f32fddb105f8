"""Accepts requests, and refuses those that can never finish or for which the queue is too long."""

from collections.abc import Iterator
from itertools import islice

from scheduler_svc.core import tuning
from scheduler_svc.core.placement.eligibility import only_other_weights_fit
from scheduler_svc.core.policies import Outlook, Policy
from scheduler_svc.core.queueing import shedding, sizes
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.flows import Backlog, Tenant
from scheduler_svc.core.state.request import Outcome
from scheduler_svc.core.state.scheduler_state import SchedulerState
from scheduler_svc.core.state.tenants import backlog_tokens


def submit(state: SchedulerState, policy: Policy, request: Request) -> None:
    request.apply_defaults(state.settings)
    # A resumed answer fitted a worker once, which may not have rejoined yet.
    judged = not (request.resumed or request.owner) and state.fleet.sizes_known
    if judged and (why := sizes.too_large(state, request)):
        state.refuse(request, Outcome.TOO_LARGE, why)
        return
    try:
        shed = {} if request.owner else _to_shed(state, request)
    except shedding.QueueFull as full:
        state.refuse(request, Outcome.OVERLOADED, str(full))
        return
    for other, why in shed.items():
        state.end(other, Outcome.OVERLOADED, why)
    state.accept(request, lambda request: policy.key(request, Outlook(state)))
    _set_limit(state, request)


def worker_joined(state: SchedulerState, first: bool) -> None:
    """`first` says that with this worker the limits became known."""
    for request in list(state.queues.unschedulable):
        state.set_schedulable(request)
        _set_limit(state, request)
    if first and state.fleet.sizes_known:
        for request in list(state.requests):
            _set_limit(state, request)


def set_aside(state: SchedulerState, request: Request) -> None:
    """For a request that none of the present workers can serve."""
    patience_s = state.settings.max_wait_s if request.limit else tuning.JOIN_GRACE_S
    state.set_unschedulable(request, state.now_s + patience_s)


def retry_unschedulable(state: SchedulerState) -> None:
    """Ends those that no worker will ever serve. Others wait for one that was here to return."""
    for request in state.queues.take_retries(state.now_s):
        if not request.limit:
            state.end(request, Outcome.TOO_LARGE, sizes.too_large(state, request))
        elif only_other_weights_fit(state.fleet, request):
            why = f"no worker has the weights that began this answer ({request.weights})"
            state.end(request, Outcome.WEIGHTS_GONE, f"{why}: send it again from the start")
        elif request.weights:
            patience_s = max(state.settings.max_wait_s, tuning.JOIN_GRACE_S)
            state.queues.retry_at(request, state.now_s + patience_s)


def _set_limit(state: SchedulerState, request: Request) -> None:
    """Fixes how long it may grow, once there are workers to measure it against."""
    if request.limit:
        return
    if owner := request.owner:
        quota = max(request.flow.tenant.quota_tokens, request.length + 1)
        state.truncate(request, int(min(owner.max_length, quota)))
        return
    if not state.fleet.sizes_known:
        return
    longest = sizes.longest(state, request)
    is_full = request.output and request.length == longest and not request.opaque
    if request.max_tokens is None and is_full:
        state.set_limit(request, longest)
        state.end(request, Outcome.FINISHED)  # it was resumed after its last token
    elif sizes.too_large(state, request):
        set_aside(state, request)
    elif request.opaque:
        longest = min(longest, state.fleet.max_lengths(request.needs).prompt)
        able = (group.shortest for group in state.fleet.groups if group.example.serves(request))
        state.truncate(request, min([longest, *able]) if request.adapter else longest)
    else:
        wanted = request.max_tokens
        state.set_limit(request, longest if wanted is None else request.prompt_tokens + wanted)
        if request.length >= request.limit:
            state.end(request, Outcome.FINISHED)


def _to_shed(state: SchedulerState, request: Request) -> dict[Request, str]:
    urgency, tenant = state.settings.urgency(request.priority), state.tenants.find(request.tenant)
    return shedding.make_room(
        state.settings,
        backlog_tokens(request),
        (tenant.backlog, _sheddable(state, urgency, tenant)) if tenant else (Backlog(), iter(())),
        (state.tenants.backlog, _sheddable(state, urgency, None)),
        backlog_tokens,
    )


def _sheddable(state: SchedulerState, urgency: int, tenant: Tenant | None) -> Iterator[Request]:
    """Less urgent requests that have not started: new ones, and then resumed answers.

    Of each kind, those that no worker can serve go first.
    """
    queues = state.queues
    unschedulable = [
        other
        for other in islice(reversed(queues.unschedulable), tuning.SHED_SEARCH_REQUESTS)
        if other.urgency > urgency and not other.started and tenant in (None, other.flow.tenant)
    ]
    yield from (other for other in unschedulable if not other.output)
    yield from queues.deferred.last_unstarted(urgency, tenant)
    yield from queues.new.last_unstarted(urgency, tenant)
    yield from (other for other in unschedulable if other.output)
    yield from queues.recompute.last_unstarted(urgency, tenant)
