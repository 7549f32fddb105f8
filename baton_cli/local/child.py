"""One child process of a local cluster."""

import asyncio
import contextlib
import os
import re
import signal
import sys
from collections.abc import Callable, Collection, Iterable, Sequence

from baton.cli.flags import as_variables
from baton.cli.terminal import ERROR_PREFIX, one_line
from baton.config.settings import Settings

_MAX_LINE_BYTES = 2**16


class ChildProcess:
    """Runs `baton ARGUMENTS`. Settings go by environment, so that `ps` shows no secret.

    Those in `left_out` do not go. Of this process's own BATON_* variables, only `inherited` do.
    """

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        settings: Iterable[Settings],
        *,
        left_out: Collection[str] = (),
        inherited: Collection[str] = (),
    ) -> None:
        self.name = name
        self.status = "starting"  # the last thing that it said
        self._arguments = arguments
        self._environment = {
            k: v for k, v in os.environ.items() if k in inherited or not k.startswith("BATON_")
        }
        self._environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        self._left_out = left_out
        for group in settings:
            self.configure(group)
        self._process: asyncio.subprocess.Process | None = None
        self._error = ""

    def configure(self, settings: Settings) -> None:
        """Takes effect at the next start."""
        self._environment.update(as_variables(settings, self._left_out))

    async def start(self) -> None:
        self.status, self._error = "starting", ""
        self._process = await asyncio.create_subprocess_exec(
            # -P: the child imports what this process does, not what lies in the current folder.
            *(sys.executable, "-P", "-u", "-m", "baton_cli", *self._arguments),
            env=self._environment,
            stdin=asyncio.subprocess.PIPE,  # closes if this process dies, even by SIGKILL
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            process_group=0,  # so that Ctrl-C reaches only this process, which stops the children
        )

    async def follow(self, log: Callable[[str, str], None]) -> int:
        """Passes on each line of output, and returns the exit status."""
        assert self._process and self._process.stdout
        rest = b""
        while data := await self._process.stdout.read(_MAX_LINE_BYTES):
            *pieces, rest = re.split(rb"(\r\n|\r|\n)", rest[-_MAX_LINE_BYTES:] + data)
            for text, ending in zip(pieces[::2], pieces[1::2], strict=True):
                line = text.decode(errors="replace").rstrip()
                if line.startswith(ERROR_PREFIX):
                    self._error = line.removeprefix(ERROR_PREFIX)
                elif line:
                    self.status = one_line(line)
                    if ending != b"\r":  # a progress bar, about to be drawn again
                        log(self.name, line)
        status = await self._process.wait()
        self._process = None
        return status

    def exit_reason(self, status: int) -> str:
        if self._error:
            return self._error
        if status == -signal.SIGKILL:
            return "it was killed by SIGKILL, as happens when memory runs out"
        if status < 0:
            return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"it exited with status {status} after: {self.status}"

    def send(self, number: signal.Signals) -> None:
        """Signals its whole group, so that a compiler that it has started ends with it."""
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)
