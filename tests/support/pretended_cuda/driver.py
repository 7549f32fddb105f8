"""libcuda, libcublas and `cuda.bindings`. SMs are split in multiples of 8, as on Hopper."""

import ctypes
import enum
import sys
import threading
from types import ModuleType, SimpleNamespace

from tests.support.pretended_cuda import faults, machine

green_streams = {}  # the SMs of each, by its handle
sm_targets = {}  # by cuBLAS handle, of which each thread has one

Result = enum.IntEnum("CUresult", {"CUDA_SUCCESS": 0, "CUDA_ERROR_INVALID_VALUE": 1})
_SM, _DEFAULT_STREAM, _NON_BLOCKING = object(), object(), object()


def blas_handle():
    return threading.get_ident()


def _writes(field):
    def write(reference):
        reference._obj.value = getattr(machine(), field)
        return 0

    return write


def _set_sm_count_target(handle, sms):
    # ctypes would cut a bare int to 32 bits.
    if faults.meet("cublas") or handle.value != blas_handle():
        return 1
    sm_targets[handle.value] = sms
    return 0


def _sms(count):
    return SimpleNamespace(sm=SimpleNamespace(smCount=count))


def _answer(valid, *results):
    return Result(0 if valid else 1), *results


def _split(groups, whole, flags, least):
    taken = -(-least // 8) * 8
    rest = whole.sm.smCount - taken
    return _answer(groups == 1 and flags == 0 and rest >= 0, [_sms(taken)], 1, _sms(rest))


def _create_context(description, gpu, flags):
    return _answer(not faults.meet("green") and flags is _DEFAULT_STREAM, description)


def _create_stream(context, flags, priority):
    handle = 0x7000 + len(green_streams)
    green_streams[handle] = context.sm.smCount
    return _answer(flags is _NON_BLOCKING, handle)


def install():
    libraries = {
        "libcuda.so.1": SimpleNamespace(
            cuInit=lambda flags: 0 if machine().gpus else 100,
            cuDeviceGetCount=_writes("gpus"),
            cuDriverGetVersion=_writes("driver_cuda"),
        ),
        "libcublas.so.13": SimpleNamespace(cublasSetSmCountTarget=_set_sm_count_target),
    }

    class Library(ctypes.CDLL):
        def __new__(cls, name, *arguments, **keywords):
            return libraries.get(name) or super().__new__(cls)

    ctypes.CDLL = Library
    cuda, bindings = ModuleType("cuda"), ModuleType("cuda.bindings")
    bindings.driver = SimpleNamespace(
        CUresult=Result,
        CUdevResourceType=SimpleNamespace(CU_DEV_RESOURCE_TYPE_SM=_SM),
        CUgreenCtxCreate_flags=SimpleNamespace(CU_GREEN_CTX_DEFAULT_STREAM=_DEFAULT_STREAM),
        CUstream_flags=SimpleNamespace(CU_STREAM_NON_BLOCKING=_NON_BLOCKING),
        cuDeviceGet=lambda index: _answer(index < machine().gpus, index),
        cuDeviceGetDevResource=lambda gpu, kind: _answer(kind is _SM, _sms(machine().sms)),
        cuDevSmResourceSplitByCount=_split,
        cuDevResourceGenerateDesc=lambda parts, count: _answer(len(parts) == count, parts[0]),
        cuGreenCtxCreate=_create_context,
        cuGreenCtxStreamCreate=_create_stream,
    )
    sys.modules.update({"cuda": cuda, "cuda.bindings": bindings})
