"""Reads the load of one model at one priority, and feeds it the batches that have those."""

import asyncio
import contextlib
import math
import random
import time

from grpc import StatusCode

from baton.gateway.batches.resources import Resources
from baton.gateway.batches.running import pacing
from baton.gateway.batches.running.active import ActiveBatch
from baton.gateway.cells.cell import PATIENT_S, Cell, ask_each
from baton.gateway.cells.liveness import SILENCE_S
from baton.gateway.cells.pool import MAX_LOAD_CALLS_PER_S
from baton.v1.scheduler_pb2 import GetLoadResponse

ROUND_S = 0.1  # or less, when lines end so fast that the backlog would run out

_UNSERVED_S = 2.0  # with no cell that can serve for this long, it gives back the lines in its queue
_REVOKED = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)


class Feeder:
    def __init__(self, model: str, priority: int, resources: Resources) -> None:
        self.batches: list[ActiveBatch] = []
        self._model, self._priority = model, priority
        self._resources = resources
        self._woken = asyncio.Event()
        self._ends_until_round = math.inf
        self._served_s = -math.inf

    def wake(self) -> None:
        self._woken.set()

    def count_ended(self, choices: int) -> None:
        self._ends_until_round -= choices
        if self._ends_until_round <= 0:
            self._woken.set()

    async def run(self) -> None:
        """Until it has no batch."""
        while self.batches:
            # Each token has its turn, so that one whose key is revoked is found.
            self.batches.append(self.batches.pop(0))
            load = await self._read_load(self.batches[-1])
            self._woken.clear()
            if load and self.batches:
                self._feed(load)
            elif time.monotonic() > self._served_s + _UNSERVED_S:
                for batch in self.batches:
                    batch.lines.want(0)
            await asyncio.sleep(len(self._resources.pool.cells) / MAX_LOAD_CALLS_PER_S)
            with contextlib.suppress(TimeoutError):
                # Gateways that read the load together would each fill the same room.
                async with asyncio.timeout(random.uniform(ROUND_S / 2, ROUND_S)):
                    await self._woken.wait()

    def _feed(self, load: pacing.Load) -> None:
        self._served_s, self._ends_until_round = time.monotonic(), load.backlog / 2
        for batch in self.batches:
            batch.begin_round()
        pacing.feed(self.batches, load)
        part = math.ceil(load.window / len(self.batches))
        for batch in self.batches:
            batch.lines.want(max(part, min(batch.running, load.window)))

    async def _read_load(self, batch: ActiveBatch) -> pacing.Load | None:
        loads: list[GetLoadResponse] = []

        async def ask(cell: Cell) -> bool:
            call = cell.client.get_load(
                self._model, self._priority, api_key=batch.token, timeout_s=SILENCE_S
            )
            loads.append(await cell.liveness.watch(call))
            return True

        cells = self._resources.pool.cells
        replies = await ask_each(cells, ask, PATIENT_S)
        if sum(error.code in _REVOKED for error in replies.refusals.values()) == len(cells):
            batch.revoke()
        return pacing.total_load(loads)
