"""Draws a live run's timelines from samples of the cluster's state."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

from baton.client import AsyncClient, BatonError
from baton.v1.scheduler_pb2 import ModelState, RequestState
from baton.workload.rows import PreemptionMark, Run, StepMark

_FIRST_PERIOD_S = 0.05
_PERIOD_SHARE = 1 / 400  # of the time so far, so that a long run is watched less closely
_LISTED_REQUESTS = 1000


async def sample_cluster(
    client: AsyncClient, name: str, run: Run, now_s: Callable[[], float]
) -> None:
    """Adds to `run` until it is cancelled. A sample that fails leaves a gap."""
    before: dict[str, RequestState] = {}
    while True:
        start_s = now_s()
        await asyncio.sleep(max(_FIRST_PERIOD_S, start_s * _PERIOD_SHARE))
        with contextlib.suppress(BatonError):
            for model in (await client.cluster(_LISTED_REQUESTS)).models:
                if model.name == name:
                    _add_workers(run, model, start_s, now_s())
                    run.preemptions.extend(_preemptions(before, model.requests, now_s()))
                    before = {request.request_id: request for request in model.requests}


def _add_workers(run: Run, model: ModelState, start_s: float, end_s: float) -> None:
    for worker in model.workers:
        kv_share = worker.kv_blocks_used / max(1, worker.kv_blocks)
        mark = StepMark(start_s, end_s, worker.sequences, 0, kv_share)
        run.steps.setdefault(worker.name, []).append(mark)


def _preemptions(
    before: dict[str, RequestState], requests: Iterable[RequestState], at_s: float
) -> Iterable[PreemptionMark]:
    """A sample shows neither how a victim yielded nor to whom."""
    for request in requests:
        earlier = before.get(request.request_id)
        if earlier and request.preemptions > earlier.preemptions:
            worker = earlier.worker or request.worker
            yield PreemptionMark(at_s, worker, "", request.request_id, "")
