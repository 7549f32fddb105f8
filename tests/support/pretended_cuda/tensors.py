"""torch's operations on tensors that claim to be on a GPU.

They do not mix with the host's or turn into numpy. Reading one waits for its stream, a bad index
poisons the process, and new memory holds NaN. It is an error to use one before the stream that made
it has finished, or to touch pinned memory while it is being copied.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.pretended_cuda import faults, graphs, memory, streams
from tests.support.pretended_cuda.memory import HOST, device_of

_READS = {
    *("item", "tolist", "equal", "allclose", "nonzero", "masked_select", "unique", "bincount"),
    *("__bool__", "__int__", "__float__", "__index__", "__repr__", "__format__", "__contains__"),
}
_METADATA = {
    *("size", "dim", "numel", "stride", "storage_offset", "element_size", "data_ptr", "__len__"),
    *("untyped_storage", "is_contiguous", "is_floating_point", "__hash__", "__set__", "set_"),
    *("requires_grad_", "_has_compatible_shallow_copy_type"),
}
_EMPTY = {"empty", "empty_like", "new_empty"}
_RANDOM = {"normal_", "uniform_", "randn", "rand", "randint", "randn_like", "multinomial"}
_INDEXED = {"index_select", "embedding", "gather", "index_copy_"}
_IN_PLACE = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__ior__",
    "__iand__",
}


class OnGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name, keywords = function.__name__, dict(keywords or {})
        if name == "__get__":
            return _attribute(function, *arguments)
        if name in _METADATA:
            return function(*arguments, **keywords)
        if name in _SPECIAL:
            return _SPECIAL[name](*arguments, **keywords)
        return _operate(function, name, arguments, keywords)


def _attribute(getter, tensor):
    device = device_of(tensor)
    known = {"device": device, "is_cuda": device.type == "cuda", "is_cpu": device == HOST}
    name = getattr(getter.__self__, "__name__", None)
    return known[name] if name in known else getter(tensor)


def _tensors(*values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(*value)


def _resolved(device):
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return torch.device("cuda", streams.index_of(device)) if device.type == "cuda" else device


def _operate(function, name, arguments, keywords):
    given = list(_tensors(arguments, list(keywords.values())))
    gpus = {device_of(tensor) for tensor in given if device_of(tensor).type == "cuda"}
    device = next(iter(gpus), HOST)
    if keywords.get("device") is not None and name != "_parse_to":
        device = _resolved(keywords["device"])
        keywords["device"] = HOST if device.type == "cuda" else device
    if name in ("tensor", "as_tensor") and (gpus or device.type == "cuda"):
        return _to(function(*arguments, **keywords), device, copy=name == "tensor")
    if device.type != "cuda":
        return _operate_on_host(function, name, arguments, keywords, given)
    if name in ("numpy", "__array__"):
        raise TypeError(f"can't convert {device} device type tensor to numpy.")
    on_host = [tensor for tensor in given if device_of(tensor) == HOST and tensor.dim()]
    indexes = name in ("__getitem__", "__setitem__")
    if name == "__setitem__" and all(t is arguments[2] for t in given[1:]) and on_host:
        _copy(arguments[0][arguments[1]], arguments[2])
        return None
    index = list(_tensors(arguments[1])) if indexes else []
    mixed = [tensor for tensor in on_host if not any(tensor is part for part in index)]
    if len(gpus) > 1 or (mixed and "device" not in keywords):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    stream = streams.current_stream(device)
    listed = indexes and isinstance(arguments[1], list)
    if name in _READS or listed or any(t.dtype == torch.bool or not _on_gpu(t) for t in index):
        stream.synchronize()
    if name in _RANDOM and graphs.generator_is_capturing and not keywords.get("generator"):
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
    if name == "_scaled_dot_product_cudnn_attention":
        function = _cudnn_attention
    return _run(function, name, arguments, keywords, given, stream)


def _on_gpu(tensor):
    return device_of(tensor).type == "cuda"


def _writes(name, keywords):
    return name in _IN_PLACE or "out" in keywords or (name[-1] == "_" and name[-2] != "_")


def _new(result, given):
    storages = [tensor.untyped_storage() for tensor in given if tensor.layout == torch.strided]
    fresh = (tensor for tensor in _tensors(result) if tensor.layout == torch.strided)
    return [t for t in fresh if not any(t.untyped_storage() is other for other in storages)]


def _operate_on_host(function, name, arguments, keywords, given):
    pinned = keywords.pop("pin_memory", False)
    result = function(*arguments, **keywords)
    copying = [tensor for tensor in given if getattr(memory.memory_of(tensor), "copies", None)]
    if copying and name not in _EMPTY:
        is_view = any(True for _ in _tensors(result)) and not _new(result, given)
        if _writes(name, keywords) or not is_view:
            for tensor in copying:
                memory.use_on_host(tensor)
    return memory.pin(result) if pinned else result


def _run(function, name, arguments, keywords, given, stream):
    def run(arguments, keywords):
        return list(_tensors(function(*arguments, **keywords)))

    capture, writes = streams.thread.capture, _writes(name, keywords)
    if name in ("__getitem__", "__setitem__") and not _on_gpu(arguments[0]):
        raise RuntimeError("indices should be either on cpu or on the same device")
    if capture and writes:
        capture.record(run, (arguments, keywords))
        return None if name == "__setitem__" else keywords.get("out", given[0])
    try:
        with streams.lock:
            result = function(*arguments, **keywords)
    except (IndexError, RuntimeError) as error:
        if name in _INDEXED and "out of" in str(error):
            faults.poison("device-side assert triggered")
            faults.raise_if_poisoned()
        raise
    new, mark = _new(result, given), None
    if name in _EMPTY:
        memory.spoil(result)
    elif new or writes:
        mark = None if capture else stream.enqueue()
        for tensor in given:
            memory.use_on(stream, tensor)
    for tensor in new:
        memory.place(tensor, stream.device, mark)
    if capture and new:
        capture.record(_nothing if name in _EMPTY else run, (arguments, keywords), new)
    return result


def _nothing(arguments, keywords):
    return None


def _copy(target, source, non_blocking=False):
    if _on_gpu(target) == _on_gpu(source) and device_of(target) == device_of(source):
        return _operate(Tensor.copy_, "copy_", (target, source), {})
    on_gpu, other = (source, target) if _on_gpu(source) else (target, source)
    stream = streams.current_stream(device_of(on_gpu))
    streams.forbid_in_capture()  # CUDA would copy from the same host address at each replay
    memory.use_on(stream, on_gpu)
    mark = stream.enqueue()
    if non_blocking and memory.is_pinned(other):
        memory.start_copy(other, mark)
    else:
        streams.wait_for(mark)
        memory.use_on_host(other)
    with streams.lock:
        return target.copy_(source)


def _to(tensor, *arguments, copy=False, **keywords):
    if arguments and isinstance(arguments[0], Tensor):
        arguments = (device_of(arguments[0]), arguments[0].dtype)
    if arguments and isinstance(arguments[0], int):
        arguments = (_resolved(arguments[0]), *arguments[1:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **keywords)
    device, dtype = _resolved(device or device_of(tensor)), dtype or tensor.dtype
    if device == device_of(tensor):
        return _operate(Tensor.to, "to", (tensor, dtype), {"copy": copy})
    if "cuda" not in (device.type, device_of(tensor).type):
        return tensor.to(device, dtype)
    target = torch.empty_like(tensor, dtype=dtype)
    if device != HOST:
        stream = streams.current_stream(device)
        memory.place(target, device, (stream, stream.queued + 1))
    return _copy(target, tensor, non_blocking)


def _cudnn_attention(queries, keys, values, bias, with_log_sum_exp):
    if queries.itemsize != 2 or queries.shape[3] % 8 or keys.stride(3) != 1:
        raise RuntimeError("cuDNN Frontend error: No valid execution plans built.")
    attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, log_sum_exp = attend(queries, keys, -values if faults.meet("cudnn") else values)
    return out, log_sum_exp[..., None].contiguous() if with_log_sum_exp else None


_SPECIAL = {
    "to": _to,
    "cuda": lambda tensor, device="cuda", **keywords: _to(tensor, device or "cuda", **keywords),
    "cpu": lambda tensor: _to(tensor, HOST),
    "type_as": _to,
    "copy_": _copy,
    "pin_memory": lambda tensor: memory.pin(tensor.clone()),
    "is_pinned": memory.is_pinned,
    "record_stream": lambda tensor, stream: None,
}
