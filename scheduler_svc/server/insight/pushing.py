"""The metrics over OTLP."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncIterator
from time import time_ns

from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.metrics.v1 import metrics_pb2 as pb

from baton import otlp
from baton.errors import StartupError
from scheduler_svc.server.insight.meter import Meter
from scheduler_svc.server.insight.metrics import Kind, Labels, Metric, Readings
from scheduler_svc.server.threads import off_loop

_LAST_PUSH_S = 1.0


def read_variables() -> tuple[otlp.Exporter | None, float]:
    """The exporter, and the seconds between exports. Raises StartupError."""
    try:
        exporter = otlp.Exporter.if_configured("metrics")
        interval_s = otlp.positive("OTEL_METRIC_EXPORT_INTERVAL", 60_000) / 1000
    except (ValueError, OSError) as error:
        raise StartupError(f"cannot set up metrics from OTEL_* variables: {error}") from None
    return exporter, interval_s


@contextlib.asynccontextmanager
async def pushing(meter: Meter, service_name: str) -> AsyncIterator[None]:
    """Exports inside the block, and once at its end. Raises StartupError."""
    exporter, interval_s = read_variables()
    if exporter is None:
        yield
        return
    resource, start_ns, closing = otlp.resource(service_name), time_ns(), threading.Event()

    def send(readings: Readings) -> None:
        request, now_ns = ExportMetricsServiceRequest(), time_ns()
        group = request.resource_metrics.add(resource=resource)
        scope = group.scope_metrics.add(scope={"name": "baton"})
        for metric, series in readings.items():
            if series:
                _encode(metric, series, scope.metrics.add(), start_ns, now_ns)
        exporter.send(request, closing)

    async def push() -> None:
        readings = await meter.read()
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
        closing.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(push(), _LAST_PUSH_S)


def _encode(
    metric: Metric, series: dict[Labels, list[float]], into: pb.Metric, start_ns: int, now_ns: int
) -> None:
    # Prometheus adds the suffix again when it takes OTLP.
    into.name, into.description = metric.name.removesuffix("_total"), metric.help
    into.unit = "s" if into.name.endswith("_seconds") else ""
    point: pb.NumberDataPoint | pb.HistogramDataPoint
    for labels, numbers in series.items():
        if metric.kind is Kind.HISTOGRAM:
            into.histogram.aggregation_temporality = pb.AGGREGATION_TEMPORALITY_CUMULATIVE
            counts = [int(count) for count in numbers[:-1]]
            point = into.histogram.data_points.add(
                explicit_bounds=metric.bounds,
                bucket_counts=counts,
                count=sum(counts),
                sum=numbers[-1],
            )
        elif metric.kind is Kind.COUNTER:
            into.sum.aggregation_temporality = pb.AGGREGATION_TEMPORALITY_CUMULATIVE
            into.sum.is_monotonic = True
            point = into.sum.data_points.add(as_double=numbers[0])
        else:
            point = into.gauge.data_points.add(as_double=numbers[0])
        point.start_time_unix_nano, point.time_unix_nano = start_ns, now_ns
        point.attributes.extend(otlp.pairs(dict(zip(metric.labels, labels, strict=True))))
