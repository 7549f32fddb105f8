"""What the commands that run a service share: logging, the event loop, and a parent's death."""

import os
import signal
import threading
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import uvloop

from baton.cli.logs import set_up_logging
from baton.config.settings import Settings, option

_ORPHAN_GRACE_S = 3.0


@dataclass(frozen=True, kw_only=True)
class ProcessSettings(Settings):
    """How a service's process behaves."""

    log_level: str = option(
        "info", "The least severe messages to log.", choices=("debug", "info", "warning", "error")
    )
    log_format: str = option(
        "text", "json writes one object a line, for a log collector.", choices=("text", "json")
    )
    exit_with_stdin: bool = option(
        False, "Stop when standard input closes, as a pipe from a parent does when that dies."
    )


def run_service(serve: Coroutine[Any, Any, None], process: ProcessSettings) -> None:
    set_up_logging(process.log_level, process.log_format)
    if process.exit_with_stdin:
        threading.Thread(target=_exit_with_stdin, name="baton-stdin", daemon=True).start()
    uvloop.run(serve)


def _exit_with_stdin() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE_S)
    os._exit(1)  # nobody is left to kill a process that is slow to stop
