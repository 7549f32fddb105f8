"""What a run sends, and when.

In an open loop every request is sent at its timestamp. In a closed loop a caller sends one turn at
a time: each is due when the one before has ended, however it ended, and its think time has passed.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from baton.workload.rows import Run, TraceRow

Progress = Callable[[int, float], None]  # takes the count of requests that have ended, and the time


class Turn(NamedTuple):
    row: TraceRow
    number: int | None = None  # its record's index. None: turns are numbered as they fall due


class Played(NamedTuple):
    rows: Sequence[TraceRow]  # those that were sent, with the times at which they were due
    run: Run


class Script:
    """Good for one run. A *place* is an index into `rows`, which grows as turns fall due."""

    def __init__(
        self, callers: Iterable[Iterable[Turn]], until_s: float = math.inf, warm_up_s: float = 0.0
    ) -> None:
        """A caller's first turn is due at its timestamp. No turn is sent from `until_s` on."""
        self.rows: list[TraceRow] = []
        self.until_s, self.warm_up_s = until_s, warm_up_s
        self._numbers: list[int] = []
        self._later_turns: dict[int, Iterator[Turn]] = {}  # by the place of the turn before them
        for turns in map(iter, callers):
            if first := next(turns, None):
                self._add(first, turns)

    def follow(self, place: int, ended_s: float) -> int | None:
        """Takes the end of a turn, and gives the place of its caller's next, if there is one."""
        turns = self._later_turns.pop(place)
        if (turn := next(turns, None)) is None:
            return None
        row = turn.row._replace(arrival_s=ended_s + (turn.row.think_ms or 0) / 1e3)
        return self._add(Turn(row, turn.number), turns)

    def played(self, run: Run) -> Played:
        """Numbers and sorts a run's records, of which there is one for each place."""
        places = sorted(range(len(self.rows)), key=self._numbers.__getitem__)
        for record, number in zip(run.records, self._numbers, strict=True):
            record.index = number
        records = [run.records[place] for place in places]
        counts = any(record.arrival_s >= self.warm_up_s for record in records)
        run = replace(run, records=records, warm_up_s=self.warm_up_s if counts else 0.0)
        return Played([self.rows[place] for place in places], run)

    def _add(self, turn: Turn, later_turns: Iterator[Turn]) -> int | None:
        if turn.row.arrival_s >= self.until_s:
            return None
        place = len(self.rows)
        self.rows.append(turn.row)
        self._numbers.append(place if turn.number is None else turn.number)
        self._later_turns[place] = later_turns
        return place


def open_loop(rows: Sequence[TraceRow], numbers: Sequence[int] = ()) -> list[list[Turn]]:
    """A caller for each row."""
    return [[turn] for turn in map(Turn, rows, numbers or range(len(rows)))]


def closed_loop(rows: Sequence[TraceRow], numbers: Sequence[int] = ()) -> list[list[Turn]]:
    """A caller for each session, and for each row that has none."""
    turns = list(map(Turn, with_think_times(rows), numbers or range(len(rows))))
    return [[turns[place] for place in places] for places in _sessions(rows)]


def with_think_times(rows: Sequence[TraceRow]) -> list[TraceRow]:
    """A later turn with no think time gets the gap that the turn before leaves when on target."""
    filled = list(rows)
    for places in _sessions(rows):
        for before, place in pairwise(places):
            if (row := rows[place]).think_ms is None:
                gap_ms = (row.arrival_s - rows[before].arrival_s) * 1e3
                filled[place] = row._replace(think_ms=max(0.0, gap_ms - allowed_ms(rows[before])))
    return filled


def allowed_ms(row: TraceRow) -> float:
    """The time that its targets give a turn."""
    return row.ttft_slo_ms + row.tpot_slo_ms * row.output_length


def _sessions(rows: Sequence[TraceRow]) -> list[list[int]]:
    """The places of each session's rows, in order of time."""
    sessions: dict[object, list[int]] = defaultdict(list)
    for place in sorted(range(len(rows)), key=lambda place: rows[place].arrival_s):
        row = rows[place]
        sessions[(row.tenant, row.session_id) if row.session_id else place].append(place)
    return list(sessions.values())
