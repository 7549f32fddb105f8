"""What a rule is, and what it may need of a worker."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from baton.conformance.results import NotApplicable
from baton.conformance.scheduler.harness import Harness
from baton.v1 import worker_pb2 as pb

Check = Callable[[Harness], Awaitable[None]]


class Need(NamedTuple):
    met: Callable[[pb.Hello], object]
    otherwise: str


def able(ability: str) -> Need:
    return Need(lambda hello: getattr(hello.abilities, ability), f"it needs abilities.{ability}")


STEPPED = Need(lambda hello: not hello.abilities.self_paced, "the worker is self-paced")
TOKENS = Need(lambda hello: not hello.abilities.no_tokens, "the worker takes no tokens")
PLACEABLE = Need(
    lambda hello: hello.abilities.passthrough or not hello.abilities.no_tokens,
    "the worker runs only its own requests",
)


@dataclass(frozen=True)
class Rule:
    name: str
    statement: str
    needs: tuple[Need, ...]
    essential: bool  # if it fails, all later rules would, and each would take its time
    body: Check

    async def check(self, trial: Harness) -> None:
        """Raises Violation or NotApplicable."""
        for need in self.needs:
            if not need.met(trial.hello):
                raise NotApplicable(need.otherwise)
        await self.body(trial)


def rule(*needs: Need, essential: bool = False) -> Callable[[Check], Rule]:
    """Makes a rule of a function. Its docstring states the rule."""

    def make(body: Check) -> Rule:
        statement = " ".join((inspect.getdoc(body) or "").split())
        return Rule(body.__name__.replace("_", "-"), statement, needs, essential, body)

    return make


def need_exact(harness: Harness) -> None:
    if not harness.settings.exact:
        raise NotApplicable("it compares answers, and --no-exact is set")
