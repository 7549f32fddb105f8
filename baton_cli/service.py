"""What the commands that run a service share: logging, the event loop, and a parent's death."""

import logging
import os
import signal
import threading
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import uvloop

from baton.settings import Settings, option

_ORPHAN_GRACE_S = 3.0


@dataclass(frozen=True, kw_only=True)
class ProcessSettings(Settings):
    """How a service's process behaves."""

    log_level: str = option(
        "info", "The least severe messages to log.", choices=("debug", "info", "warning", "error")
    )
    exit_with_stdin: bool = option(
        False, "Stop when standard input closes, as a pipe from a parent does when that dies."
    )


def run_service(serve: Coroutine[Any, Any, None], process: ProcessSettings) -> None:
    logging.basicConfig(
        level=process.log_level.upper(),
        format="%(asctime)s %(levelname)s %(message)s",
        datefmt="%H:%M:%S",
    )
    if process.log_level != "debug":
        for chatty in ("httpx", "httpx2"):  # a line for each request to a model hub
            logging.getLogger(chatty).setLevel(logging.WARNING)
    if process.exit_with_stdin:
        threading.Thread(target=_exit_with_stdin, name="baton-stdin", daemon=True).start()
    uvloop.run(serve)


def _exit_with_stdin() -> None:
    while os.read(0, 4096):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_ORPHAN_GRACE_S)
    os._exit(1)  # nobody is left to kill a process that is slow to stop
