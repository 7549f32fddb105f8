"""Puts the parts in the place of `torch.cuda`. What is not listed here fails as with no GPU."""

import threading
from types import SimpleNamespace

import torch

from tests.support.pretended_cuda import driver, graphs, machine, memory, streams
from tests.support.pretended_cuda.tensors import OnGpu

_NAME = "Pretended GPU"


def _is_available():
    built_for = machine().torch_cuda
    return bool(machine().gpus and built_for and machine().driver_cuda >= int(built_for[:2]) * 1000)


def _properties(device=None):
    streams.index_of(device)
    major, minor = machine().capability
    return SimpleNamespace(
        name=_NAME,
        major=major,
        minor=minor,
        multi_processor_count=machine().sms,
        total_memory=memory.total_bytes(),
        memory_clock_rate=2_619_000,  # transformers chooses how to run experts by these two
        memory_bus_width=5120,
    )


def _mem_get_info(device=None):
    streams.index_of(device)
    return memory.total_bytes() - memory.DeviceMemory.used_bytes, memory.total_bytes()


def _empty_cache():
    if graphs.unended_pools:
        raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install():
    torch.version.cuda, torch.Generator = machine().torch_cuda, Generator
    taken = {
        streams: "Stream ExternalStream Event default_stream current_stream set_stream stream "
        "set_device synchronize",
        graphs: "CUDAGraph graph_pool_handle",
    }
    vars(torch.cuda).update(
        {name: getattr(module, name) for module, names in taken.items() for name in names.split()},
        is_available=_is_available,
        device_count=lambda: machine().gpus if machine().torch_cuda else 0,
        current_device=lambda: streams.thread.device,
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100"],
        get_device_properties=_properties,
        get_device_capability=lambda device=None: tuple(machine().capability),
        get_device_name=lambda device=None: _NAME,
        is_current_stream_capturing=lambda: streams.thread.capture is not None,
        mem_get_info=_mem_get_info,
        memory_allocated=lambda device=None: memory.DeviceMemory.used_bytes,
        memory_reserved=lambda device=None: memory.DeviceMemory.used_bytes,
        empty_cache=_empty_cache,
        current_blas_handle=driver.blas_handle,
        cudart=lambda: SimpleNamespace(
            cudaHostRegister=memory.register, cudaHostUnregister=memory.unregister
        ),
    )
    torch._C._cuda_endAllocateToPool = graphs.end_allocating
    torch.UntypedStorage._share_cuda_ = memory.share
    torch.UntypedStorage._new_shared_cuda = staticmethod(memory.open_shared)
    torch.UntypedStorage._release_ipc_counter_cuda = staticmethod(lambda counter, offset: None)
    _enter_on_every_thread()


def _enter_on_every_thread():
    """A mode belongs to the thread that entered it, so threads that already run do so late."""
    start = threading.Thread._bootstrap_inner

    def start_on_gpu(thread):
        with OnGpu():
            start(thread)

    threading.Thread._bootstrap_inner = start_on_gpu
    OnGpu().__enter__()
    for name in ("set_device", "current_stream", "synchronize"):
        setattr(torch.cuda, name, _entering(getattr(torch.cuda, name)))


def _entering(function):
    def call(*arguments):
        if not torch._C._len_torch_function_stack():
            OnGpu().__enter__()
        return function(*arguments)

    return call
