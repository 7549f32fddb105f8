"""Streams and events. Work is done at once, but counts as unfinished until someone waits for it.

A *mark* is a stream and a count of its operations. The current device and stream are the thread's.
"""

import contextlib
import itertools
import threading

import torch

from tests.support.pretended_cuda import driver, faults, machine

lock = threading.RLock()  # Triton's interpreter keeps a launch in globals
launched = []  # each kernel's name
_streams, _defaults, _handles = [], {}, itertools.count(1)


class _Thread(threading.local):
    def __init__(self):
        self.device, self.streams = 0, {}
        self.capture = None  # the graph that is being captured
        self.waits = 0  # how often it has waited for the device


thread = _Thread()


def index_of(device):
    if device is not None and not isinstance(device, int):
        if torch.device(device).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = torch.device(device).index
    index = thread.device if device is None else device
    if index >= machine().gpus:
        raise faults.cuda_error("invalid device ordinal")
    faults.meet("context")
    return index


def forbid_in_capture():
    if thread.capture:
        thread.capture.invalid = True
        raise faults.cuda_error("operation not permitted when stream is capturing")


def wait_for(mark):
    forbid_in_capture()
    faults.raise_if_poisoned()
    thread.waits += 1
    stream, count = mark
    for other, reached in [*stream.follows.items(), (stream, count)]:
        other.finished = max(other.finished, reached)


def is_finished(mark):
    return mark[0].finished >= mark[1]


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", index_of(device))
        self.cuda_stream, self.priority, self.sms = next(_handles), priority, machine().sms
        self.queued = self.finished = 0
        self.follows = {}
        _streams.append(self)

    def enqueue(self):
        faults.raise_if_poisoned()
        self.queued += 1
        return self, self.queued

    def comes_after(self, mark):
        return mark[0] is self or is_finished(mark) or self.follows.get(mark[0], 0) >= mark[1]

    def synchronize(self):
        wait_for((self, self.queued))

    def wait_stream(self, other):
        self.follows[other] = other.queued

    def wait_event(self, event):
        self.follows.update([event.mark] if event.mark else [])


class ExternalStream(Stream):
    def __init__(self, handle, device=None):
        super().__init__(device)
        self.cuda_stream, self.sms = handle, driver.green_streams[handle]


class Event:
    _serials = itertools.count(1)

    def __init__(self, enable_timing=False, blocking=False):
        self.mark, self._timed = None, enable_timing

    def record(self, stream=None):
        self.mark, self._serial = (stream or current_stream()).enqueue(), next(self._serials)

    def synchronize(self):
        if self.mark:
            wait_for(self.mark)

    def elapsed_time(self, end):
        if not (self._timed and end._timed and is_finished(self.mark) and is_finished(end.mark)):
            raise RuntimeError("Both events must be timed and completed")
        return 1e6 / self._serial**4


def default_stream(device=None):
    index = index_of(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index))


def current_stream(device=None):
    return thread.streams.get(index_of(device)) or default_stream(device)


def set_stream(stream):
    thread.device = stream.device.index
    thread.streams[thread.device] = stream


@contextlib.contextmanager
def stream(chosen):
    device, before = thread.device, current_stream(chosen.device)
    set_stream(chosen)
    try:
        yield
    finally:
        set_stream(before)
        thread.device = device


def set_device(device):
    thread.device = index_of(device)


def synchronize(device=None):
    for each in [default_stream(device), *_streams]:
        if each.device.index == index_of(device):
            each.synchronize()
