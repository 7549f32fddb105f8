"""Starts a scheduler and its workers, keeps them running, and stops them."""

import asyncio
import contextlib
import http.client
import secrets
import signal
import ssl
import time
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from pathlib import Path
from typing import Self

from baton.cli.service import ProcessSettings
from baton.errors import StartupError
from baton.net.channels import join_address
from baton.net.security import ListenerSettings
from baton_cli.local import machine
from baton_cli.local.child import ChildProcess
from baton_cli.local.plan import ProcessSpec, UpSettings, plan_processes
from scheduler_svc.core.scheduler import check_plugins
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings
from worker_runtime.pair_settings import PairSettings
from worker_runtime.settings import WorkerSettings

_READY_POLL_S = 0.1
_STOP_GRACE_S = 5.0
_FIRST_BACKOFF_S = 0.25
_MAX_BACKOFF_S = 30.0

# The other parts depend on these, so the scheduler must keep them whatever becomes of the file.
_NOT_RELOADED = {
    *("host", "port", "http_port", "usage_key", "usage_key_file"),
    *(field.name for field in fields(ListenerSettings)),
}


class LocalCluster:
    """The children run while its `async with` block does. `log` gets a child's name and a line.

    The scheduler reads the settings named in `from_file` for itself, so that it can reload them.
    """

    def __init__(
        self,
        server: ServerSettings,
        core: CoreSettings,
        worker: WorkerSettings,
        process: ProcessSettings,
        *,
        prefill: int,
        decode: int,
        log: Callable[[str, str], None],
        one_gpu: str = "processes",
        pair: PairSettings | None = None,
        config: Path | None = None,
        from_file: Collection[str] = (),
    ) -> None:
        check_plugins(core)  # before any worker spends time on loading a model
        if server.has_keys and server.read_worker_key() is None:
            key = secrets.token_urlsafe(32)
            server, worker = replace(server, worker_key=key), replace(worker, worker_key=key)
        server.check_exposure(server.host, "--host")
        worker.check_exposure(worker.kv_host, "--kv-host")
        server = replace(
            server,
            port=machine.reserve_port(server.host, server.port),
            http_port=machine.reserve_port(server.host, server.http_port, "--http-port"),
        )
        host = machine.reachable(server.host)
        self.address = join_address(host, server.port)
        size = UpSettings(prefill=prefill, decode=decode, one_gpu=one_gpu)
        plan = _plan(replace(worker, scheduler=self.address), size)
        server = replace(server, expect_workers=sum(each.workers for each in plan))
        self.http_address = join_address(host, server.http_port)
        self._https = server.tls_files() is not None
        self.http_url = f"{'https' if self._https else 'http'}://{self.http_address}"
        process = replace(process, exit_with_stdin=True)
        # Nested settings, such as the tenants, can come only from the file.
        arguments = ["scheduler", f"--config={config}"] if config else ["scheduler"]
        self._scheduler = ChildProcess(
            "scheduler",
            arguments,
            [server, core, process],
            left_out=set(from_file) - _NOT_RELOADED,
            inherited=[entry.key_env for entry in server.api_keys if entry.key_env],
        )
        shared = [process, pair or PairSettings()]
        workers = [
            ChildProcess(each.name, each.arguments, [each.settings, *shared]) for each in plan
        ]
        self.children = [self._scheduler, *workers]
        self._server = server
        self._log = log
        self._ready = False
        self._stopping = asyncio.Event()
        self._supervisors: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._supervisors = [asyncio.create_task(self._supervise(child)) for child in self.children]
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stopping.set()
        try:
            for child in self.children:
                child.send(signal.SIGTERM)
            await asyncio.wait(self._supervisors, timeout=_STOP_GRACE_S)
        finally:  # also when a second Ctrl-C cancels the wait
            for child in self.children:
                child.send(signal.SIGKILL)
            await asyncio.gather(*self._supervisors, return_exceptions=True)

    async def wait_ready(self) -> None:
        """Returns once every worker has joined, and raises if any child ends before that."""
        while not await asyncio.to_thread(_is_ready, self.http_address, self._https):
            ended, _ = await asyncio.wait(self._supervisors, timeout=_READY_POLL_S)
            for supervisor in ended:
                supervisor.result()
        self._ready = True
        # One of a pair may be drained while its process runs on.
        self._expect(len(self.children) - 1)

    async def _supervise(self, child: ChildProcess) -> None:
        backoff_s = _FIRST_BACKOFF_S
        while not self._stopping.is_set():
            started_s = time.monotonic()
            status, why = await self._run(child)
            if self._stopping.is_set():
                return
            if not self._ready:
                raise StartupError(f"{child.name} failed to start: {why}")
            if status == 0 and child is not self._scheduler:
                self._expect(self._server.expect_workers - 1)
                self._log(child.name, "stopped after a drain, and stays stopped")
                return
            if time.monotonic() - started_s > _MAX_BACKOFF_S:
                backoff_s = _FIRST_BACKOFF_S
            self._log(child.name, f"restarting in {backoff_s:g} s: {why}")
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(backoff_s):
                    await self._stopping.wait()
            backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)

    def _expect(self, workers: int) -> None:
        """Or a restarted scheduler would wait for a drained worker, and never be ready."""
        self._server = replace(self._server, expect_workers=workers)
        self._scheduler.configure(self._server)

    async def _run(self, child: ChildProcess) -> tuple[int, str]:
        try:
            await child.start()
        except OSError as error:
            return 1, f"its process could not be made: {error.strerror}"
        if self._stopping.is_set():  # the stop came while the process was being made
            child.send(signal.SIGKILL)
        status = await child.follow(self._log)
        return status, child.exit_reason(status)


def _plan(settings: WorkerSettings, size: UpSettings) -> list[ProcessSpec]:
    gpus = 0 if settings.model == "toy" or settings.device == "cpu" else machine.count_gpus()
    return plan_processes(settings, size, gpus=gpus, cores=machine.count_cores())


def _is_ready(http_address: str, https: bool) -> bool:
    connection = http.client.HTTPConnection(http_address, timeout=1)  # unlike urllib, no proxy
    if https:
        # Nothing is sent or learnt that needs trust, and the workers do check the certificate.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = http.client.HTTPSConnection(http_address, timeout=1, context=context)
    try:
        connection.request("GET", "/readyz")
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()
