"""The metrics over OTLP."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import time_ns
from typing import Any

from opentelemetry.sdk.metrics import export as otel

from baton.telemetry.exporters import SCOPE, create_exporter, create_resource, env_int
from baton.threads import off_loop
from scheduler_svc.server.observability.metrics.catalog import Kind, Labels, Metric, Readings
from scheduler_svc.server.observability.metrics.reader import MetricsReader

_LAST_PUSH_S = 1.0
_CUMULATIVE = otel.AggregationTemporality.CUMULATIVE


@contextlib.asynccontextmanager
async def exporting_metrics(reader: MetricsReader, service_name: str) -> AsyncIterator[None]:
    """Exports inside the block, and once at its end."""
    exporter: otel.MetricExporter | None = create_exporter("metrics")
    if exporter is None:
        yield
        return
    interval_s = env_int("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000
    resource, start_ns = create_resource(service_name), time_ns()

    def send(readings: Readings) -> None:
        times_ns = (start_ns, time_ns())
        metrics = [_to_sdk(each, series, times_ns) for each, series in readings.items() if series]
        scopes = [otel.ScopeMetrics(SCOPE, metrics, schema_url="")]
        exporter.export(otel.MetricsData([otel.ResourceMetrics(resource, scopes, schema_url="")]))

    async def push() -> None:
        readings = await reader.read()
        await off_loop(lambda: send(readings))

    async def keep_pushing() -> None:
        while True:
            await asyncio.sleep(interval_s)
            await push()

    task = asyncio.create_task(keep_pushing())
    try:
        yield
    finally:
        task.cancel()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_PUSH_S):
                await push()
        exporter.shutdown()


def _to_sdk(
    metric: Metric, series: dict[Labels, list[float]], times_ns: tuple[int, int]
) -> otel.Metric:
    rows = [(dict(zip(metric.labels, key, strict=True)), row) for key, row in series.items()]
    data: otel.Histogram | otel.Sum | otel.Gauge
    if metric.kind is Kind.HISTOGRAM:
        buckets = [_histogram_point(metric, labels, row, times_ns) for labels, row in rows]
        data = otel.Histogram(buckets, _CUMULATIVE)
    else:
        points = [otel.NumberDataPoint(labels, *times_ns, float(row[0])) for labels, row in rows]
        is_counter = metric.kind is Kind.COUNTER
        data = otel.Sum(points, _CUMULATIVE, True) if is_counter else otel.Gauge(points)
    name = metric.name.removesuffix("_total")  # Prometheus adds it again when it takes OTLP
    return otel.Metric(name, metric.help, "s" if name.endswith("_seconds") else "", data)


def _histogram_point(
    metric: Metric, labels: dict[str, str], row: list[float], times_ns: tuple[int, int]
) -> otel.HistogramDataPoint:
    counts = [int(count) for count in row[:-1]]
    unknown: Any = None  # the least and the most are not kept, and are optional in OTLP
    return otel.HistogramDataPoint(
        labels, *times_ns, sum(counts), row[-1], counts, metric.bounds, min=unknown, max=unknown
    )
