"""Reads all the metrics: the counters as they stand, and gauges of the present."""

from collections.abc import Callable
from itertools import product
from time import monotonic, process_time

import psutil

from scheduler_svc.core.messages import Role
from scheduler_svc.core.state.entities import Health
from scheduler_svc.server.observability import limits, tiers
from scheduler_svc.server.observability.activity import Activity
from scheduler_svc.server.observability.metrics import catalog
from scheduler_svc.server.observability.metrics.catalog import Labels, Metric, Readings
from scheduler_svc.server.observability.metrics.counters import Counters
from scheduler_svc.server.observability.metrics.labels import Bounded
from scheduler_svc.server.observability.metrics.queue_stats import Count, Group, QueueStats
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.model import Model


class MetricsReader:
    def __init__(
        self,
        counters: Counters,
        activity: Callable[[Model], Activity],
        manager: RequestManager,
        queue_stats: QueueStats,
    ) -> None:
        self._counters = counters
        self._activity = activity
        self._manager = manager
        self._queue_stats = queue_stats

    async def read(self) -> Readings:
        counts = await self._queue_stats.take()
        gauges: Readings = {metric: {} for metric in catalog.ALL}
        workers = Bounded(limits.MAX_WORKER_LABELS)  # anew, as a worker that has left has no series
        for model in self._manager.models:
            self._read_model(model, workers, gauges)
        self._read_queues(counts, gauges)
        _merge(gauges, catalog.MEMORY, (), psutil.Process().memory_info().rss)
        return gauges | self._counters.read() | {catalog.CPU: {(): [process_time()]}}

    def _read_model(self, model: Model, workers: Bounded, gauges: Readings) -> None:
        for priority in (0, *model.settings.priorities):  # so that their series begin at zero
            name, _, _ = self._counters.label_set(model.name, priority, "")
        _merge(gauges, catalog.READY, (name,), model.core.ready)
        _merge(gauges, catalog.SESSIONS, (name,), model.core.sessions)
        for role, wanted in self._activity(model).demand.wanted.items():
            _merge(gauges, catalog.WORKERS_WANTED, (name, role), wanted)
        for role, health in product(Role, Health):
            _merge(gauges, catalog.WORKERS, (name, role, health), 0)
        for worker in model.core.workers:
            spec = worker.spec
            labels = (name, spec.role, workers.label(worker.name))
            _merge(gauges, catalog.WORKERS, (name, spec.role, worker.health), 1)
            _merge(gauges, catalog.KV_USED, labels, worker.kv.used * spec.block_tokens)
            _merge(gauges, catalog.KV_CAPACITY, labels, spec.kv_blocks * spec.block_tokens)
            _merge(gauges, catalog.SEQUENCES, labels, worker.slots_used)
            _merge(gauges, catalog.SEQUENCE_SLOTS, labels, spec.max_sequences)
            for tier, (blocks, most) in tiers.sizes(worker).items():
                _merge(gauges, catalog.CACHE_SIZE, (*labels, tier), blocks * spec.block_tokens)
                _merge(gauges, catalog.CACHE_CAPACITY, (*labels, tier), most * spec.block_tokens)

    def _read_queues(self, counts: dict[Group, Count], gauges: Readings) -> None:
        now_s = monotonic()
        live = [(self._counters.label_set(*group), count) for group, count in counts.items()]
        idle = [(label_set, Count()) for label_set in self._counters.labels.label_sets]
        for label_set, count in live + idle:
            _merge(gauges, catalog.WAITING, label_set, count.waiting)
            _merge(gauges, catalog.RUNNING, label_set, count.running)
            _merge(gauges, catalog.QUEUE_AGE, label_set, count.age_s(now_s))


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
    numbers[0] = max(numbers[0], value) if metric is catalog.QUEUE_AGE else numbers[0] + value
