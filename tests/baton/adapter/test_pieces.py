import pytest

from baton.adapter import events, news
from baton.adapter.dialects.withheld import Withheld
from baton.adapter.errors import ServerError
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from tests.support.server_rig import until


@pytest.mark.parametrize("size", [1, 2, 7, 1000])
def test_events_are_read_wherever_the_stream_is_cut(size):
    stream = ': ping\n\ndata: {"a": "é"}\r\n\r\nevent: x\ndata:{"b":\ndata: 2}\n\ndata: [DONE]\n\n'
    data, reader = stream.encode(), events.EventReader()
    found = [e for at in range(0, len(data), size) for e in reader.feed(data[at : at + size])]
    assert found == [{"a": "é"}, {"b": 2}]


def test_an_endless_event_is_cut_off(monkeypatch):
    monkeypatch.setattr(events, "MAX_EVENT_BYTES", 10)
    with pytest.raises(ServerError, match="event of over"):
        events.EventReader().feed(b"data: 0123456789")


async def test_the_news_of_many_streams_is_one_report_and_a_large_reply_is_several():
    reports = []
    packer = news.News(reports.append)
    for attempt in range(100):
        packer.token(attempt, 7, None)
    packer.update(pb.Update(attempt=0, kind=pb.UPDATE_KIND_FINISHED))
    await until(lambda: reports)
    assert [(len(report.token_ids), len(report.updates)) for report in reports] == [(100, 1)]

    packer.relay(1, common_pb2.Reply(status=200, data=bytes(2**21)), 0, 0)
    pieces = [piece.reply for report in reports[1:] for piece in report.relayed]
    assert [(piece.status, len(piece.data)) for piece in pieces] == [(200, 2**20), (0, 2**20)]


@pytest.mark.parametrize(
    ("text", "missing", "last", "expected"),
    [
        (" 🦜", 2, 0x9C, [256, 0xA6, 0x9C]),
        (" 🦜", 4, 0x9C, [*" 🦜".encode()]),
        ("🦜", 2, 0x9C, [257, 0xA6, 0x9C]),
        ("\ufffda", 1, ord("a"), [*"\ufffda".encode()]),
    ],
)
def test_withheld_tokens_are_found_from_their_text_and_count(text, missing, last, expected):
    pieces = [bytes([byte]) for byte in range(256)] + [b" \xf0\x9f", b"\xf0\x9f", b"\x9f\xa6"]
    withheld = Withheld(pieces.__getitem__, len(pieces))
    assert withheld.restore(text.encode(), missing, last) == expected
