"""The list of cells, and the questions that any of them may answer."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence

from grpc import StatusCode

from baton.client import BatonError
from baton.gateway import catalog
from baton.gateway.cells.affinity import ranked
from baton.gateway.cells.cell import PATIENT_S, QUICK_S, Cell, Refusal, ask_each, wait_for_calls
from baton.gateway.cells.choice import Forecast
from baton.gateway.cells.liveness import SILENCE_S
from baton.gateway.cells.loads import Demand
from baton.gateway.http.errors import invalid
from baton.v1.scheduler_pb2 import ModelOffer

log = logging.getLogger(__name__)

FRESH_S = 0.1  # how long a cell's load is taken to be current
MAX_LOAD_CALLS_PER_S = 200  # for one model and priority, which slows the pace among many cells
PROBE_S = 1.0

_LISTING_S = 1.0
_OWN_CELL_S = 1.0  # a conversation does not leave its cell for one slow reply
_READY_S = 3.0  # within the timeout of the chart's probe
# Of several refusals, the caller gets the one that says most about what to do.
_TELLING = (
    StatusCode.RESOURCE_EXHAUSTED,
    StatusCode.UNAVAILABLE,
    StatusCode.PERMISSION_DENIED,
    StatusCode.NOT_FOUND,
    StatusCode.UNAUTHENTICATED,
)


class CellPool:
    def __init__(self, addresses: Sequence[str], connect: Callable[[str], Cell]) -> None:
        self.cells = [connect(address) for address in addresses]
        self.draining: list[Cell] = []  # taken off the list, with requests still open
        self._connect = connect
        self._vouchers: dict[str, tuple[Cell, float]] = {}  # by key: who last took it, and when

    def update(self, addresses: Sequence[str]) -> None:
        if set(addresses) == {cell.address for cell in self.cells}:
            return
        known = {cell.address: cell for cell in (*self.cells, *self.draining)}
        self.cells = [known.get(address) or self._connect(address) for address in addresses]
        self.draining = [cell for cell in known.values() if cell not in self.cells]
        log.info("the cells are now %s", ", ".join(addresses))

    async def close_drained(self, in_use: Collection[Cell]) -> None:
        drained = [cell for cell in self.draining if cell not in in_use]
        self.draining = [cell for cell in self.draining if cell in in_use]
        for cell in drained:
            await cell.close()
            log.info("cell %s is drained: this gateway has no request there", cell.address)

    async def close(self) -> None:
        await asyncio.gather(*(cell.close() for cell in (*self.cells, *self.draining)))

    async def keep_probing(self) -> None:
        while True:
            if len(self.cells) > 1:
                await asyncio.gather(*(cell.probe() for cell in self.cells))
            await asyncio.sleep(PROBE_S)

    async def is_ready(self) -> bool:
        replies = await ask_each(self.cells, lambda cell: cell.client.is_ready(), 0, _READY_S)
        return bool(replies.agreed)

    async def authenticate(self, key: str) -> Cell:
        """A cell that takes the key. The one that is chosen for a request checks it again."""
        if len(cells := self.cells) == 1:
            await cells[0].catalog.authenticate(key)
            return cells[0]
        last, at_s = self._vouchers.get(key, (None, -math.inf))
        if last is None or last not in cells:
            last = None
        elif time.monotonic() - at_s < catalog.FRESH_S:
            return last

        def check(cell: Cell) -> Awaitable[bool]:
            return cell.catalog.authenticate(key)

        replies = await ask_each([last or random.choice(cells)], check, 0, QUICK_S)
        if not replies.agreed:
            replies = await ask_each(cells, check, 0)
        if replies.agreed:
            self._vouchers.pop(key, None)
            self._vouchers[key] = (replies.agreed[0], time.monotonic())
            if len(self._vouchers) > catalog.MAX_REMEMBERED_KEYS:
                del self._vouchers[next(iter(self._vouchers))]
            return replies.agreed[0]
        if last and last not in replies.refusals:
            return last  # the only cell that knows the key is away, and may come back
        if replies.refusals:
            raise most_telling(replies.refusals.values())
        return cells[0]

    async def admitting(self, key: str, cells: Iterable[Cell]) -> list[Cell]:
        """Those that take the key. Their catalogs are then fresh."""
        replies = await ask_each(cells, lambda cell: cell.catalog.authenticate(key), PATIENT_S)
        return replies.agreed

    async def list_models(self, key: str) -> list[ModelOffer]:
        """Of every cell that answers and takes the key. A model may appear more than once."""
        offers: dict[Cell, list[ModelOffer]] = {cell: [] for cell in self.cells}

        async def fetch(cell: Cell) -> bool:
            listed = await cell.liveness.watch(cell.client.list_models(api_key=key))
            await cell.catalog.authenticate(key)
            offers[cell] = listed
            return True

        replies = await ask_each(self.cells, fetch, _LISTING_S, math.inf)
        if not replies.agreed:
            raise most_telling(replies.refusals.values())
        return [offer for listed in offers.values() for offer in listed]

    async def end_session(self, key: str, tenant: str, session_id: str) -> None:
        """In every cell that answers and takes the key, since a session may have moved."""

        async def end(cell: Cell) -> bool:
            await cell.catalog.authenticate(key)
            try:
                await cell.client.end_session(session_id, tenant=tenant, api_key=key)
            except BatonError as error:
                if error.code is not StatusCode.UNIMPLEMENTED:  # an older release has no sessions
                    raise
            return True

        replies = await ask_each(self.cells, end, _LISTING_S, math.inf)
        if not replies.agreed:
            raise most_telling(replies.refusals.values())

    async def default_model(self, key: str) -> str:
        """What a request that names none means. Each cell alone might take it for its own."""
        if len(self.cells) == 1:
            return ""
        cells = await self.admitting(key, self.cells)
        cells += (cell for cell in self.cells if cell.liveness.is_down)
        names = {offer.name for cell in cells for offer in cell.catalog.offers()}
        if len(names) > 1:
            raise invalid("model", f"must be set, to one of {', '.join(map(repr, sorted(names)))}")
        return names.pop() if names else ""

    async def survey(self, demand: Demand, cells: Sequence[Cell]) -> dict[Cell, Forecast]:
        """Of the cells that can serve it now. The worse they look, the longer a slow one has."""
        fresh_s = max(FRESH_S, len(self.cells) / MAX_LOAD_CALLS_PER_S)
        calls = {cell: call for cell in cells if (call := cell.loads.refresh(demand, fresh_s))}

        def any_at_once() -> bool:
            return any(each.at_once for each in self.forecasts(demand, cells).values())

        if calls:
            await wait_for_calls(_that_decide_its_cell(demand, cells, calls), _OWN_CELL_S)
            await wait_for_calls(calls, QUICK_S)
            await wait_for_calls(calls, PATIENT_S, any_at_once)
            await wait_for_calls(calls, SILENCE_S, lambda: bool(self.forecasts(demand, cells)))
        return self.forecasts(demand, cells)

    def forecasts(self, demand: Demand, cells: Iterable[Cell]) -> dict[Cell, Forecast]:
        """From what is known already."""
        listed = set(self.cells)
        return {c: found for c in cells if c in listed and (found := c.loads.forecast(demand))}


def _that_decide_its_cell(
    demand: Demand, cells: Sequence[Cell], calls: Mapping[Cell, asyncio.Task[None]]
) -> dict[Cell, asyncio.Task[None]]:
    """The calls to cells that are a conversation's own, or may turn out to be."""
    if demand.affinity is None:
        return {}
    likely = [cell for cell in cells if not cell.loads.cannot_serve(demand)]
    slots = {cell: count for cell in likely if (count := cell.loads.last_slots(demand))}
    deciding = ranked(demand.affinity.key, slots)[:1] + [c for c in likely if c not in slots]
    return {c: calls[c] for c in deciding if c in calls and not c.loads.forecast(demand)}


def most_telling(refusals: Iterable[Refusal]) -> Refusal:
    def rank(error: Refusal) -> int:
        is_ranked = isinstance(error, BatonError) and error.code in _TELLING
        return _TELLING.index(error.code) if is_ranked else len(_TELLING)

    return min(refusals, key=rank)
