"""How a rule can turn out."""

import enum
from dataclasses import dataclass


class Violation(Exception):
    """The worker broke the rule. The message says what it did, and what it should have done."""


class NotApplicable(Exception):
    """The rule asks for something that this worker never claimed."""


class Outcome(enum.StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    NOT_APPLICABLE = "not applicable"
    NOT_RUN = "not run"  # an earlier failure left no way to check it


@dataclass(frozen=True)
class Result:
    rule: str
    statement: str
    outcome: Outcome
    message: str = ""  # why, unless it passed
    transcript: tuple[str, ...] = ()  # the last messages before a failure


@dataclass(frozen=True)
class Verdict:
    worker: str
    results: tuple[Result, ...]

    @property
    def conforms(self) -> bool:
        return not (self.having(Outcome.FAILED) or self.having(Outcome.NOT_RUN))

    def having(self, outcome: Outcome) -> list[Result]:
        return [result for result in self.results if result.outcome is outcome]
