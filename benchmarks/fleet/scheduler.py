"""The scheduler under test, in a process and on a core of its own."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil

from baton_cli.local.machine import reserve_port
from scheduler_svc.core.settings import CoreSettings
from scheduler_svc.server.settings import ServerSettings
from tests.compatibility.release import importing
from tests.support.cluster import BATON, HOST, as_flags, wait_until

_CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
_TIME_FLAGS = {
    CoreSettings: (
        "lend_after_ms",
        "max_stall_ms",
        "max_wait_s",
        "transfer_timeout_s",
        "stall_timeout_s",
    ),
    ServerSettings: ("worker_timeout_s", "rejoin_wait_s"),
}


@dataclass(frozen=True)
class SchedulerProcess:
    address: str
    process: psutil.Process
    profiled: bool

    def toggle_profiler(self) -> None:
        if self.profiled:
            self.process.send_signal(signal.SIGUSR1)


@contextmanager
def running_scheduler(
    tree: Path, factor: float, profile: Path | None
) -> Iterator[SchedulerProcess]:
    """Its settings are the defaults, with every time slowed. A failure prints its log's end."""
    port = reserve_port(HOST, 0)
    slowed = {n: getattr(kind(), n) * factor for kind, names in _TIME_FLAGS.items() for n in names}
    flags = as_flags(port=port, http_port=0, exit_with_stdin=True, **slowed)
    program = (sys.executable, Path(__file__).with_name("profiled.py"), profile)
    command = [*map(str, program if profile else BATON), "scheduler", *flags]
    env = os.environ | importing(tree)
    with tempfile.TemporaryFile() as log:
        _move_to(_CORES[-1:])  # which the child inherits
        process = subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=log, stderr=log)
        _move_to(_CORES[:1])
        try:
            wait_until(lambda: _is_listening(process, port), "the scheduler to listen")
            yield SchedulerProcess(f"{HOST}:{port}", psutil.Process(process.pid), bool(profile))
        except Exception:
            log.seek(0)
            print(log.read()[-3000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.terminate()
            process.communicate()


def _is_listening(process: subprocess.Popen[bytes], port: int) -> bool:
    if process.poll() is not None:
        raise RuntimeError(f"the scheduler exited with status {process.returncode}")
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


def _move_to(cores: list[int]) -> None:
    if cores:
        os.sched_setaffinity(0, cores)
