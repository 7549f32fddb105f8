"""What this machine has, found without importing torch into this process."""

import contextlib
import importlib.metadata
import math
import os
import socket
from pathlib import Path

import psutil

from baton.net.listening import listen
from worker_runtime.models.checks.isolation import Child
from worker_runtime.models.checks.verdict import CheckError
from worker_runtime.models.cuda_driver import find_driver

_COUNT_TIMEOUT_S = 60


def count_gpus() -> int:
    """Those that a worker would take. If it would take none, it says why as it starts."""
    try:
        if importlib.metadata.version("torch").endswith("+cpu"):
            return 0
    except importlib.metadata.PackageNotFoundError:
        return 0
    driver = find_driver()
    if not (driver and driver.gpus):
        return 0
    # Only torch knows which drivers and GPUs it was built for.
    with contextlib.suppress(CheckError), Child(_COUNT_TIMEOUT_S) as child:
        return int(child.call("worker_runtime.models.devices:count_usable_gpus"))
    return 0


def count_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def reserve_port(host: str, port: int, flag: str = "--port") -> int:
    """Checks that a child can listen on the port, and for port 0 picks one.

    Workers must know the port before the scheduler runs, and a restart must keep it. A picked port
    is left in TIME_WAIT, so the kernel gives it to nobody who does not ask for it by number.
    """
    with listen(host, port, flag) as listener:
        picked: int = listener.getsockname()[1]
        if not port:
            # If this fails, the port is only less surely kept, and the child says what is wrong.
            with contextlib.suppress(OSError), socket.create_connection((reachable(host), picked)):
                listener.accept()[0].close()
        return picked


def reachable(host: str) -> str:
    """The address at which to call a server of this machine that is bound to `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
