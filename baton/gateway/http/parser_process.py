"""A child process that reads big bodies. A thread would not do, as parsing JSON holds the GIL."""

import contextlib
import gc
import os
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable, Sequence
from typing import TypeVar

import psutil

from baton.gateway.http.errors import ApiError
from baton.gateway.http.fields import Json
from baton.gateway.http.json_body import parse_lazily

T = TypeVar("T")

MAX_MEMORY_MIB = 400  # for one body, beside what the process takes when idle

_MAIN = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class ParserProcess:
    """Started when it is first needed. It ends when its pipe closes, so also with its parent."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, pieces: Sequence[bytes], reader: Callable[[Json], T]) -> T:
        """What the reader makes of the body, or raises. It blocks, and serves one thread at a time.

        The reader and its result are pickled, so the result must not have many objects.
        """
        if self._process is None or self._process.poll() is not None:
            self.close()
            self._process = _start()
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((reader, sum(map(len, pieces))), process.stdin)
            process.stdin.writelines(pieces)
            process.stdin.flush()
            result: T | Exception = pickle.load(process.stdout)
        except (OSError, ValueError, EOFError, pickle.UnpicklingError):
            self.close()
            message = "the process that parses big bodies has ended; send it again"
            raise ApiError(503, "unavailable", message) from None
        if isinstance(result, Exception):
            try:
                raise result
            finally:
                del result  # or it would hold itself, and the body, in a cycle
        return result

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:  # which closes its pipes, and waits
                process.kill()


def _start() -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _MAIN, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the gateway, which still has requests to finish
    )


def main() -> None:
    most_bytes = psutil.Process().memory_info().vms + MAX_MEMORY_MIB * 2**20
    with contextlib.suppress(OSError, ValueError):  # only Linux is sure to have this limit
        resource.setrlimit(resource.RLIMIT_AS, (most_bytes, most_bytes))
    gc.freeze()
    gc.disable()  # JSON has no cycles, and looking for them would take most of the time
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump(_read_next(), sys.stdout.buffer)
            sys.stdout.buffer.flush()
            gc.collect()


def _read_next() -> object:
    reader, size_bytes = pickle.load(sys.stdin.buffer)
    data = sys.stdin.buffer.read(size_bytes)
    try:
        return reader(parse_lazily(data))
    except MemoryError:
        pass
    except Exception as error:
        return error
    message = f"the body has so many values that they take over {MAX_MEMORY_MIB} MiB; send fewer"
    return ApiError(413, "request_too_large", message)
