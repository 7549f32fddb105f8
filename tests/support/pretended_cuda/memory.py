"""What is known of a tensor's storage: its device, and the work on it that has not finished."""

import mmap
import os

import torch

from tests.support.pretended_cuda import faults, machine, streams

HOST = torch.device("cpu")
_SPOILT_BYTES = 1 << 24  # more would take too long

registered = {}  # the end of each range of host memory that was pinned in place, by its start


class DeviceMemory:
    used_bytes = 0

    def __init__(self, device, size_bytes, filled):
        self.device, self.size_bytes = device, size_bytes
        self.filled = filled  # the mark of the operation that made it
        self.graph = streams.thread.capture is not None
        DeviceMemory.used_bytes += size_bytes
        if DeviceMemory.used_bytes > total_bytes():
            raise torch.OutOfMemoryError("CUDA out of memory.")

    def __del__(self):
        type(self).used_bytes -= self.size_bytes


class PinnedMemory:
    device = HOST

    def __init__(self):
        self.copies = []  # first byte, last byte + 1, mark


def total_bytes():
    return int(machine().memory_gib * 2**30)


def memory_of(tensor):
    if tensor.layout != torch.strided:
        return None
    return getattr(tensor.untyped_storage(), "memory", None)


def device_of(tensor):
    return memory.device if (memory := memory_of(tensor)) else tensor.device


def place(tensor, device, filled):
    storage = tensor.untyped_storage()
    storage.memory = DeviceMemory(device, storage.nbytes(), filled)


def pin(tensor):
    streams.forbid_in_capture()
    tensor.untyped_storage().memory = PinnedMemory()
    return tensor


def register(address, size_bytes, flags):
    """cudaHostRegister, which pins whole pages, and none twice."""
    streams.forbid_in_capture()
    first, end = address - address % mmap.PAGESIZE, address + size_bytes
    if any(a < end + -end % mmap.PAGESIZE and first < b for a, b in list(registered.items())):
        return 712
    registered[address] = end
    return 0


def unregister(address):
    return 0 if registered.pop(address, None) else 713


def is_pinned(tensor):
    """A copy that starts in a registered range must end in it."""
    first = tensor.data_ptr()
    for start, end in [] if memory_of(tensor) else list(registered.items()):
        if start <= first < end:
            if first + tensor.nbytes > end:
                raise faults.cuda_error("invalid argument")
            pin(tensor)
    return isinstance(memory_of(tensor), PinnedMemory)


def spoil(tensor):
    """Memory that nothing has written holds NaN, or -1."""
    if tensor.untyped_storage().nbytes() <= _SPOILT_BYTES:
        tensor.untyped_storage().fill_(255)


def use_on(stream, tensor):
    filled = getattr(memory_of(tensor), "filled", None)
    if filled and tensor.numel() and not stream.comes_after(filled):
        raise AssertionError("a race: one stream uses a tensor that another has not finished")


def start_copy(pinned, mark):
    memory = memory_of(pinned)
    memory.copies = [copy for copy in memory.copies if not streams.is_finished(copy[2])]
    memory.copies.append((*_span(pinned), mark))


def use_on_host(tensor):
    if copies := getattr(memory_of(tensor), "copies", None):
        first, end = _span(tensor)
        if any(a < end and first < b and not streams.is_finished(mark) for a, b, mark in copies):
            raise AssertionError("a race: the host uses pinned memory while a copy is under way")


def _span(tensor):
    first = tensor.storage_offset() * tensor.itemsize
    return first, first + tensor.nbytes


def share(storage):
    faults.meet("ipc")
    with streams.lock:
        fd, size_bytes = storage._share_fd_cpu_()
    handle = f"{os.getpid()} {fd}".encode()
    return storage.memory.device.index, handle, size_bytes, 0, b"/counter", 0, b"event", True


def open_shared(index, handle, size_bytes, offset_bytes, counter, at, event, waits):
    kinds = [type(value) for value in (index, handle, size_bytes, offset_bytes, counter, at, event)]
    assert kinds == [int, bytes, int, int, bytes, int, bytes] and isinstance(waits, bool)
    pid, fd = map(int, handle.split())
    try:
        if pid == os.getpid():
            raise OSError("a process cannot open its own handle")
        with open(f"/proc/{pid}/fd/{fd}", "r+b") as file:
            mapping = mmap.mmap(file.fileno(), 0)
    except OSError as error:
        raise faults.cuda_error("invalid device context") from error
    if faults.meet("ipc"):
        mapping = bytearray(size_bytes)
    storage = torch.frombuffer(mapping, dtype=torch.uint8).untyped_storage()
    storage.memory = DeviceMemory(torch.device("cuda", index), 0, None)
    return storage
