"""The sequences that a worker decodes in every step. They advance together, by a count of steps."""

from array import array
from collections import Counter, deque
from collections.abc import Iterable
from itertools import compress, repeat
from operator import attrgetter, gt, sub

from baton.decode_runs import DecodeRun, split
from scheduler_svc.core.state.entities import Attempt, Request
from scheduler_svc.core.state.plan import Advance

_REQUEST, _RENEW_AT, _CHECK_AT, _OUTPUT, _FLOW = map(
    attrgetter, ("request", "renew_at", "check_at", "output", "flow")
)


class RunningBatch:
    """Stands for the attempts of a run for as long as later runs name the same ones.

    Until one of them nears the end of its grant, a run needs no check, and no line of Python runs
    for a sequence or a token.
    """

    def __init__(self, ids: "array[int]", attempts: list[Attempt]) -> None:
        self.ids = ids
        self._attempts = attempts
        self._requests: list[Request] = list(map(_REQUEST, attempts))
        self._outputs: list[array[int]] = list(map(_OUTPUT, self._requests))
        self._flows = Counter(map(_FLOW, self._requests))
        self._quiet_steps = 0  # until the first reaches its `renew_at`

    def grants_changed(self) -> None:
        self._quiet_steps = 0

    def due_within(self, steps: int) -> tuple[list[Attempt], list[Attempt]]:
        """Those that pass their `renew_at` in the next steps, and those that pass `check_at`."""
        if steps <= self._quiet_steps:
            return [], []
        written = list(map(len, self._outputs))
        self._quiet_steps = min(left := list(map(sub, map(_RENEW_AT, self._attempts), written)))
        if steps <= self._quiet_steps:
            return [], []
        unchecked = map(sub, map(_CHECK_AT, self._attempts), written)
        return self._short_of(steps, left), self._short_of(steps, unchecked)

    def _short_of(self, steps: int, left: Iterable[int]) -> list[Attempt]:
        return list(compress(self._attempts, map(gt, repeat(steps), left)))

    def advance(self, run: DecodeRun) -> Advance:
        """Stores the tokens, and charges them to the tenants' shares."""
        self._quiet_steps -= run.steps
        deque(map(array.frombytes, self._outputs, split(run.token_ids, run.steps)), maxlen=0)
        for flow, sequences in self._flows.items():
            flow.serve(sequences * run.steps)
        return Advance(self._requests, run.steps, run.token_ids)
