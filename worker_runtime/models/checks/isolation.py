"""Calls functions in a child process, so that a hang or a crash there is only a verdict here.

What the function logs is its progress: each line restarts the timeout, and the last says where it
stopped.
"""

import contextlib
import logging
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from typing import IO, Any, cast

from worker_runtime.models.checks.messages import receive, send
from worker_runtime.models.checks.verdict import CheckError, Outcome, Verdict

log = logging.getLogger(__name__)

_MODULE = "worker_runtime.models.checks.isolation"
_IMPORT_S = 300.0  # torch on a cold network disk
_EXIT_S = 20.0


class Child:
    """Its process starts with the first call, and is replaced after one that fails."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._process: _Process | None = None
        self.warnings: list[str] = []

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, function: str, *arguments: object) -> Any:
        """`function` is "module:name", so that only the child imports it. Raises CheckError."""
        self._process = self._process or _Process()
        try:
            return self._process.call(function, arguments, self._timeout_s, self.warnings)
        except CheckError as error:
            if error.verdict.outcome is not Outcome.NOT_APPLICABLE:
                self.close()
            raise

    def close(self) -> None:
        if self._process:
            self._process.end()
        self._process = None


class _Process:
    def __init__(self) -> None:
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._socket, theirs = socket.socketpair()
        self._stream = _stream_of(self._socket)
        self._busy = False
        with theirs:
            self._popen = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # so Ctrl-C is no crash, and its compilers end with it
            )

    def call(
        self, function: str, arguments: tuple[object, ...], timeout_s: float, warnings: list[str]
    ) -> Any:
        stage, wait_s, self._busy = "importing torch", max(timeout_s, _IMPORT_S), True
        try:
            send(self._stream, function, arguments)
            while True:
                self._socket.settimeout(wait_s)
                kind, value = receive(self._stream)
                self._busy = kind not in ("returned", "raised")
                if kind == "returned":
                    return value
                if kind == "raised":
                    verdict = Verdict(Outcome(value[0]), value[1])
                    raise CheckError(verdict.outcome, self._explain(verdict, stage))
                log.debug("in a child process: %s", value)
                warnings += [value] if kind == "warning" else []
                stage, wait_s = value, timeout_s
        except (EOFError, ConnectionError):
            cause = f"{self._how_it_ended()} while {stage}{self._last_error()}"
            raise CheckError(Outcome.CRASHED, cause) from None
        except TimeoutError:
            raise CheckError(Outcome.HUNG, f"no progress for {wait_s:g} s while {stage}") from None

    def end(self) -> None:
        """Waits, since its memory on the GPU is free only once it has gone."""
        with self._socket, contextlib.suppress(ConnectionError):  # over a call that was not sent
            self._stream.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(0 if self._busy else _EXIT_S)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._popen.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # a driver can hold even a killed one
            self._popen.communicate(timeout=_EXIT_S)
        self._output.close()

    def _explain(self, verdict: Verdict, stage: str) -> str:
        if verdict.outcome is not Outcome.FAILED:
            return verdict.detail
        return f"{verdict.detail} (while {stage}){self._last_error()}"

    def _how_it_ended(self) -> str:
        status = self._popen.wait()
        return (signal.strsignal(-status) if status < 0 else None) or f"exit status {status}"

    def _last_error(self) -> str:
        """A C compiler, or a library that aborts, says what is wrong only in its output."""
        self._output.seek(0)
        lines = self._output.read().decode(errors="replace").splitlines()
        errors = [line.strip() for line in lines if "error" in line.lower()]
        return f"; it printed: {errors[-1]:.300}" if errors else ""


class _Progress(logging.Handler):
    def __init__(self, stream: IO[bytes]) -> None:
        super().__init__()
        self._stream = stream

    def emit(self, record: logging.LogRecord) -> None:
        kind = "warning" if record.levelno >= logging.WARNING else "stage"
        send(self._stream, kind, record.getMessage())


def _stream_of(connection: socket.socket) -> IO[bytes]:
    return cast(IO[bytes], connection.makefile("rwb"))


def _serve(stream: IO[bytes]) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    logger = logging.getLogger("worker_runtime")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_Progress(stream))
    while True:
        try:
            name, arguments = receive(stream)
        except EOFError:
            return
        try:
            function = pkgutil.resolve_name(name)
            logger.info("starting")
            send(stream, "returned", function(*arguments))
        except Exception as error:
            verdict = Verdict.of(error)
            send(stream, "raised", [verdict.outcome.value, verdict.detail])


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    _serve(_stream_of(socket.socket(fileno=int(sys.argv[1]))))
