import pytest

from baton.adapter.http import sse
from baton.adapter.http.errors import ServerError


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_events_are_read_wherever_the_stream_is_cut(size):
    stream = ': ping\n\ndata: {"a": "é"}\r\n\r\nevent: x\ndata:{"b":\ndata: 2}\n\ndata: [DONE]\n\n'
    data, reader = stream.encode(), sse.EventReader()
    found = [e for at in range(0, len(data), size) for e in reader.feed(data[at : at + size])]
    assert found == [{"a": "é"}, {"b": 2}]


def test_an_endless_event_is_cut_off(monkeypatch):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 10)
    with pytest.raises(ServerError, match="event of over"):
        sse.EventReader().feed(b"data: 0123456789")
