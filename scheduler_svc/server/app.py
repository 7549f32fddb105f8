"""Puts the server's parts together, starts them and stops them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2_grpc
from grpc_health.v1.health import SERVICE_NAME as HEALTH_SERVICE
from grpc_reflection.v1alpha import reflection

from baton.config.settings import SettingError
from baton.errors import StartupError
from baton.interpreter import collect_only_garbage
from baton.net.channels import SERVER_OPTIONS, join_address
from baton.net.http import serve_http
from baton.net.listening import listen_grpc
from baton.net.protocol import printable
from baton.net.security import is_loopback
from baton.net.tls import Certificates
from baton.telemetry.tracing import Tracing
from baton.v1 import insight_pb2, scheduler_pb2, usage_pb2, worker_pb2
from scheduler_svc.core.scheduler import check_plugins
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.server import heap
from scheduler_svc.server.auth.access import Access
from scheduler_svc.server.auth.keyring import Keyring
from scheduler_svc.server.observability.metrics.otlp import exporting_metrics
from scheduler_svc.server.observability.metrics.prometheus import PrometheusEndpoint
from scheduler_svc.server.observability.metrics.queue_stats import QueueStats
from scheduler_svc.server.observability.metrics.reader import MetricsReader
from scheduler_svc.server.observability.observer import StatsObserver
from scheduler_svc.server.observability.recorder import TraceRecorder
from scheduler_svc.server.reloading import Reloadable, Reloader
from scheduler_svc.server.requests.manager import RequestManager
from scheduler_svc.server.requests.model import Model
from scheduler_svc.server.requests.output_processor import keep_reply_tokens, process_outputs
from scheduler_svc.server.rpc import handlers, health
from scheduler_svc.server.rpc.insight_service import InsightService
from scheduler_svc.server.rpc.scheduler_service import SchedulerService
from scheduler_svc.server.rpc.worker_service import WorkerService
from scheduler_svc.server.settings import ServerSettings, Source
from scheduler_svc.server.usage.meter import Meter
from scheduler_svc.server.usage.service import UsageService
from scheduler_svc.server.workers.connection import WorkerConnection
from scheduler_svc.server.workers.pool import WorkerPool

log = logging.getLogger(__name__)

_SERVICE_NAME = "baton-scheduler"
_GRACE_S = 2.0  # for calls to send their last messages
_FLUSH_S = 3.0  # for spans and recorded lines
_SERVICES = (
    scheduler_pb2.DESCRIPTOR.services_by_name["SchedulerService"],
    worker_pb2.DESCRIPTOR.services_by_name["WorkerService"],
    insight_pb2.DESCRIPTOR.services_by_name["InsightService"],
    usage_pb2.DESCRIPTOR.services_by_name["UsageService"],
)

# A burst of new calls waits for the loop. By default gRPC would cancel those past 1,000.
_BURST_OPTIONS = (
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


class Ports(NamedTuple):
    grpc: int
    http: int


@asynccontextmanager
async def running(
    settings: ServerSettings,
    core: CoreSettings,
    crash: Callable[[Exception], None],
    source: Source | None = None,
    reload: asyncio.Event | None = None,
) -> AsyncIterator[Ports]:
    """Serves inside the block. After `crash` has been called, leave it. Raises StartupError."""
    settings.check_exposure(settings.host, "--host")
    try:
        check_plugins(core)  # now, and not when the first worker names a model
        access = Access(Keyring(settings), core.urgency)
        certificates = Certificates(tls) if (tls := settings.tls_files()) else None
    except SettingError as error:
        raise StartupError(str(error)) from None
    async with AsyncExitStack() as stack:

        def run_in_background(work: Coroutine[Any, Any, None]) -> None:
            stack.callback(asyncio.create_task(work).cancel)

        observer = _observer(settings, stack)
        manager = RequestManager(settings, core, observer, _execute_plan, crash)
        run_in_background(observer.watch(manager, access))
        run_in_background(manager.rate_limiter.keep_settled())
        queue_stats = QueueStats(manager)
        reader = MetricsReader(observer.counters, observer.activity, manager, queue_stats)
        await stack.enter_async_context(exporting_metrics(reader, _SERVICE_NAME))

        pool = WorkerPool(settings, manager)
        https = certificates.for_https() if certificates else None
        app = health.http_app(pool)
        app.router.add_get("/metrics", PrometheusEndpoint(reader, access).answer)
        http = serve_http(app, settings.host, settings.http_port, https, grace_s=_GRACE_S)
        http_port, _ = await stack.enter_async_context(http)

        meter = Meter()
        count_blocks = partial(heap.count_blocks, manager, observer.history, meter.log)
        run_in_background(collect_only_garbage(count_blocks))
        clients = SchedulerService(manager, pool, access, meter)
        workers, usage = WorkerService(pool, access), UsageService(meter)
        insight = InsightService(observer, manager, queue_stats)
        checks = health.Health(pool, manager, access)
        server = _grpc_server([clients, workers, insight, usage], checks, access)
        needs_cert = settings.tls_require_client_cert
        grpc_port = listen_grpc(server, settings.host, settings.port, certificates, needs_cert)
        await checks.refresh()
        await server.start()
        stack.push_async_callback(server.stop, _GRACE_S)
        stack.push_async_callback(usage.stop)
        for part in (pool, clients, manager):  # they stop in the opposite order
            stack.callback(part.stop)
        stack.push_async_callback(checks.enter_graceful_shutdown)
        run_in_background(pool.watch())
        run_in_background(checks.keep_fresh())

        def apply(new: Reloadable) -> None:
            access.keyring = new.keyring
            manager.reconfigure(new.core)
            workers.drop_revoked()
            _warn_of_keyless_tenants(new)

        current = Reloadable(core, access.keyring)
        reloader = Reloader(settings, current, source, certificates, apply)
        run_in_background(reloader.run(reload or asyncio.Event()))
        addresses = (join_address(settings.host, port) for port in (grpc_port, http_port))
        log.info("listening for gRPC on %s and for HTTP on %s", *addresses)
        _warn_of_gaps(settings, access.keyring)
        _warn_of_keyless_tenants(current)
        yield Ports(grpc_port, http_port)


def _observer(settings: ServerSettings, stack: AsyncExitStack) -> StatsObserver:
    tracing = Tracing(_SERVICE_NAME)
    stack.push_async_callback(asyncio.to_thread, tracing.close, _FLUSH_S)
    recorder = TraceRecorder(settings.record_trace) if settings.record_trace else None
    if recorder:
        stack.push_async_callback(asyncio.to_thread, recorder.close, _FLUSH_S)
    return StatsObserver(tracing, recorder)


def _execute_plan(manager: RequestManager, model: Model, plan: Plan, now_s: float) -> None:
    """All that leaves a core goes this way: orders to workers, and output to clients."""
    manager.observer.planned(model, plan, now_s)
    keep_reply_tokens(plan)
    for worker, orders in plan.orders.items():
        connection: WorkerConnection = worker.payload
        connection.send_orders(orders)
    process_outputs(plan, manager.end)
    for worker in plan.drained:
        worker.payload.report_drained()


def _warn_of_keyless_tenants(current: Reloadable) -> None:
    if current.keyring and (names := current.core.tenants.keys() - current.keyring.tenants):
        listed = printable(", ".join(map(repr, sorted(names))))
        log.warning("no key names these tenants, so check the spelling in api_keys: %s", listed)


def _warn_of_gaps(settings: ServerSettings, keyring: Keyring) -> None:
    if keyring and not keyring.admits_workers:
        log.warning("no worker can join, because there are keys and none is a --worker-key")
    if not settings.tls_cert and not is_loopback(settings.host):
        log.warning("there is no --tls-cert, so prompts and keys cross the network in plain text")


def _grpc_server(servicers: list[object], checks: health.Health, access: Access) -> grpc.aio.Server:
    server = grpc.aio.server(options=(*SERVER_OPTIONS, *_BURST_OPTIONS))
    for service, servicer in zip(_SERVICES, servicers, strict=True):
        handlers.register(server, service, servicer, access)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    names = (*(service.full_name for service in _SERVICES), HEALTH_SERVICE)
    reflection.enable_server_reflection((*names, reflection.SERVICE_NAME), server)
    return server
