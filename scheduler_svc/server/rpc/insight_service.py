"""InsightService: what `baton explain` and `baton top` call."""

import heapq
from collections.abc import Callable
from math import inf
from time import monotonic, time

from grpc import StatusCode

from baton.telemetry.tracing import TraceIds
from baton.threads import off_loop
from baton.v1 import insight_pb2 as pb
from scheduler_svc.server import checks
from scheduler_svc.server.errors import invalid, refusal
from scheduler_svc.server.observability.activity import WINDOW_S
from scheduler_svc.server.observability.explain import lines_of
from scheduler_svc.server.observability.limits import MAX_LISTED_SNAPSHOTS
from scheduler_svc.server.observability.metrics.queue_stats import QueueStats, in_slices
from scheduler_svc.server.observability.observer import StatsObserver
from scheduler_svc.server.observability.snapshot import RequestSnapshot, snapshot_of
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.rpc.handlers import Context

_Score = Callable[[RequestSnapshot], float | None]  # None rules a request out
_Known = RequestSnapshot | ServerRequest

_USUAL_COUNT = 10
_SLOWNESS: dict[int, _Score] = {
    pb.SLOWNESS_UNSPECIFIED: lambda snapshot: snapshot.awaited_ms,
    pb.SLOWNESS_TTFT: lambda snapshot: snapshot.awaited_ms,
    pb.SLOWNESS_TPOT: lambda snapshot: snapshot.tpot_ms,
    pb.SLOWNESS_DURATION: lambda snapshot: snapshot.duration_ms,
}


