"""Planted faults, and the error that a process cannot recover from."""

import os
import resource
import signal
import sys
import threading

from tests.support.pretended_cuda import machine

_sticky = []


def meet(place):
    """Does what is planted there. Returns whether the caller is to spoil its result."""
    here = "checks" if "worker_runtime.models.checks.isolation" in sys.orig_argv else "workers"
    fault = machine().faults.get(place) if machine().faults_in in ("all", here) else None
    if fault == "error":
        raise RuntimeError(f"planted error in {place}")
    if fault == "illegal":
        poison("an illegal memory access was encountered")
    if fault == "hang":
        threading.Event().wait()
    if fault == "crash":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.kill(os.getpid(), signal.SIGSEGV)
    return fault == "wrong"


def poison(cause):
    """The launch itself succeeds, and every later call fails."""
    _sticky.append(cause)


def raise_if_poisoned():
    if _sticky:
        raise cuda_error(_sticky[0])


def forget():
    """As a new process would."""
    _sticky.clear()


def cuda_error(cause):
    return sys.modules["torch"].AcceleratorError(f"CUDA error: {cause}")
