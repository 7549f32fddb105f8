"""A prefill and a decode worker in one process, so that they can share one GPU and its weights."""

import asyncio
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from baton.config.settings import SettingError
from baton.worker.shutdown import Shutdown
from worker_runtime import serving
from worker_runtime.loading import Calibrated, Load, load_pair
from worker_runtime.pair_settings import PairSettings
from worker_runtime.serving import Service
from worker_runtime.settings import WorkerSettings
from worker_runtime.transfer.server import advertised_address

_ROLES = ("decode", "prefill")
_MAX_PORT = 65535


async def serve(decode: Service, prefill: Service, pair: PairSettings) -> None:
    """Serves until both are drained, or until a signal. If one fails, the other stops too."""
    services = {
        role: service._replace(settings=own_settings(service.settings, role), workers=len(_ROLES))
        for role, service in zip(_ROLES, (decode, prefill), strict=True)
    }
    loader = SerialLoader(
        partial(load_pair, {r: each.settings for r, each in services.items()}, pair)
    )
    shutdown = Shutdown(decode.settings.drain_timeout_s)
    with shutdown.handling_signals():
        workers = [
            asyncio.create_task(serving.run(service, partial(loader.load, role), shutdown))
            for role, service in services.items()
        ]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)


def own_settings(settings: WorkerSettings, role: str) -> WorkerSettings:
    """A given --kv-port is the decode worker's, and the next is the prefill worker's."""
    if not advertised_address(settings.kv_host, 0, settings.kv_advertise).endswith(":0"):
        raise SettingError("a pair serves KV on two ports, so give --kv-advertise a host alone")
    if settings.kv_port == _MAX_PORT:
        raise SettingError(f"a pair takes --kv-port and the next, so it must be below {_MAX_PORT}")
    prefix = f"{settings.name}-" if settings.name else ""
    kv_port = settings.kv_port and settings.kv_port + _ROLES.index(role)
    return replace(settings, name=f"{prefix}{role}-0", kv_port=kv_port)


class SerialLoader:
    """Lets the workers load one after the other, each on its own thread, and then go on together.

    A process can capture only one CUDA graph at a time, and work on the GPU from another thread
    could break a capture or skew a timing.
    """

    def __init__(self, load_shared: Callable[[], dict[str, Load]]) -> None:
        self._load_shared = load_shared
        self._loads: dict[str, Load] = {}
        self._failure: Exception | None = None
        self._lock = threading.Lock()
        self._both_tried = threading.Barrier(len(_ROLES))

    def load(self, role: str) -> Calibrated:
        """Raises what either worker's load raised."""
        with self._lock:
            try:
                if self._failure is None:
                    self._loads = self._loads or self._load_shared()
                    loaded = self._loads[role]()
            except Exception as error:
                self._failure = error
        self._both_tried.wait()
        if self._failure:
            raise self._failure
        return loaded
