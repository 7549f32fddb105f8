"""Keeps a conversation in one cell, on which all gateways agree unasked. There is no I/O here.

Rendezvous hashing gives each conversation its own order of the cells, and it goes to the first
that is not overloaded. So a cell that comes or goes moves only its own share of conversations.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Protocol, TypeVar

from xxhash import xxh3_64_intdigest

from baton.gateway.cells.choice import PREEMPTION_MS, Forecast, choose
from baton.gateway.http.sessions import Session

# Forecasts vary by this much from one moment to the next in cells that are merely busy.
STAY_MS = 250.0
# A key that many conversations share may load a cell this far beyond its share of the requests.
MOST_LOAD_RATIO, SPARE_REQUESTS = 1.25, 8
SHORT_OPENING_TOKENS = 256
MAX_SHORT_OPENINGS = 4096


class _Addressed(Protocol):
    address: str


T = TypeVar("T", bound=_Addressed)


class Affinity(NamedTuple):
    key: str
    may_be_shared: bool
    is_first_turn: bool


class Affinities:
    def __init__(self) -> None:
        self._short_openings: dict[str, None] = {}  # the latest last

    def of(self, tenant: str, session: Session, prompt_tokens: int) -> Affinity | None:
        """None: any cell will do as well."""
        if not session.cell_key:
            return None
        key = f"{tenant}\n{session.cell_key}"
        if session.is_first_turn and prompt_tokens < SHORT_OPENING_TOKENS and self._repeats(key):
            return None
        return Affinity(key, session.may_be_shared, session.is_first_turn)

    def _repeats(self, key: str) -> bool:
        """An opening such as "hi" tells no conversation from another, and is cheap to compute."""
        seen = self._short_openings
        is_known = key in seen
        seen.pop(key, None)
        seen[key] = None
        if len(seen) > MAX_SHORT_OPENINGS:
            del seen[next(iter(seen))]
        return is_known


def ranked(key: str, slots: Mapping[T, int]) -> list[T]:
    """A cell is first for a share of all keys that is in proportion to its slots."""

    def distance(cell: T) -> float:
        replicas = ",".join(sorted(each.strip() for each in cell.address.split(",")))
        digest = xxh3_64_intdigest(f"{replicas}\n{key}".encode(errors="surrogatepass"))
        return -math.log((digest + 1) / 2**64) / max(1, slots[cell])

    return sorted(slots, key=distance)


def pick(forecasts: Mapping[T, Forecast], affinity: Affinity | None) -> T:
    if affinity is None:
        return choose(forecasts)
    slots = {cell: each.slots for cell, each in forecasts.items()}
    soonest = min(forecasts.values(), key=lambda each: each.start_ms)
    limit_ms = soonest.start_ms + _worth_waiting_ms(affinity, soonest)
    usual_share = sum(each.requests for each in forecasts.values()) / max(1, sum(slots.values()))
    for cell in ranked(affinity.key, slots):
        found = forecasts[cell]
        most_requests = usual_share * found.slots * MOST_LOAD_RATIO + SPARE_REQUESTS
        is_crowded = affinity.may_be_shared and found.requests > most_requests
        if found.start_ms <= limit_ms and not is_crowded:
            return cell
    return choose(forecasts)


def _worth_waiting_ms(affinity: Affinity, elsewhere: Forecast) -> float:
    if affinity.is_first_turn:  # its next turn, if it has one, would compute this prompt again
        return PREEMPTION_MS + elsewhere.prefill_ms
    # That prefill delays the request itself, and once more those behind it.
    return STAY_MS + 2 * elsewhere.prefill_ms
