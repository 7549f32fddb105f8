"""A worker's life: load, attach, serve, and stop on a signal or a drain."""

import asyncio
import contextlib
from collections.abc import Callable

from baton.decode_runs import REPORT_INTERVAL_MS
from baton.interpreter import collect_only_garbage, tune_interpreter
from baton.net.tls import Tls
from baton.telemetry.tracing import Tracing
from baton.v1 import common_pb2
from baton.worker.connection import Connection, Key, SchedulerEndpoint
from baton.worker.driver import Driver
from baton.worker.engine import Engine
from baton.worker.loop.thread import ModelThread
from baton.worker.shutdown import Shutdown

# How long a worker that is ending waits for the step in progress, and again for its collector.
_LAST_WAIT_S = 1.0
_BLOCKS_A_TOKEN = 2  # of Python's allocator: its id, and its share of what the cache keeps


async def serve(
    load: Callable[[], Engine],
    scheduler: str,
    *,
    role: "common_pb2.Role.ValueType" = common_pb2.ROLE_MIXED,
    name: str | None = None,
    drain_timeout_s: float = 30.0,
    tls: Tls | None = None,
    key: Key = None,
    report_interval_ms: float = REPORT_INTERVAL_MS,
) -> None:
    """Makes an engine with `load`, on the model's thread, and serves the scheduler at HOST:PORT.

    It returns once drained, by an operator or after SIGTERM, and at once on SIGINT or a second
    SIGTERM. It raises StartupError if the scheduler refuses the worker or the device breaks.
    A `key` that is a function is called for each attempt to attach, so that it can be rotated.
    Steps that only decode are reported together, about every `report_interval_ms`.
    """
    target, shutdown = SchedulerEndpoint.of(scheduler, tls, key), Shutdown(drain_timeout_s)
    with shutdown.handling_signals():
        await run_worker(load, target, name, role, shutdown, report_interval_ms)


async def run_worker(
    load: Callable[[], Engine],
    target: SchedulerEndpoint,
    name: str | None,
    role: "common_pb2.Role.ValueType",
    shutdown: Shutdown,
    report_interval_ms: float,
) -> None:
    """`serve` without the signals, so that one process can run several workers."""
    thread = ModelThread()
    tracing = Tracing(f"baton-{common_pb2.Role.Name(role).removeprefix('ROLE_').lower()}")
    engine: Engine | None = None

    async def load_and_attach() -> None:
        nonlocal engine
        engine = await thread.call(load)
        await engine.start()
        driver = Driver(engine, thread, name, role, tracing, report_interval_ms)
        connection = Connection(target, driver)
        shutdown.connections.append(connection)
        tune_interpreter()
        collecting = asyncio.create_task(collect_only_garbage(driver.count_tokens, _BLOCKS_A_TOKEN))
        try:
            await connection.run()
        finally:
            collecting.cancel()

    try:
        await shutdown.until_first(load_and_attach(), thread.join())
    finally:
        await _shut_down(engine, thread)
        tracing.close(_LAST_WAIT_S)


async def _shut_down(engine: Engine | None, thread: ModelThread) -> None:
    if engine is None:
        thread.stop(lambda: None)
        return
    await engine.stop()
    thread.stop(engine.close)
    # If the thread has crashed, its error is already on the way to the caller.
    with contextlib.suppress(Exception):
        async with asyncio.timeout(_LAST_WAIT_S):
            await thread.join()
