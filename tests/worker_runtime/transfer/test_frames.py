import pytest

from baton.v1 import kv_pb2
from worker_runtime.transfer import frames


@pytest.mark.parametrize("size", [1, 127, 128, 16_383, 16_384, 2**21 - 1, 2**21])
def test_a_frame_is_what_protobuf_writes_and_is_read_in_place(size):
    data = (b"\x0a\x81" * size)[:size]
    message = frames.wrap(memoryview(data))
    assert message == kv_pb2.ReadResponse(data=data).SerializeToString()
    assert frames.unwrap(message) == data
    assert frames.unwrap(message).obj is message


def test_a_field_that_a_later_version_adds_is_skipped():
    assert frames.unwrap(frames.wrap(memoryview(b"abc")) + b"\x10\x01") == b"abc"
