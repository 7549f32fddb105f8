"""How decode steps are gathered into reports. Workers and their simulation share it."""

from array import array
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

REPORT_INTERVAL_MS = 25.0


class DecodeRun(NamedTuple):
    """Steps in a row that decoded the same sequences. See DecodeRun in worker.proto."""

    attempts: "array[int]"
    steps: int
    token_ids: "array[int]"  # sequence by sequence


class ReportBatcher:
    """Holds decoded tokens back until they are due.

    Its owner takes them sooner when it has anything else to report, before a step with chunks,
    which may be long, and when no step follows.
    """

    def __init__(self, interval_s: float, most_steps: int) -> None:
        self.steps = 0  # that are held
        self._interval_s = interval_s
        self._most_steps = most_steps
        self._runs: list[tuple[list[int], list[Sequence[int]]]] = []
        self._due_s = 0.0

    def add(self, attempts: list[int], token_ids: Sequence[int]) -> None:
        """One step's decodes, with the token of each."""
        if not self._runs or self._runs[-1][0] != attempts:
            self._runs.append((attempts, []))
        self._runs[-1][1].append(token_ids)
        self.steps += 1

    def is_due(self, now_s: float) -> bool:
        """Asked at the end of a step, so one that is slower than the interval is never held."""
        return now_s >= self._due_s or self.steps >= self._most_steps

    def take(self, now_s: float) -> list[DecodeRun]:
        if not self._runs:
            return []
        runs, self._runs, self.steps = self._runs, [], 0
        self._due_s = now_s + self._interval_s
        return [
            DecodeRun(array("Q", attempts), len(steps), _by_sequence(steps))
            for attempts, steps in runs
        ]


def split(token_ids: "array[int]", tokens_each: int) -> list[bytes]:
    """The packed tokens of each sequence."""
    pieces: list[bytes] = np.frombuffer(token_ids, f"V{tokens_each * token_ids.itemsize}").tolist()
    return pieces


def _by_sequence(steps: Sequence[Sequence[int]]) -> "array[int]":
    return array("i", [*chain.from_iterable(zip(*steps, strict=True))])
