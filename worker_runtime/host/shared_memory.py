"""Host memory that another process on this machine can map, and that is taken as it is touched."""

import mmap
import os
import secrets
from collections.abc import Mapping
from typing import Any


class SharedMemory:
    """On Linux it is a memfd, which has no name in any folder and so dies with its process."""

    def __init__(self, kind: str, size_bytes: int) -> None:
        self._nonce = secrets.token_hex(16)
        self._fd = -1  # to mmap, private memory
        if hasattr(os, "memfd_create"):
            self._fd = os.memfd_create(f"baton-{kind}-{self._nonce}")
            os.ftruncate(self._fd, size_bytes)
        self.data = mmap.mmap(self._fd, size_bytes)

    def handle(self) -> Mapping[str, Any] | None:
        """JSON data for `open_shared`, if this memory can be shared."""
        if self._fd < 0:
            return None
        return {"pid": os.getpid(), "fd": self._fd, "nonce": self._nonce}

    def close(self) -> None:
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def open_shared(kind: str, handle: Mapping[str, Any]) -> mmap.mmap:
    """Maps another process's memory for reading. Raises OSError if it cannot."""
    path, name = f"/proc/{int(handle['pid'])}/fd/{int(handle['fd'])}", f"{kind}-{handle['nonce']}"
    # On another machine, or after a restart, the same numbers may name any file at all.
    _require_name(path, name)
    with open(path, "rb") as file:
        _require_name(f"/proc/self/fd/{file.fileno()}", name)
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def _require_name(path: str, name: str) -> None:
    if os.readlink(path) != f"/memfd:baton-{name} (deleted)":
        raise OSError(f"{path} is not the source's pool")
