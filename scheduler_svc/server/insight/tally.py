"""The counters and histograms. They are plain numbers, as only the loop touches them."""

from bisect import bisect_left
from collections.abc import Collection
from itertools import product

from grpc import StatusCode

from scheduler_svc.core.messages import Plan, UpdateKind
from scheduler_svc.core.reasons import Mode
from scheduler_svc.core.request import Request
from scheduler_svc.server.insight import metrics
from scheduler_svc.server.insight.labels import Flow, FlowLabels
from scheduler_svc.server.insight.metrics import Kind, Labels, Metric, Readings
from scheduler_svc.server.insight.story import CUT_OFF, Story

_STATUSES = {code: code.name.lower() for code in StatusCode}
_COPIES = {
    UpdateKind.PULLED: "pull",
    UpdateKind.PULL_FAILED: "failed_pull",
    UpdateKind.SWAPPED_OUT: "swap_out",
    UpdateKind.SWAPPED_IN: "swap_in",
}
# `rate()` misses the event with which a series appears, so these series begin at zero.
_EXPECTED: dict[str, Collection[str]] = {
    "status": ("ok", "cancelled", "deadline_exceeded", "resource_exhausted", "internal"),
    "latency": ("ttft", "tpot"),
    "result": ("met", "missed"),
    "mode": tuple(map(str, Mode)),
    "kind": _COPIES.values(),
}


class Tally:
    def __init__(self) -> None:
        self.labels = FlowLabels()
        self._series: Readings = {m: {} for m in metrics.ALL if m.kind is not Kind.GAUGE}
        self._numbers(metrics.LOOP_LAG, ())

    def read(self) -> Readings:
        return {
            metric: {labels: numbers.copy() for labels, numbers in series.items()}
            for metric, series in self._series.items()
        }

    def flow(
        self, model: str | None, priority: int | None, tenant: str, claim: bool = True
    ) -> Flow:
        """Only a request that was accepted may `claim` a label's value for good."""
        flow = self.labels.flow(model, priority, tenant, claim)
        if flow not in self.labels.flows:
            self.labels.flows.add(flow)
            values = _EXPECTED | {"model": flow[:1], "priority": flow[1:2], "tenant": flow[2:]}
            for metric in self._series:
                for labels in product(*(values[name] for name in metric.labels)):
                    self._numbers(metric, labels)
        return flow

    def keep_models(self, names: Collection[str]) -> None:
        """Frees the label and the series of any model that has been forgotten."""
        for gone in self.labels.models.values.difference(names):
            self.labels.models.values.remove(gone)
            self.labels.flows -= {flow for flow in self.labels.flows if flow[0] == gone}
            for series in self._series.values():
                for labels in [labels for labels in series if labels[:1] == (gone,)]:
                    del series[labels]

    def planned(self, name: str, plan: Plan) -> None:
        model = (self.labels.models.label(name),)
        if plan.output_tokens:
            self._add(metrics.OUTPUT_TOKENS, model, plan.output_tokens)
        if plan.prefilled_tokens:
            self._add(metrics.PREFILLED_TOKENS, model, plan.prefilled_tokens)
        if plan.wasted_tokens:
            self._add(metrics.WASTED_TOKENS, model, plan.wasted_tokens)
        for victim, how in plan.preempted:
            flow = self.flow(name, victim.priority, victim.tenant)
            self._add(metrics.PREEMPTIONS, (*flow[:2], str(how.mode)))
        for copy in plan.copies:
            labels = (*model, _COPIES[copy.kind])
            self.observe(metrics.TRANSFERS, labels, copy.duration_ms / 1000)
            self._add(metrics.TRANSFER_TOKENS, labels, copy.tokens)

    def began(self, model: str, request: Request, ttft_ms: float | None) -> None:
        flow = self.flow(model, request.priority, request.tenant)
        self._add(metrics.PROMPT_TOKENS, flow, request.prompt_tokens)
        self._add(metrics.CACHED_TOKENS, flow, request.cached_tokens)
        if ttft_ms is not None:
            self.observe(metrics.TTFT, flow[:2], ttft_ms / 1000)
            self._judge(flow, "ttft", ttft_ms, request.ttft_slo_ms)

    def ended(self, flow: Flow, story: Story, code: StatusCode) -> None:
        self._add(metrics.REQUESTS, (*flow, _STATUSES[code]))
        if story.ttft_ms is not None and code not in CUT_OFF:
            self._add(metrics.ANSWER_TOKENS, flow, story.output_tokens)
        if code is StatusCode.OK:
            self.observe(metrics.DURATION, flow[:2], story.end_s - story.arrival_s)
        if story.tpot_ms is not None:
            self.observe(metrics.TPOT, flow[:2], story.tpot_ms / 1000)
            self._judge(flow, "tpot", story.tpot_ms, story.tpot_slo_ms)
        elif story.ttft_ms is None and story.missed_ttft:
            self._judge(flow, "ttft", story.duration_ms, story.ttft_slo_ms)

    def observe(self, metric: Metric, labels: Labels, value: float) -> None:
        numbers = self._numbers(metric, labels)
        numbers[bisect_left(metric.bounds, value)] += 1
        numbers[-1] += value

    def _judge(self, flow: Flow, latency: str, ms: float, target_ms: float) -> None:
        if target_ms:
            self._add(metrics.TARGETS, (*flow, latency, "met" if ms <= target_ms else "missed"))

    def _add(self, metric: Metric, labels: Labels, amount: float = 1) -> None:
        self._numbers(metric, labels)[0] += amount

    def _numbers(self, metric: Metric, labels: Labels) -> list[float]:
        series = self._series[metric]
        if (numbers := series.get(labels)) is None:
            numbers = series[labels] = [0.0] * (len(metric.bounds) + 2 if metric.bounds else 1)
        return numbers
