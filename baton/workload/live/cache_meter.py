"""Measures a live cluster's cache over a run, from its counters and samples of its size."""

import asyncio
import contextlib
import time
from collections import Counter

from baton.client import BatonError
from baton.v1.insight_pb2 import CacheCounts
from baton.v1.scheduler_pb2 import ModelState
from baton.workload.live.client import CountingClient
from baton.workload.rows import CacheSize, CacheUse

_PERIOD_S = 1.0


class CacheMeter:
    """`use` stays None if the cluster has no counters, or does not show them to this key."""

    def __init__(self, client: CountingClient, model: str) -> None:
        self.use: CacheUse | None = None
        self._client, self._model = client, model
        self._last, self._last_s = CacheCounts(), 0.0

    async def watch(self, warm_up_s: float) -> None:
        """Samples until it is cancelled."""
        if warm_up_s:
            await asyncio.sleep(warm_up_s)
            self.use = None
            await self.sample()
        while True:
            await asyncio.sleep(_PERIOD_S)
            await self.sample()

    async def sample(self) -> None:
        """The first is only what later ones count from."""
        with contextlib.suppress(BatonError):
            states, activities = await self._client.cluster(), await self._client.activity()
            for activity in activities.models:
                if activity.name == self._model and activity.HasField("total_cache"):
                    sizes = [_size(state) for state in states.models if state.name == self._model]
                    self._add(activity.total_cache, sizes)

    def _add(self, counts: CacheCounts, sizes: list[CacheSize]) -> None:
        before, self._last = self._last, counts
        before_s, self._last_s = self._last_s, time.perf_counter()
        if self.use is None:
            self.use = CacheUse()
            return

        def growth(unit: str, *names: str) -> Counter[str]:
            """A counter that fell is a restarted scheduler's, and adds nothing this time."""
            fields = {name: f"{name}_{unit}" for name in names}
            return +Counter(
                {name: round(getattr(counts, f) - getattr(before, f)) for name, f in fields.items()}
            )

        self.use.prompt_tokens += growth("tokens", "device", "host", "pulled", "computed")
        self.use.copied_bytes += growth("bytes", "load", "pull", "save", "spill")
        self.use.sizes += [(size, self._last_s - before_s) for size in sizes]


def _size(model: ModelState) -> CacheSize:
    workers = model.workers
    return CacheSize(
        sum((w.kv_blocks_used + w.cached_blocks) * w.block_tokens for w in workers),
        sum(w.kv_blocks * w.block_tokens for w in workers),
        sum(w.host_cached_blocks * w.block_tokens for w in workers),
        sum(w.host_cache_blocks * w.block_tokens for w in workers),
    )
