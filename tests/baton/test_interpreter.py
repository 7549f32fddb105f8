import asyncio
import gc
import weakref

from baton import interpreter
from tests.support.rigs.server_rig import until


class Cycle:
    def __init__(self):
        self.itself = self


async def test_old_garbage_is_collected_only_once_requests_no_longer_explain_the_memory(
    monkeypatch,
):
    monkeypatch.setattr(interpreter, "_CHECK_S", 0.001)
    monkeypatch.setattr(interpreter, "_SPARE_BLOCKS", 20_000)
    before, live, checks = gc.get_threshold(), 0, []
    task = asyncio.create_task(interpreter.collect_only_garbage(lambda: checks.append(1) or live))
    await until(lambda: checks)

    live = 600_000
    requests = [Cycle() for _ in range(100_000)]
    first = weakref.ref(requests[0])
    gc.collect(1)
    del requests
    checks.clear()
    await until(lambda: len(checks) > 3)
    assert first() is not None

    live = 0
    await until(lambda: first() is None)
    task.cancel()
    await asyncio.wait([task])
    assert gc.get_threshold() == before
