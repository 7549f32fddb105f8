"""The order in which a tenant's batches get room under its rate limits."""

from collections import Counter
from typing import NamedTuple

from scheduler_svc.server import limits


class Cost(NamedTuple):
    requests: int = 0
    tokens: int = 0


class _Place(NamedTuple):
    cost: Cost
    until_s: float


class BatchTurns:
    """A refused batch keeps its place, or a batch of short lines would take all room as it came."""

    def __init__(self) -> None:
        self._places: dict[str, _Place] = {}
        self._reserved: Counter[str] = Counter()  # tokens, by each batch's live lines

    def ahead_of(self, batch_id: str, now_s: float) -> Cost:
        """What the batches that go before it are waiting for."""
        requests = tokens = 0
        for other, (cost, until_s) in list(self._places.items()):
            if other == batch_id:
                break
            if now_s > until_s:
                del self._places[other]
            else:
                requests, tokens = requests + cost.requests, tokens + cost.tokens
        return Cost(requests, tokens)

    def reserve(self, batch_id: str, tokens: int) -> None:
        self._reserved[batch_id] += tokens
        if not self._reserved[batch_id]:
            del self._reserved[batch_id]

    def wait(self, batch_id: str, cost: Cost, token_limit: int, retry_at_s: float) -> None:
        cost = Cost(cost.requests, min(cost.tokens, token_limit))
        if token_limit and self._reserved[batch_id] + cost.tokens > token_limit:
            self.end_turn(batch_id)  # it waits for its own lines, which no other batch can hasten
        elif batch_id in self._places or len(self._places) < limits.MAX_WAITING_BATCHES:
            self._places[batch_id] = _Place(cost, retry_at_s + limits.KEEP_TURN_S)

    def end_turn(self, batch_id: str) -> None:
        self._places.pop(batch_id, None)
