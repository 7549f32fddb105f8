"""`ReadResponse` in its wire format. Going through protobuf would copy the KV four more times."""

import numpy as np

from baton.v1 import kv_pb2

_DATA_TAG = 0x0A  # field 1, with a length


def keep_buffers_mapped() -> None:
    """glibc would return each message's memory to the system, and fault it in again for the next.

    It keeps twice as much as the largest buffer that it has seen freed, up to one of 32 MiB.
    """
    np.empty(31 * 2**20, np.uint8)


def wrap(data: memoryview) -> bytes:
    return b"".join([_header(len(data)), data])


def unwrap(message: bytes) -> memoryview:
    for header_bytes in range(2, min(7, len(message))):
        if message[:header_bytes] == _header(len(message) - header_bytes):
            return memoryview(message)[header_bytes:]
    return memoryview(kv_pb2.ReadResponse.FromString(message).data)  # it has other fields too


def _header(size: int) -> bytes:
    header = bytearray([_DATA_TAG])
    while size >= 0x80:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])
