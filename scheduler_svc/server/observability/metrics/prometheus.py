"""GET /metrics, for Prometheus."""

import asyncio
from collections.abc import Iterator
from itertools import accumulate

from aiohttp import web
from grpc import StatusCode
from prometheus_client import core, generate_latest
from prometheus_client.registry import Collector

from baton.net.keys import parse_bearer
from baton.threads import off_loop
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.errors import Refusal
from scheduler_svc.server.observability.metrics.catalog import Kind, Labels, Metric, Readings
from scheduler_svc.server.observability.metrics.reader import MetricsReader, without_tenants

_HEADERS = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}


class PrometheusEndpoint:
    """Where there are keys, only an operator's sees which tenants there are and what each does."""

    def __init__(self, reader: MetricsReader, access: Access) -> None:
        self._reader = reader
        self._access = access
        self._one_at_a_time = asyncio.Lock()

    async def answer(self, request: web.Request) -> web.Response:
        key = parse_bearer(request.headers.get("Authorization", ""))
        try:
            if key:
                self._access.admit("/metrics", key)
        except Refusal as refused:
            status = 403 if refused.status.code is StatusCode.PERMISSION_DENIED else 401
            return web.Response(status=status, text=refused.status.message + "\n")
        anonymous = bool(self._access.keyring) and not key
        async with self._one_at_a_time:
            readings = await self._reader.read()
            body = await off_loop(lambda: _text(readings, anonymous))
        return web.Response(body=body, headers=_HEADERS)


class _Families(Collector):
    def __init__(self, readings: Readings) -> None:
        self._readings = readings

    def collect(self) -> Iterator[core.Metric]:
        return (_family(metric, series) for metric, series in self._readings.items())


def _text(readings: Readings, anonymous: bool) -> bytes:
    return generate_latest(_Families(without_tenants(readings) if anonymous else readings))


def _family(metric: Metric, series: dict[Labels, list[float]]) -> core.Metric:
    if metric.kind is Kind.HISTOGRAM:
        histogram = core.HistogramMetricFamily(metric.name, metric.help, labels=metric.labels)
        bounds = [*(str(float(bound)) for bound in metric.bounds), "+Inf"]
        for labels, (*counts, total) in series.items():
            histogram.add_metric(labels, list(zip(bounds, accumulate(counts), strict=True)), total)
        return histogram
    kind = core.CounterMetricFamily if metric.kind is Kind.COUNTER else core.GaugeMetricFamily
    family = kind(metric.name, metric.help, labels=metric.labels)
    for labels, (value,) in series.items():
        family.add_metric(labels, value)
    return family
