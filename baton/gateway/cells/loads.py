"""What one cell last said of its load, and what this gateway has sent it since."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from grpc import StatusCode

from baton.client import AsyncClient, BatonError
from baton.gateway.cells.affinity import Affinity
from baton.gateway.cells.choice import Forecast, forecast
from baton.gateway.cells.liveness import SILENCE_S, Liveness
from baton.v1.scheduler_pb2 import GetLoadResponse

# Callers choose the models and priorities that are asked after.
MAX_READINGS = 256
MAX_CALLS = 32

_USABLE_S = 2.0  # a reading stands in for this long while a slow cell works on the next


class Demand(NamedTuple):
    """What the choice of a cell needs to know of a request."""

    key: str
    model: str
    priority: int
    prompt_tokens: int  # an estimate
    affinity: Affinity | None = None


@dataclass
class _Reading:
    load: GetLoadResponse | None = None  # None: the cell does not have the model
    asked_s: float = -math.inf
    last_call_s: float = -math.inf  # when the latest call began, answered or not
    call: asyncio.Task[None] | None = None
    sent_requests: int = 0
    sent_tokens: int = 0


class LoadCache:
    """A load is the same for every key, so whoever finds it stale asks for all, with their own."""

    def __init__(
        self, client: AsyncClient, liveness: Liveness, urgency: Callable[[int], int]
    ) -> None:
        self._client = client
        self._liveness = liveness
        self._urgency = urgency
        self._readings: dict[tuple[str, int], _Reading] = {}
        self._calls: set[asyncio.Task[None]] = set()

    def refresh(self, demand: Demand, fresh_s: float) -> asyncio.Task[None] | None:
        """The call that brings a newer reading, if one is needed."""
        name = (demand.model, demand.priority)
        reading = self._readings[name] = self._readings.pop(name, _Reading())
        if len(self._readings) > MAX_READINGS:
            del self._readings[next(iter(self._readings))]
        is_stale = time.monotonic() - reading.asked_s > fresh_s
        if is_stale and reading.call is None and len(self._calls) < MAX_CALLS:
            self._liveness.expect_answer()
            reading.call = asyncio.create_task(self._ask(reading, demand))
            self._calls.add(reading.call)
            reading.call.add_done_callback(self._calls.discard)
        return reading.call

    def forecast(self, demand: Demand) -> Forecast | None:
        """None unless the cell is known to be able to serve the model now."""
        reading = self._recent(demand)
        if not (reading and reading.load and reading.load.ready):
            return None
        # Most tokens of turns are cached, and a conversation must not leave its cell for those.
        sent_tokens = 0 if demand.affinity else reading.sent_tokens
        return forecast(reading.load, reading.sent_requests, sent_tokens, demand.prompt_tokens)

    def has_model(self, demand: Demand) -> bool:
        """As last heard, however long ago."""
        reading = self._readings.get((demand.model, demand.priority))
        return bool(reading and reading.load is not None)

    def last_slots(self, demand: Demand) -> int:
        """As last heard, however long ago. 0: it was not ready, or has not said."""
        reading = self._readings.get((demand.model, demand.priority))
        return reading.load.slots if reading and reading.load else 0

    def cannot_serve(self, demand: Demand, weights: str = "") -> bool:
        """Whether that is known. An answer that has begun needs its `weights`."""
        reading = self._recent(demand)
        if reading is None:
            return self._liveness.is_down
        load = reading.load
        return not (load and load.ready and (not weights or weights in load.weights))

    def count_sent(self, demand: Demand) -> None:
        for reading in self._behind(demand):
            reading.sent_requests += 1
            reading.sent_tokens += demand.prompt_tokens

    def count_ended(self, demand: Demand, sent_s: float) -> None:
        """Takes back `count_sent`, unless the cell has been asked since."""
        for reading in self._behind(demand):
            if reading.last_call_s < sent_s and reading.sent_requests:
                reading.sent_requests -= 1
                reading.sent_tokens -= demand.prompt_tokens

    def close(self) -> None:
        for call in self._calls:
            call.cancel()

    def _behind(self, demand: Demand) -> Iterator[_Reading]:
        """Those for requests that this one would be ahead of."""
        urgency = self._urgency(demand.priority)
        for (model, priority), reading in self._readings.items():
            if model == demand.model and self._urgency(priority) >= urgency:
                yield reading

    def _recent(self, demand: Demand) -> _Reading | None:
        reading = self._readings.get((demand.model, demand.priority))
        is_recent = reading and time.monotonic() - reading.asked_s < _USABLE_S
        return reading if is_recent and not self._liveness.is_down else None

    async def _ask(self, reading: _Reading, demand: Demand) -> None:
        asked_s, requests, tokens = time.monotonic(), reading.sent_requests, reading.sent_tokens
        reading.last_call_s = asked_s
        call = self._client.get_load(
            demand.model, demand.priority, api_key=demand.key, timeout_s=SILENCE_S
        )
        try:
            reading.load = await self._liveness.watch(call)
        except BatonError as error:
            if error.code is StatusCode.NOT_FOUND:
                reading.load = None
            elif error.code is not StatusCode.UNAVAILABLE:
                return  # it says nothing of the load, and another key may do better
        finally:
            reading.call = None
        reading.asked_s = asked_s
        reading.sent_requests -= requests
        reading.sent_tokens -= tokens
