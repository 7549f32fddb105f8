"""The decode worker: pulls KV, spends grants, and pauses, swaps and drops sequences."""

from baton.v1 import common_pb2
from worker_runtime import serving
from worker_runtime.settings import WorkerSettings


async def serve(settings: WorkerSettings, mixed: bool = False) -> None:
    """Serves until drained or signalled. A `mixed` worker prefills too, even with lending off."""
    await serving.serve(settings, common_pb2.ROLE_MIXED if mixed else common_pb2.ROLE_DECODE)
