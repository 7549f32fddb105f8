"""The order in which a tenant's batches get room under its rate limits."""

from typing import NamedTuple

from scheduler_svc.server import limits


class Cost(NamedTuple):
    requests: int = 0
    tokens: int = 0


class BatchTurns:
    """A refused batch keeps its place, or a batch of short lines would take all room as it came."""

    def __init__(self) -> None:
        # What each waits for, and the time at which it is forgotten.
        self._waiting: dict[str, tuple[Cost, float]] = {}

    def ahead_of(self, batch_id: str, now_s: float) -> Cost:
        """What the batches that go before it are waiting for."""
        requests = tokens = 0
        for other, (cost, until_s) in list(self._waiting.items()):
            if other == batch_id:
                break
            if now_s > until_s:
                del self._waiting[other]
            else:
                requests, tokens = requests + cost.requests, tokens + cost.tokens
        return Cost(requests, tokens)

    def wait(self, batch_id: str, cost: Cost, retry_at_s: float) -> None:
        if batch_id in self._waiting or len(self._waiting) < limits.MAX_WAITING_BATCHES:
            self._waiting[batch_id] = (cost, retry_at_s + limits.KEEP_TURN_S)

    def end_turn(self, batch_id: str) -> None:
        self._waiting.pop(batch_id, None)