class InsightService:
    def __init__(
        self, observer: StatsObserver, manager: RequestManager, queue_stats: QueueStats
    ) -> None:
        self._observer = observer
        self._session_of = observer.history.session_of
        self._manager = manager
        self._queue_stats = queue_stats

    async def Explain(self, query: pb.ExplainRequest, _: Context) -> pb.ExplainResponse:
        if query.session_id and query.request_id:
            raise invalid("give either request_id or session_id")
        session = checks.name("session_id", query.session_id)
        name = checks.name("request_id", query.request_id, required=not session)
        tenant = query.tenant if query.HasField("tenant") else None
        trace_id = _as_trace_id(name)

        def is_named(request_id: str, ids: TraceIds, session_id: str) -> bool:
            return (
                session_id == session if session else request_id == name or ids.trace_id == trace_id
            )

        def later_first(snapshot: RequestSnapshot) -> float | None:
            named = is_named(snapshot.request_id, snapshot.ids, snapshot.session_id)
            return snapshot.arrival_s if named and tenant in (None, snapshot.tenant) else None

        def may_be(request: ServerRequest) -> bool:
            return is_named(request.params.request_id, request.trace, self._session_of(request))

        snapshots = await self._best(MAX_LISTED_SNAPSHOTS, later_first, may_be)
        if not snapshots:
            whose = "" if tenant is None else f" of the tenant {tenant!r}"
            what = f"session {session!r}" if session else f"id or trace id {name!r}"
            raise refusal(StatusCode.NOT_FOUND, f"no live or recent request{whose} has the {what}")
        return pb.ExplainResponse(stories=await off_loop(lambda: [*map(_story, snapshots[::-1])]))

    async def ListSlowest(self, query: pb.ListSlowestRequest, _: Context) -> pb.ListSlowestResponse:
        if query.count > MAX_LISTED_SNAPSHOTS:
            raise invalid(f"count must be at most {MAX_LISTED_SNAPSHOTS}, not {query.count}")
        if (measure := _SLOWNESS.get(query.by)) is None:
            raise invalid(f"by must be one of {', '.join(pb.Slowness.keys())}, not {query.by}")
        if not 0 <= query.since_unix_s <= (query.until_unix_s or inf):
            raise invalid("since_unix_s must be from 0 to until_unix_s")
        tenant = query.tenant if query.HasField("tenant") else None
        epoch_s = time() - monotonic()
        since_s, until_s = query.since_unix_s - epoch_s, (query.until_unix_s or inf) - epoch_s

        def slowness(snapshot: RequestSnapshot) -> float | None:
            within = snapshot.end_s >= since_s and snapshot.arrival_s <= until_s
            return measure(snapshot) if within and tenant in (None, snapshot.tenant) else None

        def of_tenant(request: ServerRequest) -> bool:
            return tenant in (None, request.params.tenant)

        slowest = await self._best(query.count or _USUAL_COUNT, slowness, of_tenant)
        return pb.ListSlowestResponse(stories=await off_loop(lambda: [*map(_story, slowest)]))

    async def GetActivity(self, _: pb.GetActivityRequest, __: Context) -> pb.GetActivityResponse:
        counts, now_s = await self._queue_stats.take(), monotonic()
        models = {
            model.name: self._observer.activity(model).describe(model.name, now_s)
            for model in self._manager.models
        }
        urgency = self._manager.core_settings.urgency
        for group in sorted(counts, key=lambda g: (inf if g[1] is None else urgency(g[1]), g[2])):
            (name, priority, tenant), count = group, counts[group]
            if name in models:
                models[name].queues.add(
                    priority=priority,
                    tenant=tenant,
                    waiting=count.waiting,
                    running=count.running,
                    oldest_ms=count.age_s(now_s) * 1000,
                )
        return pb.GetActivityResponse(window_s=WINDOW_S, models=models.values())

    async def _best(
        self, count: int, score: _Score, may_be: Callable[[ServerRequest], bool]
    ) -> list[RequestSnapshot]:
        """The live and recent requests that score highest, in that order."""
        best: list[tuple[float, _Known]] = []
        known: list[_Known] = [*self._observer.history.snapshots(), *self._manager.live()]
        async for some in in_slices(known):
            now_s = monotonic()
            for each in some:
                if isinstance(each, RequestSnapshot):
                    value = score(each)
                elif may_be(each):
                    value = score(snapshot_of(each, now_s, self._session_of(each)))
                else:
                    continue
                if value is not None:
                    best.append((value, each))
            best = heapq.nlargest(count, best, key=lambda pair: pair[0])
        return [self._full_snapshot(each) for _, each in best]

    def _full_snapshot(self, request: _Known) -> RequestSnapshot:
        if isinstance(request, RequestSnapshot):
            return request
        victims = tuple(self._observer.history.victims_of(request.trace))
        last_wait = "" if request.status else request.why_waiting()
        snapshot = snapshot_of(request, monotonic(), self._session_of(request), last_wait, victims)
        return snapshot._replace(history=tuple(snapshot.history))  # the core goes on writing to it


def _as_trace_id(name: str) -> int | None:
    """Jaeger leaves out leading zeros."""
    is_hex = 16 <= len(name) <= 32 and all(each in "0123456789abcdef" for each in name.lower())
    return int(name, 16) if is_hex else None


def _story(snapshot: RequestSnapshot) -> pb.Story:
    summary = pb.RequestSummary(
        request_id=snapshot.request_id,
        tenant=snapshot.tenant,
        model=snapshot.model,
        priority=snapshot.priority,
        trace_id=snapshot.ids.trace_hex,
        arrival_unix_s=snapshot.arrival_s + time() - monotonic(),
        live=snapshot.status is None,
        state=snapshot.state,
        duration_ms=snapshot.duration_ms,
        ttft_ms=snapshot.ttft_ms,
        tpot_ms=snapshot.tpot_ms,
        # A resumed answer had its first token from another call.
        ttft_slo_ms=0 if snapshot.resumed else snapshot.ttft_slo_ms,
        tpot_slo_ms=snapshot.tpot_slo_ms,
        missed=snapshot.missed,
        prompt_tokens=snapshot.prompt_tokens,
        output_tokens=snapshot.output_tokens,
        preemptions=snapshot.preemptions,
        session_id=snapshot.session_id,
        cached_tokens=snapshot.cached_tokens,
    )
    return pb.Story(summary=summary, lines=lines_of(snapshot))
