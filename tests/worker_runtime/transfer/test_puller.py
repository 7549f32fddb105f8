"""Pulls between toy workers, and from a source that misbehaves on cue."""

import asyncio
import json
import os
from pathlib import Path

import grpc
import pytest

from baton.net.channels import SERVER_OPTIONS
from baton.net.tls import Certificates
from baton.v1 import kv_pb2
from baton.v1 import worker_pb2 as pb
from baton.v1.kv_pb2_grpc import add_KvServiceServicer_to_server
from baton.worker import Sequence, SequenceError
from tests.support.fakes.worker_script import ScriptedScheduler, batch, grant, place, pull, whole
from tests.support.rigs.secured import Authority
from worker_runtime.backend import Slice
from worker_runtime.memory import KvMemory
from worker_runtime.toy import ToyModel, reference_answer
from worker_runtime.transfer import peers, puller, service, staging, transports

PROMPT, OTHER = list(range(50)), list(range(100, 150))
ANSWER = reference_answer(PROMPT, 8, ignore_eos=True)

needs_memfd = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="it shares memory")
both_transports = pytest.mark.parametrize(
    "transport", ["grpc", pytest.param("local", marks=needs_memfd)]
)


class CuedSource:
    """Holds the KV of PROMPT. It hands over the end of a copy only when `go_on` is set."""

    def __init__(self):
        toy = ToyModel(4, 16)
        toy.launch([Slice(PROMPT, 0, range(4), None)])()
        self.pool = toy.kv
        self.shared_pool = json.dumps(self.pool.share())
        self.pieces = [self.pool.words[:2].tobytes(), self.pool.words[2:].tobytes()]
        self.waiting, self.go_on = asyncio.Event(), asyncio.Event()
        self.still_held = True
        self.locates = 0

    async def cue(self, context):
        self.waiting.set()
        await self.go_on.wait()
        if not self.still_held:
            await context.abort(grpc.StatusCode.NOT_FOUND, "gone")

    async def Read(self, request, context):
        yield kv_pb2.ReadResponse(data=self.pieces[0])
        await self.cue(context)
        for piece in self.pieces[1:]:
            yield kv_pb2.ReadResponse(data=piece)

    async def Locate(self, request, context):
        self.locates += 1
        return kv_pb2.LocateResponse(pool=self.shared_pool, blocks=range(4))

    async def Confirm(self, request, context):
        await self.cue(context)
        return kv_pb2.ConfirmResponse()


@pytest.fixture
async def scheduler():
    async with ScriptedScheduler() as scripted:
        yield scripted


@pytest.fixture
async def cued():
    source, server = CuedSource(), grpc.aio.server(options=SERVER_OPTIONS)
    add_KvServiceServicer_to_server(source, server)
    source.address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    await server.start()
    yield source
    await server.stop(None)


async def prefill(worker, attempt=1):
    worker.order(place(attempt, PROMPT))
    await worker.run_batch((attempt, 0, 50))
    return worker.hello.kv_address


def take_over(attempt, address, source_attempt=1):
    placed = place(attempt, PROMPT, answer=ANSWER[:1])
    return placed, pull(attempt, address, source_attempt, 50), grant(attempt)


def mapped_pools(pid):
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split("memfd:")[1] for line in lines if "memfd:baton-kv" in line}


@needs_memfd
async def test_kv_moves_between_processes_by_both_transports_and_after_a_restart(scheduler):
    processes = {name: await scheduler.spawn(name, kv_transport=name) for name in ("local", "grpc")}
    first = await scheduler.spawn("source")
    destinations = [await scheduler.joined(name) for name in processes]
    address = await prefill(await scheduler.joined("source"))
    for worker in destinations:
        worker.order(*take_over(2, address))
        assert (await worker.next_update(2, "PULLED")).copied_tokens == 50
        assert await worker.answer(2) == ANSWER[1:]
    assert [len(mapped_pools(process.pid)) for process in processes.values()] == [2, 1]

    first.kill()
    await first.wait()
    for worker in destinations:
        worker.order(*take_over(3, address))
        assert "UNAVAILABLE" in (await worker.next_update(3, "PULL_FAILED")).error
    await destinations[0].until(lambda: len(mapped_pools(processes["local"].pid)) == 1)

    await scheduler.spawn("source", kv_port=int(address.rpartition(":")[2]))
    await prefill(await scheduler.joined("source"), attempt=4)
    for worker in destinations:
        worker.order(*take_over(5, address, 4))
        assert (await worker.next_update(5, "PULLED")).copied_tokens == 2  # the rest is cached
        assert await worker.answer(5) == ANSWER[1:]


@both_transports
async def test_pulls_in_small_pieces_share_little_staging_room(scheduler, monkeypatch, transport):
    monkeypatch.setattr(service, "_PIECE_BYTES", 1)
    monkeypatch.setattr(transports.DirectTransport, "piece_bytes", 1)
    monkeypatch.setattr(transports.GrpcTransport, "piece_bytes", 1)
    monkeypatch.setattr(staging, "_STAGING_BYTES", 3 * 128)
    monkeypatch.setattr(peers, "MAX_PEERS", 1)
    addresses = [await prefill(await scheduler.toy(name)) for name in ("a", "b")]
    worker = await scheduler.toy(kv_transport=transport)
    worker.order(*(order for i in range(2, 8) for order in take_over(i, addresses[i % 2])))
    for attempt in range(2, 8):
        await worker.next_update(attempt, "PULLED")
        assert await worker.answer(attempt) == ANSWER[1:]


