"""Reads all the metrics: the tally as it stands, and gauges of the present."""

from itertools import product
from time import monotonic, process_time

import psutil

from scheduler_svc.core.messages import Role
from scheduler_svc.core.worker import Health
from scheduler_svc.server.desk import Desk
from scheduler_svc.server.insight import Insight, limits, metrics
from scheduler_svc.server.insight.census import Census, Count, Group
from scheduler_svc.server.insight.labels import Bounded
from scheduler_svc.server.insight.metrics import Labels, Metric, Readings
from scheduler_svc.server.model import Model


class Meter:
    def __init__(self, insight: Insight, desk: Desk, census: Census) -> None:
        self._insight = insight
        self._tally = insight.tally
        self._desk = desk
        self._census = census

    async def read(self) -> Readings:
        counts = await self._census.take()
        gauges: Readings = {metric: {} for metric in metrics.ALL}
        workers = Bounded(limits.MAX_WORKER_LABELS)  # anew, as a worker that has left has no series
        for model in self._desk.models:
            self._read_model(model, workers, gauges)
        self._read_queues(counts, gauges)
        _merge(gauges, metrics.MEMORY, (), psutil.Process().memory_info().rss)
        return gauges | self._tally.read() | {metrics.CPU: {(): [process_time()]}}

    def _read_model(self, model: Model, workers: Bounded, gauges: Readings) -> None:
        for priority in (0, *self._desk.core_settings.priorities):
            name, _, _ = self._tally.flow(model.name, priority, "")  # its series begin at zero
        _merge(gauges, metrics.READY, (name,), model.core.ready)
        for role, wanted in self._insight.activity(model).demand.wanted.items():
            _merge(gauges, metrics.WORKERS_WANTED, (name, role), wanted)
        for role, health in product(Role, Health):
            _merge(gauges, metrics.WORKERS, (name, role, health), 0)
        for worker in model.core.workers:
            spec = worker.spec
            labels = (name, spec.role, workers.label(worker.name))
            _merge(gauges, metrics.WORKERS, (name, spec.role, worker.health), 1)
            _merge(gauges, metrics.KV_USED, labels, worker.kv.used * spec.block_tokens)
            _merge(gauges, metrics.KV_CAPACITY, labels, spec.kv_blocks * spec.block_tokens)
            _merge(gauges, metrics.SEQUENCES, labels, worker.slots_used)
            _merge(gauges, metrics.SEQUENCE_SLOTS, labels, spec.max_sequences)

    def _read_queues(self, counts: dict[Group, Count], gauges: Readings) -> None:
        now_s = monotonic()
        live = [(self._tally.flow(*group), count) for group, count in counts.items()]
        for flow, count in (*live, *((flow, Count()) for flow in self._tally.labels.flows)):
            _merge(gauges, metrics.WAITING, flow, count.waiting)
            _merge(gauges, metrics.RUNNING, flow, count.running)
            _merge(gauges, metrics.QUEUE_AGE, flow, count.age_s(now_s))


def without_tenants(readings: Readings) -> Readings:
    """As if no request had named a tenant."""
    folded = dict(readings)
    for metric, series in readings.items():
        if "tenant" in metric.labels:
            at, folded[metric] = metric.labels.index("tenant"), {}
            for labels, (value,) in series.items():
                _merge(folded, metric, (*labels[:at], "", *labels[at + 1 :]), value)
    return folded


def _merge(readings: Readings, metric: Metric, labels: Labels, value: float) -> None:
    numbers = readings[metric].setdefault(labels, [0.0])
    numbers[0] = max(numbers[0], value) if metric is metrics.QUEUE_AGE else numbers[0] + value
