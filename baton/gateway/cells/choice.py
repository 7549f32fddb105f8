"""Which cell a request goes to. There is no I/O here."""

import random
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

from baton.v1.scheduler_pb2 import GetLoadResponse

T = TypeVar("T")

# Taking a slot from another request costs that one, so a free slot is worth a short wait.
PREEMPTION_MS = 50.0
# Nobody knows when an answer will end, so a cell that lacks room is the last resort.
NO_ROOM_MS = 1000.0
# How long a slot is held, which only has to put cells that lack room in order.
ANSWER_MS = 10_000.0
# Estimates that differ by less are a tie.
TIE_MS, TIE_SHARE = 10.0, 0.1


class Forecast(NamedTuple):
    """What a request would find in a cell."""

    start_ms: float
    has_room: bool  # it need not wait for an answer to end
    weight: int  # its share of the ties
    prefill_ms: float  # of its whole prompt
    slots: int
    requests: int  # those that have a slot or wait for one, and would not yield to it

    @property
    def at_once(self) -> bool:
        return self.has_room and self.start_ms <= PREEMPTION_MS + TIE_MS


def forecast(
    load: GetLoadResponse, sent_requests: int, sent_tokens: int, prompt_tokens: int
) -> Forecast:
    """The `sent` are ahead of it too, and the cell had not counted them."""
    start_ms = load.backlog_ms + sent_tokens * load.backlog_ms_per_token
    free = load.free_slots - load.waiting_ahead - sent_requests
    usable = free + load.preemptible_slots
    size = (prompt_tokens * load.backlog_ms_per_token, load.slots, load.slots - usable)
    if usable <= 0 or prompt_tokens > load.room_tokens:
        wait_ms = NO_ROOM_MS + max(1, 1 - usable) / max(1, load.slots) * ANSWER_MS
        return Forecast(start_ms + wait_ms, False, max(1, load.slots), *size)
    if free <= 0:
        return Forecast(start_ms + PREEMPTION_MS, True, usable, *size)
    return Forecast(start_ms, True, free, *size)


def choose(forecasts: Mapping[T, Forecast]) -> T:
    """Where it starts soonest. Ties go by lot, or gateways that see the same would all pile in."""
    soonest_ms = min(each.start_ms for each in forecasts.values())
    limit_ms = soonest_ms * (1 + TIE_SHARE) + TIE_MS
    tied = {cell: each.weight for cell, each in forecasts.items() if each.start_ms <= limit_ms}
    return random.choices(list(tied), list(tied.values()))[0]
