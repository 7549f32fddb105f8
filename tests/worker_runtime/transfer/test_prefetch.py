"""A prompt's blocks move ahead of its hand-off, between toy workers."""

import asyncio

import pytest

from baton.v1 import worker_pb2 as pb
from tests.support.fakes.worker_script import (
    SECRET,
    ScriptedScheduler,
    block_hashes,
    grant,
    place,
    pull,
    whole,
)
from tests.support.rigs.server_rig import until
from worker_runtime.memory import KvMemory
from worker_runtime.toy import reference_answer
from worker_runtime.transfer.service import KvService

PROMPT = list(range(100))
ANSWER = reference_answer(PROMPT, 8, ignore_eos=True)


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted


@pytest.fixture
def reads(monkeypatch):
    """The ranges that sources are asked for. They answer only while `reads.go_on` is set."""

    class Reads(list):
        go_on = asyncio.Event()
        written = 0

    async def find(self, wanted, context, find=KvService._find):
        reads.append((wanted.start, wanted.end))
        await reads.go_on.wait()
        return await find(self, wanted, context)

    def write(self, *arguments, write=KvMemory.write_to_cache):
        write(self, *arguments)
        reads.written += 1

    reads = Reads()
    reads.go_on.set()
    monkeypatch.setattr(KvService, "_find", find)
    monkeypatch.setattr(KvMemory, "write_to_cache", write)
    return reads


@pytest.fixture
async def source(scheduler):
    worker = await scheduler.toy("source")
    worker.order(place(1, PROMPT))
    await worker.run_batch((1, 0, 100))
    return worker.hello.kv_address


def prefetch(source, first, last, secret=SECRET):
    order = pb.Prefetch(source_address=source, source_attempt=1, source_secret=secret)
    order.first_block = first
    order.block_hashes.extend(block_hashes(PROMPT)[first:last])
    return pb.Order(prefetch=order)


def hand_off(worker, source):
    worker.order(place(2, PROMPT, answer=ANSWER[:1]), pull(2, source, 1, 100), grant(2))


async def pulled_tokens(worker):
    update = await worker.next_update(2, "PULLED")
    assert await worker.answer(2) == ANSWER[1:]
    return update.copied_tokens


@pytest.mark.parametrize("transport", ["grpc", "auto"])
async def test_the_pull_fetches_only_what_no_prefetch_brought(scheduler, source, reads, transport):
    worker = await scheduler.toy(kv_transport=transport)
    worker.order(prefetch(source, 1, 3), prefetch(source, 2, 5))
    await until(lambda: reads.written == 2)
    hand_off(worker, source)
    assert await pulled_tokens(worker) == 16 + 20
    assert transport != "grpc" or sorted(reads) == [(0, 16), (16, 48), (48, 80), (80, 100)]


async def test_the_pull_waits_for_a_prefetch_under_way_and_replaces_the_rest(
    scheduler, source, reads
):
    worker = await scheduler.toy(kv_transport="grpc")
    reads.go_on.clear()
    worker.order(prefetch(source, 0, 2), prefetch(source, 2, 4))
    await until(lambda: reads)
    hand_off(worker, source)
    await worker.settle()
    reads.go_on.set()
    assert await pulled_tokens(worker) == 68
    assert reads == [(0, 32), (32, 100)]


async def test_a_prefetch_that_is_refused_costs_only_time(scheduler, source, reads):
    worker = await scheduler.toy()
    worker.order(prefetch(source, 0, 4, secret=b"another"))
    await until(lambda: reads)
    hand_off(worker, source)
    assert await pulled_tokens(worker) == 100


async def test_it_takes_only_blocks_that_nobody_holds_and_gives_them_up(scheduler, source, reads):
    worker = await scheduler.toy(kv_transport="grpc", kv_tokens=6 * 16)
    other = [7] * 60
    worker.order(place(3, other, 30))
    await worker.run_batch((3, 0, 60))
    worker.order(prefetch(source, 0, 6))
    await until(lambda: reads.written)
    assert reads == [(0, 32)]
    worker.order(grant(3))  # it grows into all six blocks
    assert await worker.answer(3) == reference_answer(other, 30, ignore_eos=True)
    worker.order(*whole(4, PROMPT[:40]))
    assert await worker.answer(4) == reference_answer(PROMPT[:40], 8, ignore_eos=True)
