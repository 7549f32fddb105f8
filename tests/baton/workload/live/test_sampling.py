import asyncio
import itertools

import pytest
from grpc import StatusCode

from baton.client import BatonError
from baton.v1 import scheduler_pb2 as pb
from baton.workload.live.sampling import sample_cluster
from baton.workload.rows import Run


def state(sequences, worker, preemptions):
    workers = [pb.WorkerState(name="d0", kv_blocks=8, kv_blocks_used=2, sequences=sequences)]
    requests = [pb.RequestState(request_id="batch", worker=worker, preemptions=preemptions)]
    model = pb.ModelState(name="toy", workers=workers, requests=requests)
    return pb.GetClusterResponse(models=[model, pb.ModelState(name="other", workers=workers)])


class ScriptedClient:
    def __init__(self, *answers):
        self._answers = iter(answers)

    async def cluster(self, max_requests):
        if isinstance(answer := next(self._answers), BaseException):
            raise answer
        return answer


async def test_a_preemption_is_marked_once_on_the_worker_that_the_victim_left():
    lost = BatonError(StatusCode.DEADLINE_EXCEEDED, "slow")
    answers = state(3, "d0", 0), lost, state(2, "", 1), state(1, "d1", 1), asyncio.CancelledError()
    run = Run([])
    with pytest.raises(asyncio.CancelledError):
        await sample_cluster(ScriptedClient(*answers), "toy", run, itertools.count().__next__)
    assert [(step.decodes, step.kv_share) for step in run.steps["d0"]] == [
        (3, 0.25),
        (2, 0.25),
        (1, 0.25),
    ]
    assert [(mark.worker, mark.victim) for mark in run.preemptions] == [("d0", "batch")]
