"""Tells the workers of one machine how much memory the others mean to fill.

A cache takes its memory late, so free memory alone would be promised to every one of them. A claim
is a file that has the size, and counts for as long as its process has it locked.
"""

import contextlib
import fcntl
import logging
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger(__name__)


class Claim:
    """Without a temporary folder of this user's own, it sees no others, and they do not see it."""

    def __init__(self) -> None:
        self._folder = Path(os.environ.get("TMPDIR", "/tmp"), f"baton-host-memory-{os.getuid()}")
        self._held = contextlib.ExitStack()
        self.size_bytes = 0

    @contextlib.contextmanager
    def choosing(self) -> Iterator[int]:
        """Gives the bytes that others have claimed, and then claims `size_bytes`. One at a time."""
        with contextlib.ExitStack() as turn:
            try:
                self._wait_for_turn(turn)
                claimed_bytes = sum(map(_claimed_bytes, self._folder.iterdir()))
                file = self._held.enter_context(tempfile.NamedTemporaryFile("w", dir=self._folder))
                fcntl.flock(file, fcntl.LOCK_EX)
            except OSError as error:
                log.debug("cannot see other workers' host memory: %s", error)
                claimed_bytes, file = 0, None
            yield claimed_bytes
            if file:
                with contextlib.suppress(OSError):  # the disk is full
                    os.write(file.fileno(), b"%d" % self.size_bytes)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # the folder has been cleaned
            self._held.close()

    def _wait_for_turn(self, turn: contextlib.ExitStack) -> None:
        self._folder.mkdir(0o700, exist_ok=True)
        folder = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        turn.callback(os.close, folder)
        if os.fstat(folder).st_uid != os.getuid():
            raise PermissionError(f"{self._folder} is another user's")
        fcntl.flock(folder, fcntl.LOCK_EX)


def _claimed_bytes(path: Path) -> int:
    with contextlib.suppress(FileNotFoundError, ValueError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return int(file.read())
        path.unlink()  # its process was killed
    return 0
