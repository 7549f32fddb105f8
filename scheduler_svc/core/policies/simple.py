"""Policies that need only the request itself."""

import random
from collections.abc import Sequence
from math import inf

from scheduler_svc.core.policies.base import Outlook, Policy
from scheduler_svc.core.state.entities import Request
from scheduler_svc.core.state.request import Key


class FirstCome(Policy):
    name = "fcfs"

    def key(self, request: Request, outlook: Outlook) -> Key:
        return ()


class LongestOutput(Policy):
    name = "lof"

    def key(self, request: Request, outlook: Outlook) -> Key:
        return (-(request.max_tokens or inf),)


class ShortestPrompt(Policy):
    """Counts what is left to compute, so a long prompt that is nearly done is not overtaken."""

    name = "sjf"

    def key(self, request: Request, outlook: Outlook) -> Key:
        if request.attempt:
            return (request.unfilled_tokens,)
        return (request.length - outlook.cached_tokens(request),)

    def review(self, requests: Sequence[Request], outlook: Outlook) -> Sequence[Key]:
        return [self.key(request, outlook) for request in requests]


class Random(Policy):
    name = "random"

    def __init__(self) -> None:
        self._random = random.Random(0)  # seeded, so that a simulation can be replayed

    def key(self, request: Request, outlook: Outlook) -> Key:
        return (self._random.random(),)
