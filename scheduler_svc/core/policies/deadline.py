"""The default policy: as many first tokens on time as can be."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import groupby
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.reasons import Cause
from scheduler_svc.core.state.request import Key

# Requests with no target, and those that will miss theirs, follow the rest in order of arrival.
_LATER = (1.0,)
_WAITS_FOR_TIME = (Cause.BATCH_BUDGET, Cause.BEHIND, Cause.OFFLOAD)


class _Job(NamedTuple):
    request: Request
    own_ms: float  # of one worker's time
    spare_ms: float  # the work ahead of it, in the same unit, that would just let it be on time
    yielded_ms: float  # the part of that which it lets shorter prompts have


class Deadline(Policy):
    """As many first tokens on time as can be, and then the shortest prompts first.

    When not all can make it, the longest are put off. That is Moore and Hodgson's rule, which on
    one machine misses the fewest deadlines. A prompt that was put off gets its place back if the
    load eases in time. Long prompts also go as late as is safe, so that if a burst goes on, the
    time that they would have taken is still there to give.
    """

    name = "deadline"

    def key(self, request: Request, outlook: Outlook) -> Key:
        return (0.0, _deadline_s(request)) if request.ttft_slo_ms else _LATER

    def review(self, requests: Sequence[Request], outlook: Outlook) -> Sequence[Key]:
        hopeful = [r for r in requests if r.ttft_slo_ms and _deadline_s(r) > outlook.now_s]
        hopeful.sort(key=lambda request: (request.urgency, _deadline_s(request)))
        keys: dict[Request, Key] = {}
        ahead_ms = 0.0
        # The outlook knows how long prompts take, and not how long room takes to come free.
        lacks_room = any(r.wait and r.wait.cause not in _WAITS_FOR_TIME for r in hopeful)
        for urgency, group in groupby(hopeful, key=lambda request: request.urgency):
            kept = _keep_most(_jobs(group, urgency, outlook), ahead_ms)
            ahead_ms += sum(job.own_ms for job in kept)
            order = kept if lacks_room else _shortest_first(kept, ahead_ms)
            # They trade deadlines, so that a later arrival still comes after them all.
            for job, place in zip(order, kept, strict=True):
                keys[job.request] = self.key(place.request, outlook)
        return [keys.get(request, _LATER) for request in requests]


def _jobs(requests: Iterable[Request], urgency: int, outlook: Outlook) -> Iterator[_Job]:
    """Those of one priority that could be on time if they went first."""
    total, best = outlook.prefill_capacity(urgency)
    start_ms = outlook.now_s * 1e3 + outlook.start_delay_ms()
    for request in requests:
        own_ms = outlook.prefill_ms(request)
        if (spare_ms := _deadline_s(request) * 1e3 - start_ms - own_ms / best) >= 0:
            yielded_ms = spare_ms - request.ttft_slo_ms * tuning.KEPT_SHARE_OF_TARGET
            yield _Job(request, own_ms, spare_ms * total, yielded_ms * total)


def _keep_most(jobs: Iterable[_Job], ahead_ms: float) -> list[_Job]:
    """Both are in the order of their deadlines."""
    kept: dict[int, _Job] = {}
    longest: list[tuple[float, int]] = []
    for place, job in enumerate(jobs):
        late = ahead_ms > job.spare_ms * tuning.SPARE_TIME_TRUSTED
        kept[place] = job
        heappush(longest, (-job.own_ms, place))
        ahead_ms += job.own_ms
        if late:
            ahead_ms -= kept.pop(heappop(longest)[1]).own_ms
    return list(kept.values())


def _shortest_first(jobs: list[_Job], end_ms: float) -> list[_Job]:
    """Smith's rule: the last place goes to the longest that can afford it, and so on."""

    def latest_end_ms(job: _Job) -> float:
        return job.yielded_ms + job.own_ms

    unplaced = sorted(jobs, key=latest_end_ms)
    able: list[tuple[float, float, int, _Job]] = []
    order = []
    while unplaced or able:
        while unplaced and (not able or latest_end_ms(unplaced[-1]) >= end_ms):
            job = unplaced.pop()
            heappush(able, (-job.own_ms, -job.spare_ms, -job.request.serial, job))
        order.append(job := heappop(able)[-1])
        end_ms -= job.own_ms
    return order[::-1]


def _deadline_s(request: Request) -> float:
    return request.arrival_s + request.ttft_slo_ms / 1e3
