"""Reads the load of one model at one priority, and feeds it the batches that have those."""

import asyncio
import contextlib
import math
import random
import time

from grpc import StatusCode

from baton.client import BatonError
from baton.gateway.batches.resources import Resources
from baton.gateway.batches.running import pacing
from baton.gateway.batches.running.active import ActiveBatch
from baton.gateway.cells.cell import PATIENT_S, Cell
from baton.gateway.cells.pool import MAX_LOAD_CALLS_PER_S
from baton.v1.scheduler_pb2 import GetLoadResponse

ROUND_S = 0.1  # or less, when lines end so fast that the backlog would run out
ANSWER_S = 5.0  # how long a cell has to say its load

_UNSERVED_S = 2.0  # with no cell that can serve for this long, it gives back the lines in its queue
_REVOKED = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)


class Feeder:
    def __init__(self, model: str, priority: int, resources: Resources) -> None:
        self.batches: list[ActiveBatch] = []
        self._model, self._priority = model, priority
        self._resources = resources
        self._calls: dict[Cell, asyncio.Task[GetLoadResponse | StatusCode]] = {}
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
        try:
            while self.batches:
                await self._do_round()
                await self._wait_for_round()
        finally:
            for call in self._calls.values():
                call.cancel()

    async def _do_round(self) -> None:
        # Each token has its turn, so that one whose key is revoked is found.
        self.batches.append(self.batches.pop(0))
        load = await self._read_load(self.batches[-1])
        self._woken.clear()
        if load and self.batches:
            self._feed(load)
        elif time.monotonic() > self._served_s + _UNSERVED_S:
            for batch in self.batches:
                batch.lines.want(0)

    async def _wait_for_round(self) -> None:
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
        """A slow cell is left out, unless no other answers, and is not asked again meanwhile."""
        cells = self._resources.pool.cells
        self._calls = {cell: call for cell, call in self._calls.items() if not call.done()}
        idle = (cell for cell in cells if cell not in self._calls)
        calls = {cell: asyncio.create_task(self._ask(cell, batch.token)) for cell in idle}
        self._calls |= calls
        if not calls:
            return None
        await asyncio.wait(calls.values(), return_when=asyncio.FIRST_COMPLETED)
        done, _ = await asyncio.wait(calls.values(), timeout=PATIENT_S)
        replies = [call.result() for call in done]
        if sum(reply in _REVOKED for reply in replies) == len(cells):
            batch.revoke()
        return pacing.total_load(each for each in replies if isinstance(each, GetLoadResponse))

    async def _ask(self, cell: Cell, token: str) -> GetLoadResponse | StatusCode:
        try:
            return await cell.client.get_load(
                self._model, self._priority, api_key=token, timeout_s=ANSWER_S
            )
        except BatonError as error:
            return error.code
