"""Cached blocks move between toy workers, from either tier and to either."""

import asyncio
import os
import signal
from unittest.mock import Mock

import grpc
import pytest

from baton.net.channels import open_channel
from baton.v1 import kv_pb2
from baton.v1.kv_pb2_grpc import KvServiceStub
from tests.support.fakes.worker_script import SECRET, block_hashes, copy, drop, place, share
from tests.support.rigs.tiers_rig import (
    DEVICE,
    HASHES,
    HOST,
    PROMPT,
    Gate,
    compute,
    empty_device,
    fetch,
    finish,
    prompt_of,
    save,
)
from worker_runtime.engine import PagedEngine
from worker_runtime.host.pool import HostPool, MappedHostPool
from worker_runtime.toy.pool import ToyPool, _MappedPool
from worker_runtime.transfer import shares

needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="it shares memory")
both_transports = pytest.mark.parametrize(
    "transport", ["grpc", pytest.param("local", marks=needs_memfd)]
)


@pytest.fixture
async def source(scheduler, monkeypatch):
    monkeypatch.setattr(shares, "_WAIT_S", 0.02)
    worker = await scheduler.toy("source", kv_tokens=256)
    await compute(worker)
    return worker


async def offer(source, copy_id, hashes=HASHES, **more):
    source.order(share(copy_id, hashes, **more))
    await source.settle()


@both_transports
@pytest.mark.parametrize("to", [DEVICE, HOST])
async def test_a_prefix_is_pulled_from_both_tiers_up_to_a_block_that_is_gone(
    scheduler, source, transport, to
):
    await save(source, HASHES[2:5])
    await compute(source, [5] * 220)  # which leaves the first two on the device
    worker = await scheduler.toy(kv_transport=transport)
    await offer(source, 1)
    if to == HOST:
        worker.order(copy(1, HASHES, HOST, source))
        assert await worker.copied(1) == (5, 5)
    assert await (fetch(worker, 2) if to == HOST else fetch(worker, 1, source)) == ((5, 5), 20)
    assert not worker.copies[1].error


@both_transports
async def test_only_what_is_lacking_is_pulled(scheduler, source, transport):
    worker = await scheduler.toy(kv_transport=transport)
    await compute(worker, PROMPT[:40])
    await offer(source, 1)
    assert await fetch(worker, 1, source) == ((6, 4), 4)


@pytest.mark.parametrize(
    ("transport", "from_host", "read"),
    [
        ("grpc", False, (ToyPool, "gather", "kv-read")),
        ("grpc", True, (HostPool, "read_bytes", "kv-read")),
        pytest.param("local", False, (_MappedPool, "gather", "kv-pull"), marks=needs_memfd),
        pytest.param("local", True, (MappedHostPool, "gather", "kv-pull"), marks=needs_memfd),
    ],
)
async def test_a_block_that_leaves_the_source_during_the_read_is_not_used(
    scheduler, source, monkeypatch, transport, from_host, read
):
    if from_host:
        await save(source)
        await empty_device(source)
    worker, gate = await scheduler.toy(kv_transport=transport), Gate(monkeypatch, *read)
    await offer(source, 1)
    worker.order(place(1, PROMPT), copy(1, HASHES, DEVICE, source))
    await gate.reached()
    await compute(source, [5] * 200)
    source.order(drop(HASHES[3:]))
    await save(source, block_hashes([5] * 200))
    gate.open()
    assert await worker.copied(1) == (3, 3)
    assert await finish(worker, 1) == 52


@needs_memfd
async def test_host_memory_that_cannot_be_mapped_comes_by_grpc(scheduler, source, monkeypatch):
    monkeypatch.setattr(MappedHostPool, "__init__", Mock(side_effect=PermissionError))
    await save(source)
    await empty_device(source)
    await offer(source, 1)
    assert await fetch(await scheduler.toy(), 1, source) == ((6, 6), 4)


