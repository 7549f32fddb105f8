"""The requests of a run. Times are the fleet's own, before they are slowed, and 0 ends the ramp.

An answer lasts up to 15 seconds, so an empty fleet would take that long to fill. The ramp is
shorter: it also brings the requests from before it that would still be decoding at its end, each
with what would be left of its answer. Workers take no time over the prompts of these.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice, pairwise
from typing import NamedTuple

from baton.workload.rows import TraceRow

REQUESTS_A_WORKER_S = 15
TYPICAL_STEP_S = 0.015  # of a decode worker at that load
_LONGEST_ANSWER_S = 15.0
_CARRIED_SHARE_OF_RAMP = 0.7  # the rest lets the queues settle


class Script(NamedTuple):
    """What a worker needs in order to play a request. It travels in the sampling seed."""

    output_tokens: int
    carried_over: bool = False  # from before the ramp

    @property
    def seed(self) -> int:
        return 2 * self.output_tokens + self.carried_over

    @classmethod
    def of_seed(cls, seed: int) -> "Script":
        return cls(seed // 2, bool(seed % 2))


class Arrival(NamedTuple):
    at_s: float
    prompt_tokens: int
    script: Script


class Traffic(NamedTuple):
    arrivals: list[Arrival]
    ramp_s: float
    steady_s: float


def make_traffic(rows: Sequence[TraceRow], workers: int, ramp_s: float, requests: int) -> Traffic:
    """`requests` arrive after the ramp."""
    rate_per_s = workers * REQUESTS_A_WORKER_S
    source = _endless(rows)

    def spell(start_s: float, end_s: float) -> list[Arrival]:
        return _spread([*islice(source, round((end_s - start_s) * rate_per_s))], start_s, end_s)

    steady_s = requests / rate_per_s
    steady, ramp = spell(0, steady_s), spell(-ramp_s, 0)
    carried = _carry_over(spell(-ramp_s - _LONGEST_ANSWER_S, -ramp_s), ramp_s)
    return Traffic(sorted([*carried, *ramp, *steady]), ramp_s, steady_s)


def _endless(rows: Sequence[TraceRow]) -> Iterator[tuple[float, TraceRow]]:
    """Gaps in the trace's order, and lengths shuffled so that a short run is a fair sample."""
    gaps_s = [after.arrival_s - before.arrival_s for before, after in pairwise(rows)]
    return zip(cycle(gaps_s), cycle(random.Random(0).sample(rows, len(rows))))


def _spread(rows: list[tuple[float, TraceRow]], start_s: float, end_s: float) -> list[Arrival]:
    scale = (end_s - start_s) / (sum(gap_s for gap_s, _ in rows) or 1)
    arrivals, at_s = [], start_s
    for gap_s, row in rows:
        arrivals.append(Arrival(at_s, row.input_length, Script(row.output_length)))
        at_s += gap_s * scale
    return arrivals


def _carry_over(past: list[Arrival], ramp_s: float) -> Iterator[Arrival]:
    running = [a for a in past if a.at_s + a.script.output_tokens * TYPICAL_STEP_S > 0]
    for index, arrival in enumerate(running):
        at_s = ramp_s * (_CARRIED_SHARE_OF_RAMP * index / len(running) - 1)
        written = int((at_s - arrival.at_s) / TYPICAL_STEP_S)
        script = Script(arrival.script.output_tokens - written, carried_over=True)
        yield Arrival(at_s, arrival.prompt_tokens + written, script)
