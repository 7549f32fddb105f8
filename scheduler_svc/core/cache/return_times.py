"""Learns from recent pauses between turns when a session that has been idle so long is wanted."""

from bisect import bisect_right
from collections import deque
from dataclasses import dataclass
from itertools import accumulate
from math import inf

from scheduler_svc.core import tuning

# Where each span of idle time ends, from a second to about two hours.
_ENDS_S = [tuning.PAUSE_SPAN_RATIO**n for n in range(tuning.PAUSE_SPANS)]
_WIDTHS_S = [end - start for start, end in zip([0.0, *_ENDS_S], _ENDS_S, strict=False)]


@dataclass(slots=True)
class Pause:
    start_s: float
    length_s: float = inf  # until the next turn has come


class ReturnTimes:
    """For one kind of session. With nothing learnt, the longest idle is wanted last, as in LRU."""

    def __init__(self) -> None:
        self._pauses: deque[Pause] = deque(maxlen=tuning.RECENT_PAUSES)
        self._wanted_in_s: list[float] = []
        self._rare = False
        self._fitted_s = -inf

    def begin_pause(self, now_s: float) -> Pause | None:
        """Only a sample is followed, so that it reaches far enough back at any rate of turns."""
        if self._pauses and now_s < self._pauses[-1].start_s + tuning.PAUSE_SAMPLE_S:
            return None
        self._pauses.append(pause := Pause(now_s))
        return pause

    def wanted_in_s(self, idle_s: float, now_s: float) -> float:
        """The time for which such sessions have to be kept, for each one that comes back."""
        self._refit(now_s)
        span = bisect_right(_ENDS_S, idle_s)
        return self._wanted_in_s[span] if span < len(_ENDS_S) else inf

    def are_rare(self, now_s: float) -> bool:
        self._refit(now_s)
        return self._rare

    def _refit(self, now_s: float) -> None:
        if now_s < self._fitted_s + tuning.REFIT_PAUSES_S:
            return
        self._fitted_s = now_s
        hazards = self._hazards(now_s)
        self._wanted_in_s = [_least_time_a_hit(hazards, span) for span in range(len(hazards))]
        old = [p.length_s for p in self._pauses if p.start_s < now_s - tuning.SLOW_GAP_S]
        returns = len(old) - old.count(inf)
        self._rare = returns + 1 < tuning.LEAST_RETURN_SHARE * len(old)

    def _hazards(self, now_s: float) -> list[float]:
        """For each span, the share of the pauses that reach it which end in it (Kaplan-Meier)."""
        returned, stopped = [0] * (len(_ENDS_S) + 1), [0] * (len(_ENDS_S) + 1)
        for pause in self._pauses:
            span = bisect_right(_ENDS_S, min(pause.length_s, now_s - pause.start_s))
            stopped[span] += 1
            returned[span] += pause.length_s < inf
        reached = list(accumulate(reversed(stopped)))[::-1]
        weight = tuning.PRIOR_PAUSES
        return [
            (returned[span] + weight * width_s / (end_s + tuning.FIRST_GAP_S))
            / (reached[span] + weight)
            for span, (end_s, width_s) in enumerate(zip(_ENDS_S, _WIDTHS_S, strict=True))
        ]


def _least_time_a_hit(hazards: list[float], first: int) -> float:
    """Over all the times at which one could give up on it. This is the inverse Gittins index."""
    idle, kept_s, least_s = 1.0, 0.0, inf
    for hazard, width_s in zip(hazards[first:], _WIDTHS_S[first:], strict=True):
        kept_s += idle * width_s * (1 - hazard / 2)
        idle *= 1 - hazard
        least_s = min(least_s, kept_s / (1 - idle))
    return least_s
