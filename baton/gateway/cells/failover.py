"""Moves requests out of a cell that cannot serve them."""

import asyncio
import logging
from collections import defaultdict
from typing import NamedTuple

from baton.gateway.cells.affinity import pick
from baton.gateway.cells.cell import Cell
from baton.gateway.cells.choice import Forecast
from baton.gateway.cells.loads import Demand
from baton.gateway.cells.pool import CellPool
from baton.gateway.cells.route import Route, RoutedStream

log = logging.getLogger(__name__)

CHECK_S = 0.2

_WATCH_S = 0.5  # how often a cell is asked about requests that get no tokens
_BATCH = 64  # moves in one turn of the event loop


class _Group(NamedTuple):
    """Requests that have the same ways out."""

    cell: Cell
    demand: Demand  # with no prompt


class _Stalled(NamedTuple):
    route: Route
    routed: RoutedStream | None  # None: it has not been sent yet

    @property
    def is_stranded(self) -> bool:
        return bool(self.routed and self.routed.stream.stranded)

    def is_lost(self, cell: Cell) -> bool:
        weights = self.routed.stream.weights if self.routed else ""
        return cell.loads.cannot_serve(self.route.demand, weights)


class Failover:
    """A request leaves only for a cell that is ready. Until there is one, it waits where it is."""

    def __init__(self, pool: CellPool) -> None:
        self.routes: dict[Route, None] = {}  # oldest first, and they move in that order
        self._pool = pool
        self._rescues: dict[_Group, asyncio.Task[None]] = {}

    async def run(self) -> None:
        try:
            while True:
                await asyncio.sleep(CHECK_S)
                if self._pool.draining:
                    await self._pool.close_drained(self._cells_in_use())
                if len(self._pool.cells) + len(self._pool.draining) > 1:
                    self._start_rescues()
        finally:
            for rescue in self._rescues.values():
                rescue.cancel()

    def _cells_in_use(self) -> set[Cell]:
        streams = (routed for route in self.routes for routed in route.streams)
        moved = {cell for routed in streams for cell in (routed.cell, routed.home)}
        return moved | {route.cell for route in self.routes}

    def _start_rescues(self) -> None:
        self._rescues = {group: task for group, task in self._rescues.items() if not task.done()}
        for group, stalled in self._find_stalled().items():
            group.cell.loads.refresh(group.demand, _WATCH_S)
            troubled = [each for each in stalled if each.is_stranded or each.is_lost(group.cell)]
            if troubled and group not in self._rescues:
                self._rescues[group] = asyncio.create_task(self._rescue(group, troubled))

    def _find_stalled(self) -> dict[_Group, list[_Stalled]]:
        groups = defaultdict(list)

        def add(cell: Cell, route: Route, routed: RoutedStream | None) -> None:
            key, model, priority, *_ = route.demand
            groups[_Group(cell, Demand(key, model, priority, 0))].append(_Stalled(route, routed))

        for route in self.routes:
            if not route.streams:
                add(route.cell, route, None)
            for routed in route.streams:
                if not routed.has_advanced() and routed.stream.movable:
                    add(routed.cell, route, routed)
        return groups

    async def _rescue(self, group: _Group, stalled: list[_Stalled]) -> None:
        # Its own cell is asked too, so that a lost one is known to be.
        ready = await self._pool.survey(group.demand, list({*self._pool.cells, group.cell}))
        others = await self._pool.admitting(group.demand.key, ready.keys() - {group.cell})
        if not others:
            return
        for index, each in enumerate(stalled, 1):
            if not each.route.is_over and (each.is_stranded or each.is_lost(group.cell)):
                self._relocate(group.cell, each, others)
            if index % _BATCH == 0:
                await asyncio.sleep(0)

    def _relocate(self, source: Cell, stalled: _Stalled, others: list[Cell]) -> None:
        route, routed = stalled
        forecasts = self._pool.forecasts(route.demand, {*others}.difference(route.refused_by))
        if not stalled.is_lost(source):  # so a full queue strands it
            forecasts = {cell: each for cell, each in forecasts.items() if each.has_room}
        if not forecasts:
            return
        if routed is None:
            route.abandon()
        elif routed.cell is source and routed.stream.movable and not routed.has_advanced():
            self._move(route, routed, forecasts)

    def _move(self, route: Route, routed: RoutedStream, ready: dict[Cell, Forecast]) -> None:
        if fitting := {cell: each for cell, each in ready.items() if routed.fits(cell)}:
            cell = pick(fitting, route.demand.affinity)
            ids = {"request_id": routed.stream.request_id}
            log.debug("moving from cell %s to %s", routed.cell.address, cell.address, extra=ids)
            cell.loads.count_sent(route.demand)
            routed.move_to(cell)
        else:
            route.abandon()
