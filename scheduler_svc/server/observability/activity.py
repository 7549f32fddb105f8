"""What one model has done in the last few seconds."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from math import ceil
from statistics import fmean, median_low
from time import time
from typing import NamedTuple

from baton.v1 import insight_pb2 as pb
from scheduler_svc.core.messages import Step
from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.core.state.reasons import Reused
from scheduler_svc.server.observability import limits
from scheduler_svc.server.observability.autoscaling import Demand, Rates
from scheduler_svc.server.observability.snapshot import RequestSnapshot, Victim
from scheduler_svc.server.requests.model import Model

WINDOW_S = 15.0
_STEPS = 64


class _Latency(NamedTuple):
    at_s: float
    priority: int
    ms: float
    target_ms: float


class Activity:
    def __init__(self, model: Model, now_s: float) -> None:
        self.demand = Demand()
        self.victims: deque[Victim] = deque(maxlen=limits.MAX_RECENT_PREEMPTIONS)
        self._model, self._core = model, model.core
        self._totals = dict.fromkeys(Rates._fields, 0)
        self._cache = dict.fromkeys(pb.CacheCounts.DESCRIPTOR.fields_by_name, 0)
        self._earlier = deque([(now_s, self._totals | self._cache)])
        self._ttfts: deque[_Latency] = deque(maxlen=limits.MAX_LATENCIES)
        self._tpots: deque[_Latency] = deque(maxlen=limits.MAX_LATENCIES)
        self._last_steps: dict[str, tuple[Step, float]] = {}  # with when each was first seen

    def planned(self, plan: Plan) -> None:
        self._totals["output_tokens"] += plan.output_tokens
        self._totals["prefilled_tokens"] += plan.prefilled_tokens
        for copy in plan.block_copies:
            self._cache[f"{copy.route}_bytes"] += copy.bytes

    def prompt(self, reused: Reused) -> None:
        self._cache["device_tokens"] += reused.device_tokens
        self._cache["host_tokens"] += reused.host_tokens
        self._cache["pulled_tokens"] += reused.pulled_tokens
        self._cache["computed_tokens"] += reused.computed_tokens

    def began(self, request: Request, ttft_ms: float | None, now_s: float) -> None:
        self._totals["began"] += 1
        self._totals["prompt_tokens"] += request.prompt_tokens
        if ttft_ms is not None:
            self._ttfts.append(_Latency(now_s, request.priority, ttft_ms, request.ttft_slo_ms))

    def ended(self, snapshot: RequestSnapshot) -> None:
        self._totals["ended"] += 1
        self._totals["finished"] += snapshot.ttft_ms is not None or snapshot.whole
        at_s, priority = snapshot.end_s, snapshot.priority
        if snapshot.tpot_ms is not None:
            self._tpots.append(_Latency(at_s, priority, snapshot.tpot_ms, snapshot.tpot_slo_ms))
        elif snapshot.ttft_ms is None and snapshot.missed_ttft:
            self._ttfts.append(_Latency(at_s, priority, snapshot.duration_ms, snapshot.ttft_slo_ms))

    def tick(self, now_s: float) -> None:
        """Call it once a second."""
        self._earlier.append((now_s, self._totals | self._cache))
        while self._earlier[1][0] < now_s - WINDOW_S:
            self._earlier.popleft()
        self._note_steps(now_s)
        self.demand.sample(self._core.state, self._rates(now_s))

    def describe(self, name: str, now_s: float) -> pb.ModelActivity:
        """All but the queues."""
        rates = self._rates(now_s)
        self._note_steps(now_s)
        workers = sorted(self._core.workers, key=lambda worker: worker.name)
        _, before = self._earlier[0]
        recent = {field: total - before[field] for field, total in self._cache.items()}
        return pb.ModelActivity(
            name=name,
            requests_per_s=rates.ended,
            prompt_tokens_per_s=rates.prefilled_tokens,
            output_tokens_per_s=rates.output_tokens,
            priorities=self._priorities(now_s),
            workers=[self._worker(worker, now_s) for worker in workers],
            preemptions=[_preemption(each, time() - now_s) for each in reversed(self.victims)],
            recent_cache=pb.CacheCounts(**recent),
            total_cache=pb.CacheCounts(**self._cache),
        )

    def _rates(self, now_s: float) -> Rates:
        since_s, before = self._earlier[0]
        seconds = max(1.0, now_s - since_s)
        return Rates(*((total - before[name]) / seconds for name, total in self._totals.items()))

    def _priorities(self, now_s: float) -> Iterator[pb.PriorityActivity]:
        ttfts, tpots = _by_priority(self._ttfts, now_s), _by_priority(self._tpots, now_s)
        for priority in sorted({*ttfts, *tpots}, key=self._model.settings.urgency):
            ttft, tpot = _summary(ttfts[priority]), _summary(tpots[priority])
            yield pb.PriorityActivity(priority=priority, ttft=ttft, tpot=tpot)

    def _note_steps(self, now_s: float) -> None:
        known, self._last_steps = self._last_steps, {}
        for worker in self._core.workers:
            if worker.steps:
                seen, step = known.get(worker.name), worker.steps[-1]
                self._last_steps[worker.name] = seen if seen and seen[0] is step else (step, now_s)

    def _worker(self, worker: Worker, now_s: float) -> pb.WorkerActivity:
        seen = self._last_steps.get(worker.name)
        if seen is None or seen[1] < now_s - WINDOW_S:
            return pb.WorkerActivity(name=worker.name)
        steps = list(islice(reversed(worker.steps), _STEPS))
        weights = [step.stands_for for step in steps]
        return pb.WorkerActivity(
            name=worker.name,
            step_ms=fmean([step.duration_ms for step in steps], weights),
            decodes=fmean([step.shape.decodes for step in steps], weights),
            chunk_tokens=fmean([step.shape.chunk_tokens for step in steps], weights),
        )


def _by_priority(latencies: Sequence[_Latency], now_s: float) -> dict[int, list[_Latency]]:
    groups = defaultdict(list)
    for latency in latencies:
        if latency.at_s >= now_s - WINDOW_S:
            groups[latency.priority].append(latency)
    return groups


def _summary(latencies: Sequence[_Latency]) -> pb.Latency:
    if not latencies:
        return pb.Latency()
    times_ms = sorted(latency.ms for latency in latencies)
    p50_ms, p99_ms = (times_ms[ceil(share * len(times_ms)) - 1] for share in (0.5, 0.99))
    summary = pb.Latency(count=len(times_ms), p50_ms=p50_ms, p99_ms=p99_ms)
    if judged := [latency for latency in latencies if latency.target_ms]:
        summary.target_ms = median_low(latency.target_ms for latency in judged)
        summary.attainment = fmean(latency.ms <= latency.target_ms for latency in judged)
    return summary


def _preemption(victim: Victim, epoch_s: float) -> pb.PreemptionActivity:
    return pb.PreemptionActivity(
        at_unix_s=victim.at_s + epoch_s,
        victim=victim.request.id,
        victim_priority=victim.request.priority,
        winner=victim.how.winner.id,
        winner_priority=victim.how.winner.priority,
        mode=str(victim.how.mode),
        worker=victim.how.worker,
    )
