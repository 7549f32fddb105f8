"""One run: the workers join, the traffic is played, and its steady part is measured."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from time import monotonic, process_time
from typing import NamedTuple

from benchmarks.fleet.gateway import Gateway
from benchmarks.fleet.scheduler import SchedulerProcess
from benchmarks.fleet.traffic import Traffic
from benchmarks.fleet.workers import Workers

_GATEWAYS = 2
_START_TIMEOUT_S = 60


@dataclass(frozen=True)
class Result:
    """Of the steady part."""

    workers: int
    factor: float
    requests: int
    on_time_share: float
    served_share: float  # tokens received, over those that the new requests asked for
    wall_s: float
    scheduler_cpu_s: float
    generator_cpu_s: float
    messages: Counter[str]

    @property
    def request_cpu_ms(self) -> float:
        return 1e3 * self.scheduler_cpu_s / self.requests

    @property
    def core_share(self) -> float:
        return self.scheduler_cpu_s / self.wall_s

    @property
    def kept_up(self) -> bool:
        return self.on_time_share >= 0.99 and self.served_share >= 0.9

    @property
    def gpus_driven(self) -> float:
        return self.workers / (self.factor * self.core_share)


class _Totals(NamedTuple):
    wall_s: float
    scheduler_cpu_s: float
    generator_cpu_s: float
    tokens: int
    messages: Counter[str]


class FleetRun:
    def __init__(self, scheduler: SchedulerProcess, workers: int, factor: float) -> None:
        self._scheduler, self._workers, self._factor = scheduler, workers, factor
        self._messages: Counter[str] = Counter()
        self._gateways: Sequence[Gateway] = ()

    async def measure(self, traffic: Traffic) -> Result:
        address = self._scheduler.address
        fleet = Workers(address, self._factor, self._messages)
        async with asyncio.TaskGroup() as group:
            async with asyncio.timeout(_START_TIMEOUT_S):
                tasks = [group.create_task(fleet.run_one(n)) for n in range(self._workers)]
                welcomes = [await fleet.joined.get() for _ in tasks]
            front_end = bool(welcomes[0].report_steps)  # the release knows of neither
            self._gateways = [
                Gateway(self._factor, front_end, self._messages) for _ in range(_GATEWAYS)
            ]
            tasks += [group.create_task(gateway.run(address)) for gateway in self._gateways]
            zero_s = monotonic() + traffic.ramp_s * self._factor
            tasks.append(group.create_task(self._play(traffic, zero_s)))
            result = await self._watch(zero_s, zero_s + traffic.steady_s * self._factor)
            for task in tasks:
                task.cancel()
        return result

    async def _play(self, traffic: Traffic, zero_s: float) -> None:
        for arrival, gateway in zip(traffic.arrivals, cycle(self._gateways), strict=False):
            due_s = zero_s + arrival.at_s * self._factor
            if (wait_s := due_s - monotonic()) > 0:
                await asyncio.sleep(wait_s)
            gateway.start(arrival, due_s)

    async def _watch(self, start_s: float, end_s: float) -> Result:
        before, after = await self._totals_at(start_s), await self._totals_at(end_s)
        answers = [answer for gateway in self._gateways for answer in gateway.answers]
        new = [answer.arrival for answer in answers if answer.arrival.at_s >= 0]
        # Those of the ramp count too, or a short run would judge few that have ended.
        judged = [
            answer.is_on_time(end_s, self._factor)
            for answer in answers
            if not answer.arrival.script.carried_over and (answer.end_s or end_s) > start_s
        ]
        return Result(
            workers=self._workers,
            factor=self._factor,
            requests=len(new),
            on_time_share=sum(judged) / len(judged),
            served_share=(after.tokens - before.tokens) / sum(a.script.output_tokens for a in new),
            wall_s=after.wall_s - before.wall_s,
            scheduler_cpu_s=after.scheduler_cpu_s - before.scheduler_cpu_s,
            generator_cpu_s=after.generator_cpu_s - before.generator_cpu_s,
            messages=after.messages - before.messages,
        )

    async def _totals_at(self, at_s: float) -> _Totals:
        await asyncio.sleep(at_s - monotonic())
        cpu_s = sum(self._scheduler.process.cpu_times()[:2])
        self._scheduler.toggle_profiler()
        tokens = sum(answer.tokens for gateway in self._gateways for answer in gateway.answers)
        return _Totals(monotonic(), cpu_s, process_time(), tokens, self._messages.copy())
