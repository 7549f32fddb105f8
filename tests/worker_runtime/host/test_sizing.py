import contextlib
from types import SimpleNamespace

import psutil
import pytest

import decode_worker
from tests.support.fakes.worker_script import ScriptedScheduler
from worker_runtime.backend import LoadError
from worker_runtime.host import sizing
from worker_runtime.host.claims import Claim
from worker_runtime.host.limits import MemoryLimit
from worker_runtime.settings import WorkerSettings

GIB = 2**30


def pool(blocks=10, block_bytes=GIB):
    return SimpleNamespace(blocks=blocks, block_bytes=block_bytes, pinner=None)


@pytest.mark.parametrize(
    ("free_gib", "share", "settings", "expected"),
    [
        (100, 1, {}, (4, 36, 40, 40)),
        (100, 0.25, {}, (4, 6, 10, 10)),
        (1000, 1, {}, (4, 156, 160, 160)),  # 16 times the device's
        (3, 1, {}, (4, 0, 1, 3)),  # a small container does not borrow all of the swaps' room
        (1, 1, {}, (4, 0, 0, 1)),
        (100, 1, {"host_cache_gib": 0}, (4, 0, 0, 4)),
        (100, 1, {"host_cache_gib": 90}, (4, 90, 90, 94)),
        (100, 1, {"host_cache_gib": 8, "host_swap_gib": 2}, (2, 8, 10, 10)),
        (100, 1, {"host_swap_gib": 1e30}, (2**32 - 1, 0, 40, 100)),
    ],
)
def test_the_budget_in_gib(free_gib, share, settings, expected):
    memory = MemoryLimit(free_gib * GIB, free_gib * GIB)
    assert sizing.plan_host_memory(WorkerSettings(**settings), pool(), memory, share, 0) == expected


def test_small_blocks_never_outgrow_a_hello():
    settings, memory = WorkerSettings(host_cache_gib=8), MemoryLimit(100 * GIB, 100 * GIB)
    budget = sizing.plan_host_memory(settings, pool(block_bytes=128), memory, 1, 0)
    assert budget.cache == budget.max_cached == sizing.MAX_CACHED_BLOCKS


async def test_more_than_the_container_has_is_refused_before_the_model_loads(monkeypatch):
    monkeypatch.setattr(sizing, "host_memory", lambda: MemoryLimit(8 * GIB, GIB))
    with pytest.raises(LoadError, match=r"--host-cache-gib is 9, and .* has 8\.00 GiB"):
        await decode_worker.serve(WorkerSettings(model="/no/such/model", host_cache_gib=9))


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Starts a worker with 10 GiB of KV on a machine of 110, and returns its cache and claim."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(sizing, "host_memory", lambda: MemoryLimit(110 * GIB, 110 * GIB))
    with contextlib.ExitStack() as claims:

        def start(workers=1):
            claim = claims.enter_context(contextlib.closing(Claim()))
            budget = sizing.claim_host_memory(WorkerSettings(), pool(), claim, workers)
            return budget.max_cached, claim

        yield start


def test_workers_started_by_hand_leave_room_for_each_other(start):
    sizes, claims = zip(*(start() for _ in range(4)), strict=True)
    assert sizes == (40, 15, 2, 0)
    for claim in claims:
        claim.close()
    assert [start(workers=2)[0] for _ in range(2)] == [20, 20]


def test_a_killed_workers_claim_is_void(start, tmp_path):
    start()[1].close()
    (folder,) = tmp_path.iterdir()
    (folder / "left").write_text(str(100 * GIB))
    assert start()[0] == 40
    assert not (folder / "left").exists()


def test_a_worker_starts_with_no_temporary_folder(start, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    assert start()[0] == 40


async def test_a_cpu_worker_takes_no_host_memory_before_it_uses_it():
    before = psutil.Process().memory_info().rss
    async with ScriptedScheduler() as scheduler:
        worker = await scheduler.toy(host_cache_gib=0.25)
        assert worker.hello.budgets.host_cache_blocks == 2**21
        assert psutil.Process().memory_info().rss - before < 2**27
