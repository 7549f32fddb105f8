"""The snapshots of requests that have ended, and whom the live ones have displaced."""

from collections import OrderedDict, deque
from collections.abc import Sequence

from grpc import StatusCode

from baton.telemetry.tracing import TraceIds
from scheduler_svc.core.cache.sessions import Session
from scheduler_svc.server.observability import limits
from scheduler_svc.server.observability.snapshot import RequestSnapshot, Victim
from scheduler_svc.server.requests.request import ServerRequest


class _Buffer:
    def __init__(self) -> None:
        self.snapshots: deque[RequestSnapshot] = deque()
        self._records = 0

    def add(self, snapshot: RequestSnapshot) -> list[RequestSnapshot]:
        """Returns the oldest, which no longer fit."""
        self.snapshots.append(snapshot)
        self._records += len(snapshot.history) + len(snapshot.victims)
        evicted, kept = [], self.snapshots
        while len(kept) > limits.MAX_SNAPSHOTS or self._records > limits.MAX_SNAPSHOT_RECORDS:
            evicted.append(oldest := kept.popleft())
            self._records -= len(oldest.history) + len(oldest.victims)
        return evicted


class History:
    """When a snapshot is no longer recent, it goes to a second buffer if it missed a target."""

    def __init__(self) -> None:
        self._recent, self._missed = _Buffer(), _Buffer()
        self._victims: dict[int, list[Victim]] = {}  # by the span of the live winner
        self._names: OrderedDict[Session, str] = OrderedDict()  # the latest last

    def __len__(self) -> int:
        return len(self._missed.snapshots) + len(self._recent.snapshots)

    def snapshots(self) -> list[RequestSnapshot]:
        return [*self._missed.snapshots, *self._recent.snapshots]

    def add(self, snapshot: RequestSnapshot) -> None:
        if snapshot.status and snapshot.status.code is StatusCode.UNAUTHENTICATED:
            return  # or a stranger could wipe the history
        if snapshot.victims:
            del self._victims[snapshot.ids.span_id]
        for evicted in self._recent.add(snapshot):
            if evicted.missed:
                self._missed.add(evicted)

    def session_of(self, request: ServerRequest) -> str:
        """A conversation that the core has recognised by its prefix goes by its first request."""
        turn = request.core_request.turn if request.core_request else None
        if request.params.session_id or turn is None:
            return request.params.session_id
        name = self._names.setdefault(turn.session, request.params.request_id)
        self._names.move_to_end(turn.session)
        if len(self._names) > limits.MAX_NAMED_CONVERSATIONS:
            self._names.popitem(last=False)
        return name

    def add_victim(self, victim: Victim) -> None:
        winner = victim.how.winner.tag
        assert isinstance(winner, TraceIds)
        victims = self._victims.setdefault(winner.span_id, [])
        if len(victims) < limits.MAX_VICTIMS:
            victims.append(victim)

    def victims_of(self, winner: TraceIds) -> Sequence[Victim]:
        return self._victims.get(winner.span_id, ())