async def test_a_reader_that_comes_before_the_share_waits_for_it(scheduler, source, monkeypatch):
    monkeypatch.setattr(shares, "_WAIT_S", 60)
    waiting, wait_for = asyncio.Event(), shares.Shares.wait_for
    monkeypatch.setattr(shares.Shares, "wait_for", lambda *a: (waiting.set(), wait_for(*a))[1])
    fetching = asyncio.create_task(fetch(await scheduler.toy(), 1, source))
    await waiting.wait()
    source.order(share(2, HASHES[:1]), share(1, HASHES))
    assert await fetching == ((6, 6), 4)


async def test_a_share_is_served_while_the_sources_model_is_busy(scheduler, source, monkeypatch):
    monkeypatch.setattr(shares, "_WAIT_S", 60)
    worker, gate = await scheduler.toy(), Gate(monkeypatch, PagedEngine, "place", "model")
    source.order(place(1, prompt_of(1)))
    await gate.reached()
    source.order(share(1, HASHES))
    worker.order(copy(1, HASHES, HOST, source))
    assert await worker.copied(1) == (6, 6)
    gate.open()


async def test_every_call_without_a_live_secret_gets_the_same_refusal(scheduler, source):
    await offer(source, 1)
    source = await scheduler.rejoined(source)
    await offer(source, 2)
    await offer(source, 3, lifetime_ms=0.001)
    model = source.hello.model
    refusals = set()
    async with open_channel(source.hello.kv_address) as channel:
        stub = KvServiceStub(channel)

        def calls(attempt, secret, end=96):
            wanted = kv_pb2.KvRange(attempt=attempt, secret=secret, end=end, cached=True)
            wanted.weights, wanted.block_bytes = model.weights, 128
            yield stub.Read(kv_pb2.ReadRequest(range=wanted)).read()
            yield stub.Locate(kv_pb2.LocateRequest(range=wanted))
            yield stub.Confirm(kv_pb2.ConfirmRequest(range=wanted))

        async def errors(*arguments):
            found = await asyncio.gather(*calls(*arguments), return_exceptions=True)
            return {(error.code(), error.details()) for error in found}

        for case in [(1, SECRET), (2, b"wrong"), (2, b""), (3, SECRET), (HASHES[0], SECRET)]:
            refusals |= await errors(*case)
        too_far = (grpc.StatusCode.OUT_OF_RANGE, "end is 97, and 96 tokens are shared")
        assert await errors(2, SECRET, 97) == {too_far}
        read, located, confirmed = await asyncio.gather(*calls(2, SECRET))
    assert [code for code, _ in refusals] == [grpc.StatusCode.NOT_FOUND]
    assert (len(read.data), len(located.blocks), confirmed.blocks) == (6 * 128, 6, 0)


@both_transports
async def test_other_weights_get_nothing(scheduler, source, transport):
    worker = await scheduler.toy(toy_weights="other", kv_transport=transport)
    await offer(source, 1)
    worker.order(copy(1, HASHES, HOST, source))
    assert await worker.copied(1) == (0, 0)
    assert "FAILED_PRECONDITION" in worker.copies[1].error


@pytest.mark.slow
async def test_a_source_that_hangs_or_dies_costs_only_time_and_holds_up_no_other(scheduler, source):
    process = await scheduler.spawn("doomed")
    doomed, worker = await scheduler.joined("doomed"), await scheduler.toy(kv_timeout_s=1)
    process.send_signal(signal.SIGSTOP)
    queued = range(10, 110)  # which would outlast the test, if each had to time out
    other = prompt_of(1)
    worker.order(place(1, other), *(copy(i, block_hashes(other), DEVICE, doomed) for i in queued))
    await offer(source, 1)
    assert await fetch(worker, 1, source) == ((6, 6), 4)
    assert {await worker.copied(copy_id) for copy_id in queued} == {(0, 0)}
    assert "DEADLINE_EXCEEDED" in worker.copies[109].error
    process.kill()
    worker.order(copy(2, block_hashes(other), DEVICE, doomed))
    assert await worker.copied(2) == (0, 0) and worker.copies[2].error
    assert await finish(worker, 1, other) == 100
