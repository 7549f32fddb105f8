"""Waits for the server, attaches to the scheduler, and detaches whenever the server is down."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterator

from baton.adapter.attempts.runner import AttemptRunner
from baton.adapter.cache.follower import CacheFollower
from baton.adapter.capacity import watch_capacity
from baton.adapter.discovery import Registration, discover
from baton.adapter.health import HealthMonitor
from baton.adapter.http.client import ServerClient
from baton.adapter.http.errors import AuthError, RequestRejected, ServerError
from baton.adapter.settings import EngineSettings
from baton.adapter.vocabulary import VocabularyLoader, with_overrides
from baton.adapter.worker import Worker
from baton.config.settings import SettingError
from baton.errors import StartupError
from baton.interpreter import BLOCKS_AN_HTTP_REQUEST, collect_only_garbage, tune_interpreter
from baton.net.keys import rotating_key
from baton.telemetry.tracing import Tracing
from baton.worker.connection import Connection, SchedulerEndpoint
from baton.worker.shutdown import Shutdown

log = logging.getLogger(__name__)

RETRY_S = 1.0
_LAST_WAIT_S = 1.0  # for the collector


async def serve(settings: EngineSettings, load: VocabularyLoader) -> None:
    """Returns once drained, or on a signal. Raises StartupError and SettingError."""
    shutdown = Shutdown(settings.drain_timeout_s)
    with shutdown.handling_signals():
        await shutdown.until_first(run_adapter(settings, load, shutdown))


async def run_adapter(settings: EngineSettings, load: VocabularyLoader, shutdown: Shutdown) -> None:
    """`serve` without the signals."""
    load = with_overrides(load, settings)
    key = rotating_key(settings.worker_key, settings.worker_key_file, "--worker-key")
    target = SchedulerEndpoint.of(settings.scheduler, settings.tls_files(), key)
    async with contextlib.AsyncExitStack() as stack:
        server = ServerClient(settings)
        stack.push_async_callback(server.close)
        tracing = Tracing("baton-engine")
        stack.callback(tracing.close, _LAST_WAIT_S)
        registration = await _wait_for(server, settings, load, target, has_joined=False)
        tune_interpreter()
        while await _Attachment(registration, settings, target, tracing).run(shutdown):
            await asyncio.sleep(RETRY_S)
            registration = await _wait_for(server, settings, load, target, has_joined=True)


async def _wait_for(
    server: ServerClient,
    settings: EngineSettings,
    load: VocabularyLoader,
    target: SchedulerEndpoint,
    has_joined: bool,
) -> Registration:
    """Everything is asked again, as a server that comes back may be another."""
    logged = ""
    while True:
        try:
            server.reload_credentials()
            return await discover(server, settings, load, target.key)
        except (ServerError, SettingError) as error:
            # Once it has worked, these are more likely a rotation or a restart that is under way.
            if isinstance(error, AuthError | RequestRejected) and not has_joined:
                raise StartupError(f"cannot use {server.url}: {error}") from None
            if str(error) != logged:
                log.info("waiting for the server at %s (%s)", server.url, logged := str(error))
        await asyncio.sleep(RETRY_S)


class _Attachment:
    """From joining the scheduler to leaving it."""

    def __init__(
        self,
        registration: Registration,
        settings: EngineSettings,
        target: SchedulerEndpoint,
        tracing: Tracing,
    ) -> None:
        self._registration = registration
        self._health = HealthMonitor(registration.dialect, self._detach)
        runner = AttemptRunner(registration, settings, self._health)
        self._cache = CacheFollower(registration) if registration.event_sources else None
        self._worker = Worker(
            registration, runner, tracing, settings.report_interval_ms, self._cache
        )
        self._connection = Connection(target, self._worker)
        self._deadline = asyncio.timeout(None)
        self._down = False

    async def run(self, shutdown: Shutdown) -> bool:
        """Returns whether to come back once the server has."""
        shutdown.connections.append(self._connection)
        tasks = [asyncio.create_task(each) for each in self._upkeep()]
        try:
            with contextlib.suppress(TimeoutError):
                async with self._deadline:
                    await self._connection.run()
        finally:
            for task in tasks:
                task.cancel()
            self._health.close()
            self._worker.close("")
            if self._cache:
                self._cache.close()
            shutdown.connections.remove(self._connection)
        return self._down and not self._connection.leaving

    def _upkeep(self) -> Iterator[Coroutine[None, None, None]]:
        yield self._health.watch()
        if plugin := self._registration.plugin:  # with one, the limit of sequences is known
            yield plugin.keep_paired(self._detach)
        else:
            yield watch_capacity(self._registration, self._worker)
        yield collect_only_garbage(self._worker.count_attempts, BLOCKS_AN_HTTP_REQUEST)
        if self._cache:
            yield self._cache.run()

    def _detach(self, cause: str) -> None:
        """Ends the stream as a dying worker would, since one of the requests may be the cause."""
        if not self._down:
            self._down = True
            log.warning("leaving the scheduler until the server is back (%s)", cause)
            self._worker.close(cause)
            self._deadline.reschedule(asyncio.get_running_loop().time())
