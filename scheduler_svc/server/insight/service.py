"""InsightService: what `baton explain` and `baton top` call."""

import heapq
from collections.abc import Callable
from math import inf
from time import monotonic, time

from grpc import StatusCode

from baton.v1 import insight_pb2 as pb
from scheduler_svc.server import checks
from scheduler_svc.server.desk import Desk
from scheduler_svc.server.errors import Context, invalid, refusal
from scheduler_svc.server.insight import Insight
from scheduler_svc.server.insight.activity import WINDOW_S
from scheduler_svc.server.insight.census import Census, in_slices
from scheduler_svc.server.insight.limits import MAX_LISTED_STORIES
from scheduler_svc.server.insight.sentences import lines_of
from scheduler_svc.server.insight.story import Story, story_of
from scheduler_svc.server.job import Job
from scheduler_svc.server.threads import off_loop

_USUAL_COUNT = 10
_SLOWNESS: dict[int, Callable[[Story], float | None]] = {
    pb.SLOWNESS_UNSPECIFIED: lambda story: story.awaited_ms,
    pb.SLOWNESS_TTFT: lambda story: story.awaited_ms,
    pb.SLOWNESS_TPOT: lambda story: story.tpot_ms,
    pb.SLOWNESS_DURATION: lambda story: story.duration_ms,
}


class InsightService:
    def __init__(self, insight: Insight, desk: Desk, census: Census) -> None:
        self._insight = insight
        self._desk = desk
        self._census = census

    async def Explain(self, request: pb.ExplainRequest, _: Context) -> pb.ExplainResponse:
        name = checks.name("request_id", request.request_id, required=True)
        tenant = request.tenant if request.HasField("tenant") else None
        trace_id = _as_trace_id(name)

        def later_first(story: Story) -> float | None:
            named = story.request_id == name or story.ids.trace_id == trace_id
            return story.arrival_s if named and tenant in (None, story.tenant) else None

        def may_be(job: Job) -> bool:
            return job.ask.request_id == name or job.trace.trace_id == trace_id

        stories = await self._best(MAX_LISTED_STORIES, later_first, may_be)
        if not stories:
            whose = "" if tenant is None else f" of the tenant {tenant!r}"
            message = f"no live or recent request{whose} has the id or trace id {name!r}"
            raise refusal(StatusCode.NOT_FOUND, message)
        return pb.ExplainResponse(stories=await _told(stories[::-1]))

    async def ListSlowest(
        self, request: pb.ListSlowestRequest, _: Context
    ) -> pb.ListSlowestResponse:
        if request.count > MAX_LISTED_STORIES:
            raise invalid(f"count must be at most {MAX_LISTED_STORIES}, not {request.count}")
        if (measure := _SLOWNESS.get(request.by)) is None:
            raise invalid(f"by must be one of {', '.join(pb.Slowness.keys())}, not {request.by}")
        if not 0 <= request.since_unix_s <= (request.until_unix_s or inf):
            raise invalid("since_unix_s must be from 0 to until_unix_s")
        tenant = request.tenant if request.HasField("tenant") else None
        epoch_s = time() - monotonic()
        since_s, until_s = request.since_unix_s - epoch_s, (request.until_unix_s or inf) - epoch_s

        def slowness(story: Story) -> float | None:
            within = story.end_s >= since_s and story.arrival_s <= until_s
            return measure(story) if within and tenant in (None, story.tenant) else None

        count = request.count or _USUAL_COUNT
        stories = await self._best(count, slowness, lambda job: tenant in (None, job.ask.tenant))
        return pb.ListSlowestResponse(stories=await _told(stories))

    async def GetActivity(self, _: pb.GetActivityRequest, __: Context) -> pb.GetActivityResponse:
        counts, now_s = await self._census.take(), monotonic()
        models = {
            model.name: self._insight.activity(model).describe(model.name, now_s)
            for model in self._desk.models
        }
        urgency = self._desk.core_settings.urgency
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
        self, count: int, score: Callable[[Story], float | None], may_be: Callable[[Job], bool]
    ) -> list[Story]:
        """The live and recent stories that score highest, in that order. None rules one out."""
        best: list[tuple[float, Story | Job]] = []
        known: list[Story | Job] = [*self._insight.history.stories(), *self._desk.live()]
        async for some in in_slices(known):
            now_s = monotonic()
            for each in some:
                if isinstance(each, Story) or may_be(each):
                    value = score(each if isinstance(each, Story) else story_of(each, now_s))
                    if value is not None:
                        best.append((value, each))
            best = heapq.nlargest(count, best, key=lambda pair: pair[0])
        return [each if isinstance(each, Story) else self._live_story(each) for _, each in best]

    def _live_story(self, job: Job) -> Story:
        victims = tuple(self._insight.history.victims_of(job.trace))
        story = story_of(job, monotonic(), "" if job.ending else job.why_waiting(), victims)
        return story._replace(history=tuple(story.history))  # the core goes on writing to it


def _as_trace_id(name: str) -> int | None:
    """Jaeger leaves out leading zeros."""
    is_hex = 16 <= len(name) <= 32 and all(each in "0123456789abcdef" for each in name.lower())
    return int(name, 16) if is_hex else None


async def _told(stories: list[Story]) -> list[pb.Story]:
    return await off_loop(
        lambda: [pb.Story(summary=_summary(story), lines=lines_of(story)) for story in stories]
    )


def _summary(story: Story) -> pb.RequestSummary:
    return pb.RequestSummary(
        request_id=story.request_id,
        tenant=story.tenant,
        model=story.model,
        priority=story.priority,
        trace_id=story.ids.trace_hex,
        arrival_unix_s=story.arrival_s + time() - monotonic(),
        live=story.ending is None,
        state=story.state,
        duration_ms=story.duration_ms,
        ttft_ms=story.ttft_ms,
        tpot_ms=story.tpot_ms,
        ttft_slo_ms=0 if story.resumed else story.ttft_slo_ms,  # another call had the first token
        tpot_slo_ms=story.tpot_slo_ms,
        missed=story.missed,
        prompt_tokens=story.prompt_tokens,
        output_tokens=story.output_tokens,
        preemptions=story.preemptions,
    )
