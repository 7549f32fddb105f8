"""The default policy: as many first tokens on time as can be."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import groupby

from scheduler_svc.core import tuning
from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.request import Key

# Requests with no target, and those that will miss theirs, follow the rest in order of arrival.
_LATER = (1.0,)


class Deadline(Policy):
    """Earliest deadline first. When not all can make it, the longest prompts are put off.

    That is Moore and Hodgson's rule, which on one machine misses the fewest deadlines. A prompt
    that was put off gets its place back if the load eases in time.
    """

    name = "deadline"

    def key(self, request: Request, outlook: Outlook) -> Key:
        return _on_time(request) if request.ttft_slo_ms else _LATER

    def review(self, requests: Sequence[Request], outlook: Outlook) -> Sequence[Key]:
        hopeful = [r for r in requests if r.ttft_slo_ms and _deadline_s(r) > outlook.now_s]
        hopeful.sort(key=lambda request: (request.urgency, _deadline_s(request)))
        kept: set[Request] = set()
        ahead_ms = 0.0
        for urgency, group in groupby(hopeful, key=lambda request: request.urgency):
            ahead_ms = self._keep_most(list(group), urgency, ahead_ms, outlook, kept)
        return [_on_time(request) if request in kept else _LATER for request in requests]

    def _keep_most(
        self,
        group: list[Request],
        urgency: int,
        ahead_ms: float,
        outlook: Outlook,
        kept: set[Request],
    ) -> float:
        """Adds to `kept` from one priority, and returns the work kept so far."""
        total, best = outlook.prefill_capacity(urgency)
        start_ms = outlook.now_s * 1e3 + outlook.start_delay_ms()
        longest: list[tuple[float, int, Request]] = []
        for request in group:
            own_ms = outlook.prefill_ms(request)
            spare_ms = _deadline_s(request) * 1e3 - start_ms - own_ms / best
            if spare_ms < 0:
                continue
            wait_ms = ahead_ms / total
            kept.add(request)
            heappush(longest, (-own_ms, request.serial, request))
            ahead_ms += own_ms
            if wait_ms > spare_ms * tuning.SPARE_TIME_TRUSTED:
                minus_ms, _, put_off = heappop(longest)
                kept.remove(put_off)
                ahead_ms += minus_ms
        return ahead_ms


def _deadline_s(request: Request) -> float:
    return request.arrival_s + request.ttft_slo_ms / 1e3


def _on_time(request: Request) -> Key:
    return (0.0, _deadline_s(request))
