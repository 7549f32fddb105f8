"""KV between worker processes through the real nixl, with UCX on TCP over loopback."""

import asyncio
import ipaddress
import os
import signal
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from baton.v1 import kv_pb2
from baton.v1 import worker_pb2 as pb
from tests.support.fakes.worker_script import ScriptedScheduler, grant, place, pull, share
from tests.support.rigs.tiers_rig import HASHES, compute, fetch, save
from worker_runtime.host.sizing import HostBudget
from worker_runtime.memory import KvMemory
from worker_runtime.toy import reference_answer
from worker_runtime.transfer.nixl import NixlTransport
from worker_runtime.transfer.service import KvService

pytestmark = pytest.mark.integration

NIXL = Path(__file__).resolve().parents[2] / "build/tools/nixl"


@pytest.fixture
async def scheduler(monkeypatch):
    assert (NIXL / "nixl").is_dir(), "run `make tools`"
    monkeypatch.syspath_prepend(NIXL)
    monkeypatch.setenv("PYTHONPATH", str(NIXL), prepend=os.pathsep)
    monkeypatch.setenv("UCX_TLS", "tcp,self")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    async with ScriptedScheduler() as scripted:
        yield scripted


async def hand_off(source, worker, attempt, meanwhile=lambda: None):
    """Each attempt has a prompt of its own. Returns the rest of the answer that it must give."""
    prompt = [attempt, *range(200)]
    answer = reference_answer(prompt, 8, ignore_eos=True)
    source.order(place(attempt, prompt))
    await source.run_batch((attempt, 0, len(prompt)))
    meanwhile()
    pulling = pull(attempt, source.hello.kv_address, attempt, len(prompt))
    worker.order(place(attempt, prompt, answer=answer[:1]), pulling, grant(attempt))
    return answer[1:]


async def test_kv_moves_between_processes_also_after_the_source_hung_or_restarted(scheduler):
    first = await scheduler.spawn("source", kv_transport="nixl")
    second = await scheduler.spawn("destination", kv_transport="nixl", kv_timeout_s=5)
    source, worker = await scheduler.joined("source"), await scheduler.joined("destination")
    rest = await hand_off(source, worker, 1)
    assert (await worker.next_update(1, "PULLED")).copied_tokens == 201
    assert await worker.answer(1) == rest

    sockets = psutil.Process(second.pid).net_connections("tcp")
    hosts = [ipaddress.ip_address(s.laddr.ip) for s in sockets if s.status == psutil.CONN_LISTEN]
    assert len(hosts) > 1, "UCX listens beside the KV service"
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)

    await hand_off(source, worker, 2, lambda: first.send_signal(signal.SIGSTOP))
    error = (await worker.next_update(2, "PULL_FAILED")).error
    assert "DEADLINE_EXCEEDED" in error or "ping timeout" in error  # whichever comes first
    first.kill()
    await first.wait()

    port = int(source.hello.kv_address.rpartition(":")[2])
    third = await scheduler.spawn("source", kv_transport="nixl", kv_port=port)
    source = await scheduler.joined("source")
    rest = await hand_off(source, worker, 3)
    await worker.next_update(3, "PULLED")
    assert await worker.answer(3) == rest

    for stream in (source, worker):
        stream.drained()
    assert [await third.wait(), await second.wait()] == [0, 0]


async def test_a_source_that_dies_in_the_middle_of_reads_costs_no_slot(scheduler, monkeypatch):
    process = await scheduler.spawn("source", kv_transport="nixl")
    worker, source = await scheduler.toy(kv_transport="nixl"), await scheduler.joined("source")
    await hand_off(source, worker, 1)
    await worker.next_update(1, "PULLED")
    post, loop, posted = NixlTransport._post, asyncio.get_running_loop(), asyncio.Future()

    def post_to_a_frozen_source(transport, *arguments):
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WNOWAIT)
        handle = post(transport, *arguments)
        loop.call_soon_threadsafe(posted.set_result, transport)
        return handle

    monkeypatch.setattr(NixlTransport, "_post", post_to_a_frozen_source)
    await hand_off(source, worker, 2)
    transport = await posted
    worker.order(pb.Order(release=2))
    await worker.next_update(2, "RELEASED")
    assert transport._slots.qsize() == 7  # the read may still write its slot
    process.kill()
    await worker.until(lambda: transport._slots.qsize() == 8)


async def test_a_copy_that_the_source_does_not_confirm_is_refused(scheduler, monkeypatch):
    async def confirm_too_late(service, request, context, confirm=KvService.Confirm):
        service._memory.free_blocks(request.range.attempt)
        return await confirm(service, request, context)

    monkeypatch.setattr(KvService, "Confirm", confirm_too_late)
    source, worker = [await scheduler.toy(name, kv_transport="nixl") for name in "ab"]
    await hand_off(source, worker, 1)
    assert "NOT_FOUND" in (await worker.next_update(1, "PULL_FAILED")).error
    assert await worker.run_batch((1, 16, 32)) == ([0], [0])


async def test_cached_blocks_come_from_another_process_device_and_host(scheduler):
    process = await scheduler.spawn("source", kv_transport="nixl", kv_tokens=256)
    worker, source = await scheduler.toy(kv_transport="nixl"), await scheduler.joined("source")
    assert psutil.Process(process.pid).memory_info().rss < 2**30, "its 4 GiB stay untouched"
    await compute(source)
    await save(source, HASHES[2:5])
    await compute(source, [5] * 220)  # which leaves the first two on the device
    source.order(share(1, HASHES))
    await source.settle()
    assert await fetch(worker, 1, source) == ((5, 5), 20)


async def test_a_source_without_nixl_is_named_as_the_cause(scheduler):
    source, worker = await scheduler.toy("source"), await scheduler.toy(kv_transport="nixl")
    await hand_off(source, worker, 1)
    assert "--kv-transport nixl too" in (await worker.next_update(1, "PULL_FAILED")).error


async def test_a_torch_pool_is_read_layer_by_layer(scheduler):
    import torch

    from worker_runtime.models.kv_pool import Blocks

    source, pool = (Blocks(torch.randn(3, blocks, 16, 2, 2, 4)) for blocks in (9, 5))
    memory = KvMemory(source, 16, HostBudget(max_cached=4, slots=4))
    there, here = (NixlTransport(m, 60, "127.0.0.1") for m in (memory, KvMemory(pool, 16)))
    peer = Mock(on_close=[])
    buffer = await here._copy(peer, kv_pb2.LocateResponse(nixl=there.offer[False]), [7, 0, 3])
    pool.scatter(buffer, [1, 2, 4])
    assert torch.equal(pool.cache[:, [1, 2, 4]], source.cache[:, [7, 0, 3]])
    memory.host.pool.write(source.gather([8, 5]), [3, 1])
    on_host = kv_pb2.LocateResponse(nixl=there.offer[True], on_host=True)
    pool.scatter(await here._copy(peer, on_host, [1, 3]), [0, 3])
    assert torch.equal(pool.cache[:, [0, 3]], source.cache[:, [5, 8]])
    await asyncio.gather(here.close(), there.close())
