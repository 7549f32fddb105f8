"""One cell as a gateway knows it, and how to ask several without waiting for the slowest."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from baton.client import AsyncClient, BatonError
from baton.gateway.catalog import ModelCatalog
from baton.gateway.cells.liveness import SILENCE_S, Liveness
from baton.gateway.cells.loads import LoadCache
from baton.gateway.http.errors import ApiError

log = logging.getLogger(__name__)

T = TypeVar("T")

Refusal = BatonError | ApiError

# How long a cell has to answer if another cell will do as well, and if another will do less well.
QUICK_S, PATIENT_S = 0.02, 0.25


class Cell:
    def __init__(
        self, client: AsyncClient, needs_keys: bool, urgency: Callable[[int], int]
    ) -> None:
        self.address = client.address
        self.client = client
        self.catalog = ModelCatalog(client, needs_keys)
        self.liveness = Liveness(client)
        self.loads = LoadCache(client, self.liveness, urgency)
        self._needs_keys = needs_keys
        self._is_shunned = False

    async def probe(self) -> None:
        """Finds out whether it is down, before a request has to."""
        try:
            await self.liveness.watch(self.client.list_models(timeout_s=SILENCE_S))
        except BatonError:
            self._is_shunned = False
            return
        if self._needs_keys and not self._is_shunned:
            self._is_shunned = True
            log.warning("cell %s has no keys, so it gets no request; see --insecure", self.address)

    async def close(self) -> None:
        self.loads.close()
        await self.client.close()


class Replies(NamedTuple):
    """A cell that was too slow is in neither."""

    agreed: list[Cell]
    refusals: dict[Cell, Refusal]


async def ask_each(
    cells: Iterable[Cell],
    ask: Callable[[Cell], Awaitable[bool]],
    patience_s: float,
    last_chance_s: float = SILENCE_S,
) -> Replies:
    """Waits `patience_s` for all of them, and up to `last_chance_s` for the first to agree."""
    replies = Replies([], {})

    async def record(cell: Cell) -> None:
        try:
            if await ask(cell):
                replies.agreed.append(cell)
        except (BatonError, ApiError) as error:
            replies.refusals[cell] = error

    calls = {cell: asyncio.create_task(record(cell)) for cell in cells}
    try:
        await wait_for_calls(calls, patience_s)
        await wait_for_calls(calls, last_chance_s, lambda: bool(replies.agreed))
    finally:
        for call in calls.values():
            call.cancel()
    return replies


async def wait_for_calls(
    calls: Mapping[Cell, asyncio.Task[Any]],
    patience_s: float,
    enough: Callable[[], bool] | None = None,
) -> None:
    """Patience counts from a cell's oldest unanswered question, so a frozen one soon has none."""
    start_s = time.monotonic()
    until = asyncio.FIRST_COMPLETED if enough else asyncio.ALL_COMPLETED
    while not (enough and enough()):
        now_s = time.monotonic()
        left_s = {
            call: min(cell.liveness.unanswered_since_s, start_s) + patience_s - now_s
            for cell, call in calls.items()
            if not call.done()
        }
        if not (awaited := [call for call, wait_s in left_s.items() if wait_s > 0]):
            return
        await asyncio.wait(awaited, timeout=max(left_s.values()), return_when=until)
