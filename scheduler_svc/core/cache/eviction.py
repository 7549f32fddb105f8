"""What host memory gives up first.

A session's copy goes in up to two cuts. The first is the end that its next turn could compute again
and still be on time, so that many sessions lose a little before any misses its target.
"""

from bisect import bisect_left
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from scheduler_svc.core import tuning
from scheduler_svc.core.cache.sessions import Session

ComputeMs = Callable[[int, int], float]  # of a range of blocks


class Cut(NamedTuple):
    rank: tuple[float, ...]  # the highest goes first
    session: Session
    kept_blocks: int
    miss_ms: float  # what it costs if the session comes back
    state: tuple[float, int, bool]  # the session's, for which the rank holds


def state_of(session: Session) -> tuple[float, int, bool]:
    return (session.idle_since_s, session.live - session.deferred, session.on_device)


def cuts(session: Session, blocks: int, compute_ms: ComputeMs, now_s: float) -> list[Cut]:
    """For a copy of that many blocks, in turn.

    First go the sessions that are probably over, then older copies of what a device has, and then
    the least urgent. Among equals it is what takes the most memory and time for the cost of a miss.
    """
    state = state_of(session)
    if session.on_device:
        return [Cut((inf, 0.0), session, 0, 0.0, state)]
    wanted_in_s = session.wanted_in_s(now_s)
    urgency = session.urgency if wanted_in_s < tuning.ABANDONED_AFTER_S else inf
    whole, spare_ms = max(blocks, session.blocks), tuning.TRIM_SHARE_OF_TARGET * session.ttft_slo_ms
    head = bisect_left(range(whole), True, key=lambda start: compute_ms(start, whole) <= spare_ms)
    late_ms = tuning.LATE_COST_IN_TARGETS * session.ttft_slo_ms * (head <= blocks)
    result: list[Cut] = []
    most = inf
    for kept, stop, extra_ms in ((head, blocks, 0.0), (0, min(head, blocks), late_ms)):
        if kept < stop:
            miss_ms = compute_ms(kept, stop) + extra_ms
            most = min(most, wanted_in_s * (stop - kept) / miss_ms)
            result.append(
                Cut((urgency, most, -session.idle_since_s, kept), session, kept, miss_ms, state)
            )
    return result
