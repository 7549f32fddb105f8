import contextlib
import logging

import pytest
import torch

from tests.support.cluster import wait_until
from worker_runtime.host import pool as host_pool
from worker_runtime.host.pool import HostPool, MappedHostPool
from worker_runtime.models.kv_pool import Blocks

SEGMENT_SLOTS = 32  # the fewest blocks of 384 bytes that fill whole pages of 4 KiB


@pytest.fixture
def pools(monkeypatch):
    monkeypatch.setattr(host_pool, "_SEGMENT_BYTES", 1)
    with contextlib.ExitStack() as stack:

        def make(device):
            blocks = Blocks(torch.randn(3, 20, 4, 2, 1, 8, dtype=torch.bfloat16).to(device))
            host = stack.enter_context(contextlib.closing(HostPool(blocks, 3 * SEGMENT_SLOTS + 5)))
            return blocks, host

        yield make


def is_pinned(host, slot):
    return torch.from_numpy(host._rows[slot]).is_pinned()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_blocks_come_back_from_any_slots_and_a_peer_reads_the_same(pools, device):
    blocks, host = pools(device)
    host.start_pinning(2 * SEGMENT_SLOTS)
    wait_until(lambda: device == "cpu" or is_pinned(host, SEGMENT_SLOTS))
    before, sources, slots = blocks.cache.cpu().clone(), [9, 2, 5, 6, 1], [31, 32, 7, 63, 64]
    host.write(blocks.gather(sources), slots)
    host.write(blocks.to_host(blocks.gather([4])), [100])
    assert host.read_bytes(slots) == blocks.bytes_of(blocks.to_host(blocks.gather(sources)))
    blocks.scatter(host.read([*slots, 100]), range(10, 16))
    blocks.scatter(MappedHostPool(blocks, host.share()).gather([100, 32]), [16, 17])
    assert torch.equal(blocks.cache.cpu()[:, 10:18], before[:, [*sources, 4, 4, 2]])


@pytest.mark.gpu
def test_the_caches_room_is_pinned_at_once_and_the_rest_when_a_swap_reaches_it(pools):
    blocks, host = pools("cuda")
    host.start_pinning(SEGMENT_SLOTS + 1)
    wait_until(lambda: is_pinned(host, 2 * SEGMENT_SLOTS - 1))
    assert not is_pinned(host, 2 * SEGMENT_SLOTS)
    host.write(blocks.gather([0]), [100])
    wait_until(lambda: is_pinned(host, 100))
    host.close()
    assert not is_pinned(host, 0)


@pytest.mark.gpu
def test_memory_that_cannot_be_pinned_is_named_and_still_serves(pools, caplog):
    blocks, host = pools("cuda")
    taken = host._rows[SEGMENT_SLOTS : 2 * SEGMENT_SLOTS]
    blocks.pinner.pin(taken)  # CUDA pins no page twice
    with caplog.at_level(logging.WARNING):
        host.start_pinning(host.slots)
        wait_until(lambda: "could be pinned (CUDA error 712)" in caplog.text)
    blocks.pinner.unpin(taken)
    host.write(blocks.gather([3]), [100])
    assert torch.equal(host.read([100]), blocks.gather([3]))
