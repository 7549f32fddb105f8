"""Starts and stops the worker under test."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Sequence
from typing import Protocol

from baton.errors import StartupError

_STDERR = 2
_GRACE_S = 3.0


class Launcher(Protocol):
    @property
    def status(self) -> int | None:
        """The exit status, or None while the worker runs."""

    async def start(self, scheduler: str) -> None: ...

    def terminate(self) -> None:
        """Asks the worker to stop when it can, as SIGTERM does."""

    async def stop(self) -> None: ...


class Command:
    """A program that finds the scheduler's address in BATON_SCHEDULER."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self._process: asyncio.subprocess.Process | None = None

    @property
    def status(self) -> int | None:
        return self._process.returncode if self._process else None

    async def start(self, scheduler: str) -> None:
        try:
            self._process = await asyncio.create_subprocess_exec(
                *self._arguments,
                env=os.environ | {"BATON_SCHEDULER": scheduler},
                stdin=asyncio.subprocess.PIPE,  # closes if this process dies, even by SIGKILL
                stdout=_STDERR,  # standard output is for the results
                process_group=0,  # so that a signal also reaches a worker behind a wrapper
            )
        except OSError as error:
            raise StartupError(f"cannot run {self._arguments[0]!r}: {error.strerror}") from None

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    async def stop(self) -> None:
        if self._process is None:
            return
        self._signal(signal.SIGINT)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_GRACE_S):
                    await self._process.wait()
        finally:
            self._signal(signal.SIGKILL)
        await self._process.wait()
        self._process = None

    def _signal(self, number: signal.Signals) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
