"""The cache's figures for each tier, as all the views count them."""

from typing import NamedTuple

from scheduler_svc.core.state.entities import Request, Worker
from scheduler_svc.core.state.reasons import Reused

DEVICE, HOST, REMOTE = "device", "host", "remote"


class Size(NamedTuple):
    blocks: int
    capacity_blocks: int


def sizes(worker: Worker) -> dict[str, Size]:
    """A device's blocks are those that requests hold, and those that are only cached."""
    return {
        DEVICE: Size(worker.kv.used + worker.cached_blocks, worker.spec.kv_blocks),
        HOST: Size(worker.host.blocks, worker.host.kv.capacity),
    }


def reused_by(request: Request) -> Reused:
    """Once it has begun. An attached server gives one figure, which counts as its device's."""
    cached = request.cached_tokens
    return request.reused or Reused(cached, 0, 0, (), max(0, request.prompt_tokens - cached), None)
