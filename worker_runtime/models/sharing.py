"""Memory that another process on this machine can map, described by plain JSON."""

import logging
import mmap
import os
import warnings
from collections.abc import Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from worker_runtime.fast_paths import FastPath
from worker_runtime.models.checks.verdict import Verdict

log = logging.getLogger(__name__)

_MEMFD_NAME = "baton-kv"


class Region(Protocol):
    data: Tensor  # bytes

    def handle(self) -> Mapping[str, Any] | None:
        """What `open` needs in another process, or None if this memory cannot be shared."""

    def open(self, handle: Mapping[str, Any]) -> Tensor:
        """Maps a peer's region for as long as the tensor lives."""

    def close(self) -> None:
        """The memory goes back with the last tensor that views it."""


class HostRegion:
    """A memfd: it has no name to leave behind, and the size of /dev/shm does not limit it.

    Pages take memory only once they are touched. Without memfd, as on macOS, it is private.
    """

    def __init__(self, size_bytes: int) -> None:
        self._fd = os.memfd_create(_MEMFD_NAME) if hasattr(os, "memfd_create") else -1
        if self._fd >= 0:
            os.ftruncate(self._fd, size_bytes)
        self.data = torch.frombuffer(mmap.mmap(self._fd, size_bytes), dtype=torch.uint8)

    def handle(self) -> Mapping[str, Any] | None:
        return {"pid": os.getpid(), "fd": self._fd} if self._fd >= 0 else None

    def open(self, handle: Mapping[str, Any]) -> Tensor:
        path = f"/proc/{handle['pid']:d}/fd/{handle['fd']:d}"
        # In another container those numbers may be anything, and opening a pipe could hang.
        if not os.readlink(path).startswith(f"/memfd:{_MEMFD_NAME} "):
            raise OSError(f"{path} is not a KV pool")
        with open(path, "rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # it is read-only
            return torch.frombuffer(mapping, dtype=torch.uint8)

    def close(self) -> None:
        self.data = self.data.new_empty(0)
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


class CudaRegion:
    """CUDA IPC, by the calls beneath torch.multiprocessing, without its pickling."""

    def __init__(self, size_bytes: int, device: torch.device, ipc: bool = True) -> None:
        self.data = torch.empty(size_bytes, dtype=torch.uint8, device=device)
        self._ipc = ipc
        self._handle: Mapping[str, Any] | None = None

    def handle(self) -> Mapping[str, Any] | None:
        if self._ipc and self._handle is None:
            log.info("trying fast path %s", FastPath.CUDA_IPC)
            try:
                self._handle = self.export()
            except RuntimeError as error:  # some drivers and allocator settings have no IPC
                log.warning(
                    "serving without fast path %s (%s)", FastPath.CUDA_IPC, Verdict.of(error)
                )
                self._ipc = False
        return self._handle

    def export(self) -> Mapping[str, Any]:
        shared = self.data.untyped_storage()._share_cuda_()  # type: ignore[no-untyped-call]
        _, memory, size_bytes, offset_bytes, counter, counter_offset, _, _ = shared
        # torch counts one reader for each handle, in a file to which that reader writes. Ours has
        # any number of readers and lasts as long as the worker, so we leave that out.
        torch.UntypedStorage._release_ipc_counter_cuda(counter, counter_offset)
        return {"memory": memory.hex(), "size_bytes": size_bytes, "offset_bytes": offset_bytes}

    def open(self, handle: Mapping[str, Any] | None) -> Tensor:
        if not self._ipc or handle is None:
            raise OSError(f"one of the two workers serves without fast path {FastPath.CUDA_IPC}")
        # Mapped into our own device, whatever the peer calls its GPU. No event is waited for,
        # because a step has finished on the GPU before anyone is told of its KV.
        storage = torch.UntypedStorage._new_shared_cuda(
            self.data.device.index,
            bytes.fromhex(handle["memory"]),
            handle["size_bytes"],
            handle["offset_bytes"],
            b"/baton-no-counter",
            0,
            b"",
            False,
        )
        return self.data.new_empty(0).set_(storage)

    def close(self) -> None:
        self.data = self.data.new_empty(0)
