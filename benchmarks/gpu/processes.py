"""Runs a job's process, and ends it with all that it started."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import threading
from typing import IO

_LAST_WORDS_S = 5


def run_python(arguments: list[str], limit_s: float, log: IO[str]) -> int | None:
    """Returns the exit status, or None if it overran. Its output goes to `log` and to ours."""
    process = subprocess.Popen(
        [sys.executable, "-u", "-X", "faulthandler", *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        process_group=0,
        preexec_fn=_prepare_child,
    )
    copier = threading.Thread(target=_copy, args=(process.stdout, log), daemon=True)
    try:
        copier.start()
        return process.wait(limit_s)
    except subprocess.TimeoutExpired:
        # An interrupt shows its workers' logs. If it is stuck in a driver, an abort shows where.
        for number in (signal.SIGINT, signal.SIGABRT):
            process.send_signal(number)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_LAST_WORDS_S)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # or a worker could keep the GPU's memory
        copier.join(_LAST_WORDS_S)


def _prepare_child() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the children of a background job ignore it
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a model's core file would fill the disk


def _copy(output: IO[str], log: IO[str]) -> None:
    with output:
        for line in output:
            for file in (log, sys.stdout):
                print(line, end="", file=file, flush=True)
