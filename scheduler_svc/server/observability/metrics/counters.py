"""The counters and histograms. They are plain numbers, as only the loop touches them."""

from bisect import bisect_left
from collections.abc import Collection
from itertools import product

from grpc import StatusCode

from scheduler_svc.core.cache.copies import Route
from scheduler_svc.core.messages import UpdateKind
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.core.state.reasons import Miss, Mode, Reused
from scheduler_svc.server.observability import tiers
from scheduler_svc.server.observability.metrics import catalog
from scheduler_svc.server.observability.metrics.catalog import Kind, Labels, Metric, Readings
from scheduler_svc.server.observability.metrics.labels import LabelLimiter, LabelSet
from scheduler_svc.server.observability.snapshot import CUT_OFF, RequestSnapshot
from scheduler_svc.server.requests.params import RequestParams

_STATUSES = {code: code.name.lower() for code in StatusCode}
_RATE_LIMITED, _DEFERRED = "rate_limited", "deferred"
_COPIES = {
    UpdateKind.PULLED: "pull",
    UpdateKind.PULL_FAILED: "failed_pull",
    UpdateKind.SWAPPED_OUT: "swap_out",
    UpdateKind.SWAPPED_IN: "swap_in",
}
# `rate()` misses the event with which a series appears, so these series begin at zero.
_EXPECTED: dict[str, Collection[str]] = {
    "status": (
        *("ok", "cancelled", "deadline_exceeded", "resource_exhausted", "internal"),
        *(_RATE_LIMITED, _DEFERRED),
    ),
    "latency": ("ttft", "tpot"),
    "result": ("met", "missed"),
    "mode": tuple(map(str, Mode)),
    "kind": _COPIES.values(),
    "tier": (tiers.DEVICE, tiers.HOST, tiers.REMOTE),
    "route": tuple(map(str, Route)),
    "reason": tuple(map(str, Miss)),
}


