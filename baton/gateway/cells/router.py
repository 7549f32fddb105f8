"""Finds a cell for each request, and another if that one turns it away."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from grpc import StatusCode

from baton.client import BatonError
from baton.gateway.cells.affinity import pick
from baton.gateway.cells.cell import Cell, Refusal
from baton.gateway.cells.failover import Failover
from baton.gateway.cells.loads import Demand
from baton.gateway.cells.pool import CellPool, most_telling
from baton.gateway.cells.route import Route
from baton.gateway.http.context import BaseContext
from baton.gateway.http.errors import ApiError, shortened

T = TypeVar("T")

# When a whole fleet is full, a refusal must not cost a try in every cell.
MAX_FULL_CELLS = 8

_OF_THE_KEY = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)
_OF_THE_CELL = (StatusCode.RESOURCE_EXHAUSTED, StatusCode.UNAVAILABLE, StatusCode.NOT_FOUND)


class Router:
    def __init__(self, pool: CellPool, failover: Failover) -> None:
        self.pool = pool
        self._failover = failover

    async def serve(
        self, context: BaseContext, demand: Demand, answer: Callable[[Route], Awaitable[T]]
    ) -> T:
        """Calls `answer` again, with another cell, for as long as the caller cannot tell."""
        refusals: dict[Cell, Refusal] = {}
        while cell := await self._find_cell(demand, refusals):
            context.cancel_streams()
            route = Route(context, demand, cell, refusals)
            try:
                return await self._try(route, answer)
            except (BatonError, ApiError, TimeoutError) as error:
                if route.is_abandoned:
                    continue
                if isinstance(error, TimeoutError) or context.has_output or _is_final(error):
                    raise
                refusals[cell] = error
        raise most_telling(refusals.values())

    async def _try(self, route: Route, answer: Callable[[Route], Awaitable[T]]) -> T:
        self._failover.routes[route] = None
        route.cell.loads.count_sent(route.demand)
        sent_s = time.monotonic()
        try:
            async with route.scope:
                await route.cell.catalog.authenticate(route.demand.key)
                return await answer(route)
        finally:
            del self._failover.routes[route]
            route.cell.loads.count_ended(route.demand, sent_s)
            route.close()

    async def _find_cell(self, demand: Demand, refusals: dict[Cell, Refusal]) -> Cell | None:
        """None: the refusals are the last word."""
        busy = sum(not _is_about_the_key(error) for error in refusals.values())
        cells = self._untried(refusals)
        if not cells or busy >= MAX_FULL_CELLS:
            return None
        if len(self.pool.cells) == 1:
            return cells[0]
        if forecasts := await self.pool.survey(demand, cells):
            return pick(forecasts, demand.affinity)
        if busy:
            return None
        await self.pool.admitting(demand.key, cells)
        cells = self._untried(refusals)
        return _where_to_wait(demand, cells) if cells else None

    def _untried(self, refusals: dict[Cell, Refusal]) -> list[Cell]:
        return [cell for cell in self.pool.cells if cell not in refusals]


def _where_to_wait(demand: Demand, cells: list[Cell]) -> Cell:
    """For when none is known to be ready. If none has the model, one of them says so."""

    def has_model(cell: Cell) -> bool:
        return cell.loads.has_model(demand) or cell.catalog.find(demand.model) is not None

    def promise(cell: Cell) -> tuple[bool, ...]:
        offer, knows_any = cell.catalog.find(demand.model), bool(cell.catalog.offers())
        return has_model(cell), not cell.liveness.is_down, bool(offer and offer.ready), knows_any

    best = max(random.sample(cells, len(cells)), key=promise)
    if not has_model(best) and any(c.liveness.is_down and not c.catalog.offers() for c in cells):
        message = f"no cell that answers has the model {shortened(demand.model)!r}, and one is down"
        raise ApiError(503, "unavailable", message)
    return best


def _is_about_the_key(error: Refusal) -> bool:
    if isinstance(error, ApiError):
        return error.code in ("keys_needed", "unavailable")  # it has no keys, or has yet to say
    return error.code in _OF_THE_KEY


def _is_final(error: Refusal) -> bool:
    if error.rate_limits is not None:
        return True  # in another cell it would leave its cache, and be charged there too
    return not (_is_about_the_key(error) or error.code in _OF_THE_CELL)
