"""The default policy: as many first tokens on time as can be."""

from collections.abc import Sequence
from heapq import heappop, heappush

from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.request import Key, Request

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
        kept = _feasible(hopeful, outlook) if hopeful else set()
        return [_on_time(request) if request in kept else _LATER for request in requests]


def _deadline_s(request: Request) -> float:
    return request.arrival_s + request.ttft_slo_ms / 1e3


def _on_time(request: Request) -> Key:
    return (0.0, _deadline_s(request))


def _feasible(requests: list[Request], outlook: Outlook) -> set[Request]:
    shares = outlook.prefill_shares()
    if not any(shares):
        return set(requests)
    all_workers, one_worker = sum(shares), max(shares)
    start_ms = outlook.now_s * 1e3 + outlook.start_delay_ms()

    requests.sort(key=lambda request: (request.urgency, _deadline_s(request)))
    kept: set[Request] = set()
    longest: list[tuple[int, float, int, Request]] = []  # of the least urgent so far
    ahead_ms = 0.0
    for request in requests:
        own_ms = outlook.prefill_ms(request)
        spare_ms = _deadline_s(request) * 1e3 - start_ms - own_ms / one_worker
        if spare_ms < 0:
            continue
        late = ahead_ms / all_workers > spare_ms
        kept.add(request)
        heappush(longest, (-request.urgency, -own_ms, request.serial, request))
        ahead_ms += own_ms
        if late:
            _, minus_ms, _, put_off = heappop(longest)
            kept.remove(put_off)
            ahead_ms += minus_ms
    return kept
