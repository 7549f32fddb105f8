"""The prefill worker: runs chunks, samples the first token and holds KV until it has been taken."""

from baton.v1 import common_pb2
from worker_runtime import serving
from worker_runtime.settings import WorkerSettings


async def serve(settings: WorkerSettings) -> None:
    """Serves until drained or signalled. The scheduler may also lend it out to decode."""
    await serving.serve(settings, common_pb2.ROLE_PREFILL)
