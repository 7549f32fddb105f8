"""Steps that the tests of the cache's tiers share, on toy workers under a scripted scheduler."""

import asyncio
import itertools
import threading

from baton.v1 import worker_pb2 as pb
from tests.support.fakes.worker_script import PATIENCE_S, block_hashes, copy, grant, place, whole
from worker_runtime.toy import reference_answer

DEVICE, HOST = pb.TIER_DEVICE, pb.TIER_HOST
PROMPT = list(range(100))
HASHES = block_hashes(PROMPT)  # six
ids = itertools.count(1000)


def gib(blocks):
    return blocks * 128 / 2**30


def prompt_of(byte):
    return [byte] * len(PROMPT)


async def compute(worker, prompt=PROMPT):
    """Leaves the prompt's blocks cached on the device."""
    worker.order(*whole(attempt := next(ids), prompt, 1))
    await worker.answer(attempt)


async def save(worker, hashes=HASHES):
    worker.order(copy(copy_id := next(ids), hashes, HOST))
    return await worker.copied(copy_id)


async def empty_device(worker):
    """Writes other KV to every block."""
    start, tokens = next(ids), worker.hello.budgets.kv_blocks * 16 - 1
    await compute(worker, [*divmod(start, 256), *[7] * (tokens - 2)])


async def finish(worker, attempt, prompt=PROMPT):
    """Checks the answer of a placed prompt, and returns how many of its tokens were computed."""
    _, [fresh] = await worker.run_batch((attempt, 0, len(prompt)))
    worker.order(grant(attempt))
    assert await worker.answer(attempt) == reference_answer(prompt, 8, ignore_eos=True)
    return fresh


async def fetch(worker, copy_id, source=None, prompt=PROMPT, **more):
    """Places the prompt, copies its blocks to the device and finishes it. Returns both results."""
    attempt = next(ids)
    worker.order(
        place(attempt, prompt), copy(copy_id, block_hashes(prompt), DEVICE, source, **more)
    )
    return await worker.copied(copy_id), await finish(worker, attempt, prompt)


class Gate:
    """Holds up a method's calls on threads whose names start as given, before they do anything."""

    def __init__(self, monkeypatch, owner, method, thread_name):
        self._reached, self._open = threading.Event(), threading.Event()
        real = getattr(owner, method)

        def gated(*arguments):
            if threading.current_thread().name.startswith(thread_name):
                self._reached.set()
                self._open.wait(PATIENCE_S)
            return real(*arguments)

        monkeypatch.setattr(owner, method, gated)

    async def reached(self):
        assert await asyncio.to_thread(self._reached.wait, PATIENCE_S)

    def open(self):
        self._open.set()