class Counters:
    def __init__(self) -> None:
        self.labels = LabelLimiter()
        self._series: Readings = {m: {} for m in catalog.ALL if m.kind is not Kind.GAUGE}
        self._numbers(catalog.LOOP_LAG, ())

    def read(self) -> Readings:
        return {
            metric: {labels: numbers.copy() for labels, numbers in series.items()}
            for metric, series in self._series.items()
        }

    def label_set(
        self, model: str | None, priority: int | None, tenant: str, claim: bool = True
    ) -> LabelSet:
        """Only a request that was accepted may `claim` a label's value for good."""
        label_set = self.labels.bound(model, priority, tenant, claim)
        if label_set not in self.labels.label_sets:
            self.labels.label_sets.add(label_set)
            values = _EXPECTED | {
                "model": label_set[:1],
                "priority": label_set[1:2],
                "tenant": label_set[2:],
            }
            for metric in self._series:
                for labels in product(*(values[name] for name in metric.labels)):
                    self._numbers(metric, labels)
        return label_set

    def keep_models(self, names: Collection[str]) -> None:
        """Frees the label and the series of any model that has been forgotten."""
        for gone in self.labels.models.values.difference(names):
            self.labels.models.values.remove(gone)
            self.labels.label_sets -= {each for each in self.labels.label_sets if each[0] == gone}
            for series in self._series.values():
                for labels in [labels for labels in series if labels[:1] == (gone,)]:
                    del series[labels]

    def planned(self, name: str, plan: Plan) -> None:
        model = (self.labels.models.label(name),)
        if plan.output_tokens:
            self._add(catalog.OUTPUT_TOKENS, model, plan.output_tokens)
        if plan.prefilled_tokens:
            self._add(catalog.PREFILLED_TOKENS, model, plan.prefilled_tokens)
        if plan.wasted_tokens:
            self._add(catalog.WASTED_TOKENS, model, plan.wasted_tokens)
        for victim, how in plan.preempted:
            label_set = self.label_set(name, victim.priority, victim.tenant)
            self._add(catalog.PREEMPTIONS, (*label_set[:2], str(how.mode)))
        for copy in plan.copies:
            labels = (*model, _COPIES[copy.kind])
            self.observe(catalog.TRANSFERS, labels, copy.duration_ms / 1000)
            self._add(catalog.TRANSFER_TOKENS, labels, copy.tokens)
        for moved in plan.block_copies:
            labels = (*model, str(moved.route))
            self.observe(catalog.CACHE_COPIES, labels, moved.duration_ms / 1000)
            self._add(catalog.CACHE_MOVED, labels, moved.bytes)
            self._add(catalog.CACHE_SHORT_COPIES, labels, not moved.complete)

    def began(self, model: str, request: Request, ttft_ms: float | None) -> None:
        if ttft_ms is not None:
            label_set = self.label_set(model, request.priority, request.tenant)
            self.observe(catalog.TTFT, label_set[:2], ttft_ms / 1000)
            self._judge(label_set, "ttft", ttft_ms, request.ttft_slo_ms)

    def prompt(self, model: str, request: Request, reused: Reused) -> None:
        label_set = self.label_set(model, request.priority, request.tenant)
        self._add(catalog.PROMPT_TOKENS, label_set, request.prompt_tokens)
        self._add(catalog.CACHED_TOKENS, label_set, request.cached_tokens)
        name = label_set[0]
        if request.cached_tokens:
            self._add(catalog.CACHE_HITS, (name, tiers.DEVICE), reused.device_tokens)
            self._add(catalog.CACHE_HITS, (name, tiers.HOST), reused.host_tokens)
            self._add(catalog.CACHE_HITS, (name, tiers.REMOTE), reused.pulled_tokens)
        if reused.miss:
            self._add(catalog.CACHE_MISSES, (name, str(reused.miss)))

    def rate_limited(self, params: RequestParams) -> None:
        """It may have been refused before its model was looked up."""
        model = params.model if params.model in self.labels.models.values else None
        label_set = self.label_set(model, params.priority, params.tenant, claim=False)
        self._add(catalog.REQUESTS, (*label_set, _DEFERRED if params.batch_id else _RATE_LIMITED))

    def ended(self, model: str | None, snapshot: RequestSnapshot, accepted: bool) -> None:
        assert snapshot.status is not None
        code = snapshot.status.code
        label_set = self.label_set(model, snapshot.priority, snapshot.tenant, claim=accepted)
        self._add(catalog.REQUESTS, (*label_set, _STATUSES[code]))
        if (snapshot.ttft_ms is not None or snapshot.whole) and code not in CUT_OFF:
            self._add(catalog.ANSWER_TOKENS, label_set, snapshot.output_tokens)
        if code is StatusCode.OK:
            self.observe(catalog.DURATION, label_set[:2], snapshot.end_s - snapshot.arrival_s)
        if snapshot.tpot_ms is not None:
            self.observe(catalog.TPOT, label_set[:2], snapshot.tpot_ms / 1000)
            self._judge(label_set, "tpot", snapshot.tpot_ms, snapshot.tpot_slo_ms)
        elif snapshot.ttft_ms is None and snapshot.missed_ttft:
            self._judge(label_set, "ttft", snapshot.duration_ms, snapshot.ttft_slo_ms)

    def observe(self, metric: Metric, labels: Labels, value: float) -> None:
        numbers = self._numbers(metric, labels)
        numbers[bisect_left(metric.bounds, value)] += 1
        numbers[-1] += value

    def _judge(self, label_set: LabelSet, latency: str, ms: float, target_ms: float) -> None:
        if target_ms:
            result = "met" if ms <= target_ms else "missed"
            self._add(catalog.TARGETS, (*label_set, latency, result))

    def _add(self, metric: Metric, labels: Labels, amount: float = 1) -> None:
        self._numbers(metric, labels)[0] += amount

    def _numbers(self, metric: Metric, labels: Labels) -> list[float]:
        series = self._series[metric]
        if (numbers := series.get(labels)) is None:
            numbers = series[labels] = [0.0] * (len(metric.bounds) + 2 if metric.bounds else 1)
        return numbers
