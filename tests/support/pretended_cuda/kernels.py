"""Triton's interpreter, made quicker, able to use bfloat16, and as strict as a launch is.

A kernel takes only tensors of the calling thread's device. An access outside them is illegal, and
so is waiting for the kernel before without being launched for that, or before Hopper.
"""

import atexit
import dataclasses
import functools
import importlib
import os
import pickle
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch
import triton.language as tl
import xxhash
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

from tests.support.pretended_cuda import faults, machine, memory, streams

_REMEMBERED_BYTES = 1 << 25
_REMEMBERED_RESULT_BYTES = 1 << 20
_bounds = []  # of the running kernel's tensors
_interpret, _cast = InterpretedFunction.run, InterpreterBuilder.cast_impl


def _launch(kernel, *arguments, grid, warmup, **keywords):
    early = keywords.get("launch_pdl", False)
    if early != keywords.get("EARLY", False) or (early and machine().capability[0] < 9):
        raise RuntimeError("griddepcontrol needs sm_90 and a launch that allows it")
    with streams.lock, torch._C.DisableTorchFunction():
        stream = streams.current_stream()
        for tensor in _tensors(arguments, keywords):
            if memory.device_of(tensor) != stream.device:
                raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
            memory.use_on(stream, tensor)
        run = functools.partial(_run, kernel, grid)
        if streams.thread.capture:
            streams.thread.capture.record(run, (arguments, keywords))
        else:
            stream.enqueue()
            run(arguments, keywords)


def _tensors(arguments, keywords):
    return [value for value in (*arguments, *keywords.values()) if isinstance(value, torch.Tensor)]


def _run(kernel, grid, arguments, keywords):
    streams.launched.append(kernel.__name__)
    wrong = faults.meet(kernel.__name__) or (keywords.get("EARLY") and faults.meet("early"))
    tensors = _tensors(arguments, keywords)
    before = [tensor.clone() for tensor in tensors] if wrong else []
    _interpret_or_recall(kernel, grid, arguments, keywords)
    for old, tensor in zip(before, tensors, strict=False):
        spoilt = tensor * 1.25 if tensor.is_floating_point() else tensor // 2
        tensor.copy_(tensor.where(tensor == old, spoilt))


def _interpret_or_recall(kernel, grid, arguments, keywords):
    tensors = _tensors(arguments, keywords)
    spans = [*map(_bytes, tensors)]
    _bounds[:] = [(data.data_ptr(), data.data_ptr() + len(data)) for data in spans]
    if sum(map(len, spans)) > _REMEMBERED_BYTES:
        _interpret(kernel, *arguments, grid=grid, warmup=False, **keywords)
        return
    before = [xxhash.xxh3_64_intdigest(data.numpy()) for data in spans]
    given = [*map(_describe, (*arguments, *keywords.items()))]
    key = xxhash.xxh3_128_hexdigest(repr((kernel.__name__, grid, before, given)).encode())
    remembered = Path(_folder(), key)
    if remembered.exists():
        for index, data in pickle.loads(remembered.read_bytes()).items():
            spans[index].numpy()[:] = data
        return
    _interpret(kernel, *arguments, grid=grid, warmup=False, **keywords)
    after = [xxhash.xxh3_64_intdigest(data.numpy()) for data in spans]
    changed = {i: spans[i].numpy() for i in range(len(after)) if after[i] != before[i]}
    if sum(map(len, changed.values())) <= _REMEMBERED_RESULT_BYTES:
        unfinished = remembered.with_suffix(f".{os.getpid()}")
        unfinished.write_bytes(pickle.dumps(changed))
        unfinished.rename(remembered)


def _bytes(tensor):
    if not tensor.is_contiguous():
        raise AssertionError("a kernel is given no strides, so its tensors must be contiguous")
    return tensor.view(-1).view(torch.uint8)


@functools.cache
def _folder():
    """Start-up runs each kernel again and again on the same inputs."""
    if machine().remembered:
        return machine().remembered
    folder = tempfile.mkdtemp(prefix="pretended-cuda-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _describe(value):
    if isinstance(value, tuple):
        return [*map(_describe, value)]
    return value.dtype if isinstance(value, torch.Tensor) else value


def _within_bounds(access, mask_index):
    def checked(builder, pointers, *rest, **keywords):
        used = pointers.data[np.broadcast_to(rest[mask_index].data, pointers.data.shape) != 0]
        if used.size:
            least, most = int(used.min()), int(used.max())
            if not any(first <= least and most < end for first, end in _bounds):
                faults.poison("an illegal memory access was encountered")
                faults.raise_if_poisoned()
        return access(builder, pointers, *rest, **keywords)

    return checked


def _widened(handle):
    """The interpreter holds bfloat16 as integers."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast_with_rounding(builder, source, kind):
    if kind.scalar != tl.bfloat16:
        return _cast(builder, _widened(source), kind)
    rounded = torch.from_numpy(np.array(_widened(source).data, np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _dot(builder, a, b, total, *precision):
    product = np.matmul(*(_widened(side).data.astype(np.float32) for side in (a, b)))
    return TensorHandle(product + total.data, total.dtype.scalar)


def install():
    InterpretedFunction.run = _launch
    # The rows that pad a graph hold NaN.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = _cast_with_rounding, _dot
    for name, mask_index in (("create_masked_load", 0), ("create_masked_store", 1)):
        access = getattr(InterpreterBuilder, name)
        setattr(InterpreterBuilder, name, _within_bounds(access, mask_index))
    cuda = importlib.import_module("triton.language.extra.cuda")
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None
    _spare_repeated_work()


def _spare_repeated_work():
    builder, np_dtype = interpreter.interpreter_builder, interpreter._get_np_dtype
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    known = {}
    interpreter._get_np_dtype = lambda kind: (
        known.get(kind.scalar.name) or known.setdefault(kind.scalar.name, [np_dtype(kind)])
    )[0]
    # It rebuilds the language for every call of every function, which is most of its time.
    patch, scope = interpreter._patch_lang, interpreter._LangPatchScope
    once = functools.cache(lambda: [patch(function) for function in (_launch, tl.zeros.fn)])
    interpreter._patch_lang = lambda function: once() and scope()