@both_transports
@pytest.mark.parametrize("order", ["release", "swap_out"])
async def test_a_source_that_gave_up_its_blocks_refuses(scheduler, transport, order):
    source = await scheduler.toy("source", kv_tokens=64)
    worker = await scheduler.toy(kv_transport=transport)
    address = await prefill(source)
    source.order(pb.Order(**{order: 1}), place(9, OTHER))
    await source.run_batch((9, 0, 50))
    worker.order(*take_over(2, address))
    assert "NOT_FOUND" in (await worker.next_update(2, "PULL_FAILED")).error
    worker.order(batch((2, 0, 51)))
    assert await worker.answer(2) == ANSWER[1:]


@both_transports
async def test_no_kv_crosses_between_different_weights(scheduler, transport):
    address = await prefill(await scheduler.toy("source"))
    worker = await scheduler.toy(kv_transport=transport, toy_weights="v2")
    worker.order(*take_over(2, address))
    assert "FAILED_PRECONDITION" in (await worker.next_update(2, "PULL_FAILED")).error


@both_transports
async def test_late_bytes_never_land_in_another_request_s_blocks(scheduler, cued, transport):
    worker = await scheduler.toy(kv_transport=transport, kv_tokens=64)
    worker.order(*take_over(2, cued.address))
    await cued.waiting.wait()
    worker.order(pb.Order(release=2), place(3, OTHER))
    await worker.next_update(2, "RELEASED")
    await worker.run_batch((3, 0, 50))
    cued.go_on.set()
    await worker.settle()
    worker.order(grant(3))
    assert await worker.answer(3) == reference_answer(OTHER, 8, ignore_eos=True)
    assert worker.updates[2] == []


@needs_memfd
async def test_a_copy_that_the_source_does_not_confirm_is_never_used(scheduler, cued):
    worker = await scheduler.toy(kv_transport="local")
    cued.pool.words[:] = 13  # another request has the blocks by now
    cued.still_held = False
    cued.go_on.set()
    worker.order(*take_over(2, cued.address))
    await worker.next_update(2, "PULL_FAILED")
    worker.order(*whole(3, PROMPT))
    assert await worker.answer(3) == ANSWER


@both_transports
async def test_a_hung_source_times_out_while_steps_go_on(scheduler, cued, transport):
    worker = await scheduler.toy(kv_transport=transport, kv_timeout_s=0.2)
    worker.order(*take_over(2, cued.address), *whole(3, OTHER))
    assert await worker.answer(3) == reference_answer(OTHER, 8, ignore_eos=True)
    assert "DEADLINE_EXCEEDED" in (await worker.next_update(2, "PULL_FAILED")).error


async def test_a_swap_in_the_middle_of_a_pull_ends_the_pull(scheduler, cued):
    worker = await scheduler.toy(kv_transport="grpc")
    worker.order(*take_over(2, cued.address))
    await cued.waiting.wait()
    worker.order(pb.Order(swap_out=2), pb.Order(swap_in=2), batch((2, 0, 51)), grant(2))
    for kind in ("PULL_FAILED", "SWAPPED_OUT", "SWAPPED_IN"):
        await worker.next_update(2, kind)
    assert await worker.answer(2) == ANSWER[1:]


@pytest.mark.parametrize("shared_pool", ["", "{}", "[1]", '{"pid": 0, "fd": 0, "nonce": ""}'])
async def test_auto_falls_back_to_grpc_and_remembers(scheduler, cued, shared_pool):
    cued.shared_pool = shared_pool
    cued.go_on.set()
    worker = await scheduler.toy(kv_tokens=64)
    for attempt in (2, 4):
        worker.order(*take_over(attempt, cued.address))
        await worker.next_update(attempt, "PULLED")
        assert await worker.answer(attempt) == ANSWER[1:]
        worker.order(*whole(attempt + 1, [7] * 60, 1))  # empties the cache
        await worker.answer(attempt + 1)
    assert cued.locates == 1


async def test_local_does_not_fall_back(scheduler, cued):
    cued.shared_pool = ""
    worker = await scheduler.toy(kv_transport="local")
    worker.order(*take_over(2, cued.address))
    assert "--kv-transport" in (await worker.next_update(2, "PULL_FAILED")).error


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ([0], "whole"),
        ([129], "whole"),
        ([128], "after 128 of 512 bytes"),
        ([5 * 128], "more blocks"),
    ],
)
async def test_a_stream_of_the_wrong_length_fails_the_pull(scheduler, cued, sizes, cause):
    cued.pieces = [bytes(size) for size in sizes]
    cued.go_on.set()
    worker = await scheduler.toy(kv_transport="grpc")
    worker.order(*take_over(2, cued.address))
    assert cause in (await worker.next_update(2, "PULL_FAILED")).error


async def test_a_source_without_tls_gets_no_secret_and_the_cause_is_logged(cued, tmp_path, caplog):
    certificates = Certificates(Authority(tmp_path).issue())
    memory = KvMemory(ToyModel(4, 16).kv, 16)
    memory.place(Sequence(place(2, PROMPT).place, 100))
    pulling = puller.Puller(memory, "w", "auto", 30, certificates)
    with pytest.raises(SequenceError, match="it does not use TLS"):
        await pulling.pull(pull(2, cued.address, 1, 50).pull, None)
    await pulling.close()
    assert cued.locates == 0 and f"cannot pull KV from {cued.address}" in caplog.text
