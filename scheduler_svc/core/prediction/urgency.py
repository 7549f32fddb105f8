"""The most urgent traffic that may come: what is declared, or has been seen of late."""

from collections import deque
from math import inf

from scheduler_svc.core import tuning
from scheduler_svc.core.settings import CoreSettings


class ExpectedUrgency:
    def __init__(self, settings: CoreSettings) -> None:
        # Each is later and less urgent than the one before, so the first is the window's least.
        self._seen: deque[tuple[float, int]] = deque()
        self.reconfigure(settings)

    def reconfigure(self, settings: CoreSettings) -> None:
        self._declared = min(map(settings.urgency, settings.priorities), default=inf)

    def observe(self, urgency: int, now_s: float) -> None:
        seen = self._seen
        while seen and seen[-1][1] >= urgency:
            seen.pop()
        seen.append((now_s + tuning.URGENT_MEMORY_S, urgency))
        while seen[0][0] <= now_s:
            seen.popleft()

    def most(self, now_s: float) -> float:
        recent = next((urgency for until_s, urgency in self._seen if until_s > now_s), inf)
        return min(self._declared, recent)
