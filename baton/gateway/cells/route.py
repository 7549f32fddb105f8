"""One try at serving an HTTP request in a cell, and where each of its answers has gone since."""

import asyncio
from collections.abc import Collection, Mapping

from grpc import StatusCode

from baton.client import AsyncStream, BatonError, RequestOptions
from baton.client.request import Prompt
from baton.gateway.cells.cell import Cell
from baton.gateway.cells.loads import Demand
from baton.gateway.http.context import BaseContext
from baton.net.protocol import EMBEDDINGS_PATH

# These would end the request in any cell.
_FINAL = (StatusCode.CANCELLED, StatusCode.DEADLINE_EXCEEDED, StatusCode.UNAVAILABLE)
# A scheduler that does not know one of these options would drop it, and give another answer.
_NEEDS = {
    "chat": "parses",
    "cache_salt": "parses",
    "grammar": "grammar",
    "min_p": "logit_filters",
    "logit_bias": "logit_filters",
}


class RoutedStream:
    def __init__(
        self, stream: AsyncStream, cell: Cell, demand: Demand, options: RequestOptions
    ) -> None:
        self.stream = stream
        self.cell = cell
        self.home = cell  # where it last got a token, or else began
        self._demand = demand
        self._needs = _needs(options)
        self._has_token_ids = bool(options.get("front_end"))
        source = options.get("front_end") or cell.catalog.find(demand.model)
        self._text_digest = source.text_digest if source else ""
        self._refused_by: tuple[Cell, ...] = ()
        self._seen = 0

    def has_advanced(self) -> bool:
        """Since the last time that this was asked."""
        before, self._seen = self._seen, self.stream.received
        if self._seen > before:
            self.home = self.cell
        return self._seen > before

    def fits(self, cell: Cell) -> bool:
        """Whether that cell would go on with the same answer."""
        offer = cell.catalog.find(self._demand.model)
        if offer is None or cell in self._refused_by:
            return False
        if cell.loads.cannot_serve(self._demand, self.stream.weights):
            return False
        if not all(getattr(offer, need) for need in self._needs):
            return False
        if "tokens" not in self._needs:
            return True
        ours, theirs = self._text_digest, offer.text_digest
        if self._has_token_ids and self.stream.received:  # it keeps its prompt under any template
            ours, theirs = ours.partition("-")[0], theirs.partition("-")[0]
        return ours in ("", theirs)

    def move_to(self, cell: Cell) -> None:
        self.has_advanced()
        self.stream.move_to(cell.client)
        self.stream.on_error(self._go_home)
        self.cell = cell

    def _go_home(self, error: BatonError) -> bool:
        """A cell that will not take it over must not end it, since another may."""
        self.has_advanced()
        if self.cell is self.home or error.code in _FINAL or not self.stream.movable:
            return False
        self._refused_by += (self.cell,)
        self.move_to(self.home)
        return True


def _needs(options: RequestOptions) -> tuple[str, ...]:
    """The fields of a ModelOffer that must be true."""
    if isinstance(passed := options.get("passthrough"), Mapping):
        if passed["path"] == EMBEDDINGS_PATH:
            return ("embeddings",)
        return ("passthrough", "renders") if passed["resumable"] else ("passthrough",)
    return ("tokens", *(need for name, need in _NEEDS.items() if options.get(name)))


class Route:
    def __init__(
        self, context: BaseContext, demand: Demand, cell: Cell, refused_by: Collection[Cell]
    ) -> None:
        self.refused_by = refused_by  # on earlier tries
        self.demand = demand
        self.cell = cell
        self.streams: list[RoutedStream] = []
        self.scope = asyncio.timeout(None)  # the try runs inside it
        self.is_abandoned = False
        self.is_over = False
        self._context = context

    def generate(self, prompt: Prompt | None, options: RequestOptions) -> AsyncStream:
        if self.streams:  # the first was counted when the cell was chosen
            self.cell.loads.count_sent(self.demand)
        stream = self._context.generate(self.cell.client, prompt, options)
        self.streams.append(RoutedStream(stream, self.cell, self.demand, options))
        return stream

    def cancel_streams(self) -> None:
        self._forget_streams()
        self._context.cancel_streams()

    def abandon(self) -> None:
        """Has the request begin again, with a new choice of cell, unless any answer has begun."""
        has_begun = self._context.has_output or self._context.has_begun
        if not (has_begun or self.is_over or self.is_abandoned):
            self.is_abandoned = True
            self.scope.reschedule(0)
            self.cancel_streams()

    def close(self) -> None:
        self.is_over = True
        self._forget_streams()

    def _forget_streams(self) -> None:
        while self.streams:
            self.streams.pop().stream.on_error(None)
