from baton.adapter.attempts.reports import ReportBatcher
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb
from tests.support.rigs.server_rig import until


async def test_the_output_of_many_streams_is_one_report_and_a_large_reply_is_several():
    reports = []
    batcher = ReportBatcher(reports.append)
    for attempt in range(100):
        batcher.token(attempt, 7, None)
    batcher.update(pb.Update(attempt=0, kind=pb.UPDATE_KIND_FINISHED))
    await until(lambda: reports)
    assert [(len(report.token_ids), len(report.updates)) for report in reports] == [(100, 1)]

    batcher.relay(1, common_pb2.Reply(status=200, data=bytes(2**21)), 0, 0)
    pieces = [piece.reply for report in reports[1:] for piece in report.relayed]
    assert [(piece.status, len(piece.data)) for piece in pieces] == [(200, 2**20), (0, 2**20)]
