"""The overdue lane, which keeps any request from waiting for ever."""

from collections.abc import Sequence

from sortedcontainers import SortedList

from scheduler_svc.core.request import Request
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.worker import Worker


class Lane:
    """Times each request's waits, and admits the longest waiters while there is room.

    Waits add up over a request's life, so being started and displaced over and over is no way
    to starve either. A member stays one until it ends.
    """

    def __init__(self, settings: CoreSettings) -> None:
        self.settings = settings
        self.members: dict[Request, int] = {}  # with the KV tokens that each counts for
        self._tokens = 0
        self._since: dict[Request, float] = {}  # when one unbroken wait would have begun
        self._clocks = SortedList[tuple[float, int, Request]]()

    def track(self, request: Request, waiting: bool, now_s: float) -> None:
        if waiting == (request in self._since):
            return
        if waiting:
            since_s = self._since[request] = now_s - request.waited_s
            self._clocks.add((since_s, request.serial, request))
        else:
            since_s = self._since.pop(request)
            self._clocks.remove((since_s, request.serial, request))
            request.waited_s = now_s - since_s

    def next_due_s(self, workers: Sequence[Worker]) -> float | None:
        """When the longest waiter may join. None until a member ends, if there is no room."""
        if not self._since:
            return None
        since_s, _, request = self._clocks[0]
        return since_s + self.settings.max_wait_s if self._has_room(request, workers) else None

    def longest_waiter(self) -> Request:
        return self._clocks[0][2]

    def add(self, request: Request) -> None:
        request.overdue = True
        self.members[request] = self._tokens_of(request)
        self._tokens += self.members[request]

    def discard(self, request: Request) -> None:
        request.overdue = False
        self._tokens -= self.members.pop(request, 0)

    def _tokens_of(self, request: Request) -> int:
        return min(request.limit, request.length + self.settings.reserve_clip_tokens)

    def _has_room(self, request: Request, workers: Sequence[Worker]) -> bool:
        if not self.members:
            return True
        share = self.settings.overdue_share
        slots = sum(worker.spec.max_sequences for worker in workers)
        tokens = sum(worker.spec.kv_blocks * worker.spec.block_tokens for worker in workers)
        return (
            len(self.members) + 1 <= share * slots
            and self._tokens + self._tokens_of(request) <= share * tokens
        )
