from grpc import StatusCode

from baton.client import BatonError
from baton.v1 import insight_pb2 as pb
from baton.v1.scheduler_pb2 import GetClusterResponse, ModelState, WorkerState
from baton.workload.live.cache_meter import CacheMeter
from baton.workload.tiers import TierSummary, summarize_tiers

WORKER = WorkerState(
    block_tokens=16,
    kv_blocks=10,
    kv_blocks_used=2,
    cached_blocks=3,
    host_cache_blocks=20,
    host_cached_blocks=4,
)


class ScriptedClient:
    def __init__(self, *counts):
        self._counts = iter(counts)

    async def cluster(self):
        return GetClusterResponse(models=[ModelState(name="toy", workers=[WORKER, WORKER])])

    async def activity(self):
        if isinstance(counts := next(self._counts), BatonError):
            raise counts
        other = pb.ModelActivity(name="other", total_cache={"device_tokens": 999})
        toy = pb.ModelActivity(name="toy", total_cache=counts)
        return pb.GetActivityResponse(models=[toy, other])


async def measure(*counts):
    meter = CacheMeter(ScriptedClient(*counts), "toy")
    for _ in counts:
        await meter.sample()
    return summarize_tiers(meter.use)


async def test_only_what_the_counters_gain_during_the_run_is_reported():
    tokens = {"device_tokens": 150, "host_tokens": 30, "pulled_tokens": 10, "computed_tokens": 10}
    moved = {"load_bytes": 1, "pull_bytes": 20, "save_bytes": 300, "spill_bytes": 4000}
    lost = BatonError(StatusCode.UNAVAILABLE, "gone")
    assert await measure({"device_tokens": 100}, lost, tokens | moved) == [
        TierSummary("device", 50, 0.5, 160, 320, 21, 4300),
        TierSummary("host", 30, 0.3, 128, 640, 4300, 1),
        TierSummary("another worker", 10, 0.1, None, None, None, 20),
    ]


async def test_a_restarted_scheduler_takes_nothing_away():
    device, *_ = await measure(*({"device_tokens": tokens} for tokens in (100, 130, 0, 5)))
    assert device.hit_tokens == 35


async def test_a_scheduler_with_no_counters_or_a_single_sample_gives_no_tiers():
    assert await measure(None, None) == await measure({"device_tokens": 1}) == []
