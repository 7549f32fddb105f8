import asyncio

import pytest

from baton.adapter.attempts.attempt import Attempt
from baton.adapter.attempts.reports import ReportBatcher
from baton.telemetry.tracing import Tracing
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from tests.support.rigs.server_rig import until


async def test_the_output_of_many_streams_is_one_report_and_a_large_reply_is_several():
    reports = []
    batcher = ReportBatcher(reports.append, 0.025)
    for attempt in range(100):
        batcher.token(attempt, 7, None, first=False)
    batcher.update(pb.Update(attempt=0, kind=pb.UPDATE_KIND_FINISHED))
    await until(lambda: reports)
    assert [(len(report.token_ids), len(report.updates)) for report in reports] == [(100, 1)]

    batcher.relay(1, common_pb2.Reply(status=200, data=bytes(2**21)), 0, 0)
    pieces = [piece.reply for report in reports[1:] for piece in report.relayed]
    assert [(piece.status, len(piece.data)) for piece in pieces] == [(200, 2**20), (0, 2**20)]


@pytest.mark.parametrize(
    "urgent",
    [
        lambda attempt: attempt.token(9, None),
        lambda attempt: attempt.relay(common_pb2.Reply(status=200, data=b"first")),
        lambda attempt: attempt.report(pb.Update(kind=pb.UPDATE_KIND_PREFILLED)),
        lambda attempt: attempt.end(pb.Update(kind=pb.UPDATE_KIND_RELEASED), "w"),
    ],
    ids=["first token", "first piece", "update", "end"],
)
async def test_steady_output_waits_for_the_interval_or_for_something_urgent(urgent):
    reports = []
    batcher = ReportBatcher(reports.append, interval_s=3600)
    tracing = Tracing("test")
    tokens, pieces, other = (Attempt(pb.Place(attempt=n), batcher, tracing) for n in (1, 2, 3))
    tokens.token(1, None)
    pieces.relay(common_pb2.Reply(status=200, data=b"a"))
    await until(lambda: reports)

    tokens.token(2, None)
    pieces.relay(common_pb2.Reply(data=b"b"))
    await asyncio.sleep(0.02)  # timers fire in order, so an urgent report would be out by now
    assert len(reports) == 1

    urgent(other)
    await until(lambda: len(reports) == 2)
    assert (reports[1].token_ids[0], reports[1].relayed[0].reply.data) == (2, b"b")


async def test_steady_output_alone_is_reported_when_the_interval_has_passed():
    reports = []
    batcher = ReportBatcher(reports.append, interval_s=0.01)
    for token_id in range(3):
        batcher.token(1, token_id, None, first=False)
        await until(lambda sent=token_id: len(reports) > sent)
    assert [report.token_ids for report in reports] == [[0], [1], [2]]
