"""Measures a simulated cluster's cache, as the core accounts for it."""

from collections.abc import Iterable

from baton.workload.rows import CacheSize, CacheUse, RequestRecord, TraceRow
from scheduler_svc.core.state.entities import Worker
from scheduler_svc.core.state.plan import Plan
from scheduler_svc.sim.cluster import Cluster

_PERIOD_S = 0.25


class CacheMeter:
    def __init__(self, sim: Cluster) -> None:
        self._sim = sim
        self._use, self._sampled_s = CacheUse(), 0.0

    def restart(self) -> None:
        self._use, self._sampled_s = CacheUse(), self._sim.clock.now_s

    def on_plan(self, plan: Plan) -> None:
        for copy in plan.block_copies:
            self._use.copied_bytes[copy.route.value] += copy.bytes
        if self._sim.clock.now_s >= self._sampled_s + _PERIOD_S:
            self._sample()

    def finish(self, counted: Iterable[tuple[TraceRow, RequestRecord]]) -> CacheUse:
        self._sample()
        for row, record in counted:
            if record.output_tokens:
                self._use.prompt_tokens.update(
                    device=record.cached_tokens - record.host_tokens - record.pulled_tokens,
                    host=record.host_tokens,
                    pulled=record.pulled_tokens,
                    computed=row.input_length - record.cached_tokens,
                )
        return self._use

    def _sample(self) -> None:
        now_s = self._sim.clock.now_s
        if now_s > self._sampled_s:
            sizes = (_size(stream.core_worker) for stream in self._sim.streams.values())
            total = CacheSize._make(map(sum, zip(*sizes, strict=True)))
            self._use.sizes.append((total, now_s - self._sampled_s))
            self._sampled_s = now_s


def _size(worker: Worker) -> CacheSize:
    kv, host = worker.kv, worker.host
    blocks = kv.used + kv.cached_blocks, worker.spec.kv_blocks, host.blocks, host.kv.capacity
    return CacheSize._make(count * worker.spec.block_tokens for count in blocks)
