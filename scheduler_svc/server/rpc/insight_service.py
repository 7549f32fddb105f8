"""InsightService: what `baton explain` and `baton top` call."""

import heapq
from collections.abc import Callable
from math import inf
from time import monotonic, time

from grpc import StatusCode

from baton.v1 import insight_pb2 as pb
from scheduler_svc.server import checks
from scheduler_svc.server.errors import Context, invalid, refusal
from scheduler_svc.server.observability.activity import WINDOW_S
from scheduler_svc.server.observability.explain import lines_of
from scheduler_svc.server.observability.limits import MAX_LISTED_SNAPSHOTS
from scheduler_svc.server.observability.observer import StatsObserver
from scheduler_svc.server.observability.queue_stats import QueueStats, in_slices
from scheduler_svc.server.observability.snapshot import RequestSnapshot, snapshot_of
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.request import ServerRequest
from scheduler_svc.server.threads import off_loop

_USUAL_COUNT = 10
_SLOWNESS: dict[int, Callable[[RequestSnapshot], float | None]] = {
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
        self._manager = manager
        self._queue_stats = queue_stats

    async def Explain(self, query: pb.ExplainRequest, _: Context) -> pb.ExplainResponse:
        name = checks.name("request_id", query.request_id, required=True)
        tenant = query.tenant if query.HasField("tenant") else None
        trace_id = _as_trace_id(name)

        def later_first(snapshot: RequestSnapshot) -> float | None:
            named = snapshot.request_id == name or snapshot.ids.trace_id == trace_id
            return snapshot.arrival_s if named and tenant in (None, snapshot.tenant) else None

        def may_be(request: ServerRequest) -> bool:
            return request.params.request_id == name or request.trace.trace_id == trace_id

        snapshots = await self._best(MAX_LISTED_SNAPSHOTS, later_first, may_be)
        if not snapshots:
            whose = "" if tenant is None else f" of the tenant {tenant!r}"
            message = f"no live or recent request{whose} has the id or trace id {name!r}"
            raise refusal(StatusCode.NOT_FOUND, message)
        return pb.ExplainResponse(stories=await _told(snapshots[::-1]))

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

        count = query.count or _USUAL_COUNT
        snapshots = await self._best(
            count, slowness, lambda request: tenant in (None, request.params.tenant)
        )
        return pb.ListSlowestResponse(stories=await _told(snapshots))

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
        self,
        count: int,
        score: Callable[[RequestSnapshot], float | None],
        may_be: Callable[[ServerRequest], bool],
    ) -> list[RequestSnapshot]:
        """The live and recent snapshots that score highest, in that order. None rules one out."""
        best: list[tuple[float, RequestSnapshot | ServerRequest]] = []
        known: list[RequestSnapshot | ServerRequest] = [
            *self._observer.history.snapshots(),
            *self._manager.live(),
        ]
        async for some in in_slices(known):
            now_s = monotonic()
            for each in some:
                if isinstance(each, RequestSnapshot) or may_be(each):
                    value = score(
                        each if isinstance(each, RequestSnapshot) else snapshot_of(each, now_s)
                    )
                    if value is not None:
                        best.append((value, each))
            best = heapq.nlargest(count, best, key=lambda pair: pair[0])
        return [
            each if isinstance(each, RequestSnapshot) else self._live_snapshot(each)
            for _, each in best
        ]

    def _live_snapshot(self, request: ServerRequest) -> RequestSnapshot:
        victims = tuple(self._observer.history.victims_of(request.trace))
        snapshot = snapshot_of(
            request, monotonic(), "" if request.status else request.why_waiting(), victims
        )
        return snapshot._replace(history=tuple(snapshot.history))  # the core goes on writing to it


def _as_trace_id(name: str) -> int | None:
    """Jaeger leaves out leading zeros."""
    is_hex = 16 <= len(name) <= 32 and all(each in "0123456789abcdef" for each in name.lower())
    return int(name, 16) if is_hex else None


async def _told(snapshots: list[RequestSnapshot]) -> list[pb.Story]:
    return await off_loop(
        lambda: [
            pb.Story(summary=_summary(snapshot), lines=lines_of(snapshot)) for snapshot in snapshots
        ]
    )


def _summary(snapshot: RequestSnapshot) -> pb.RequestSummary:
    return pb.RequestSummary(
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
        ttft_slo_ms=0
        if snapshot.resumed
        else snapshot.ttft_slo_ms,  # another call had the first token
        tpot_slo_ms=snapshot.tpot_slo_ms,
        missed=snapshot.missed,
        prompt_tokens=snapshot.prompt_tokens,
        output_tokens=snapshot.output_tokens,
        preemptions=snapshot.preemptions,
    )
