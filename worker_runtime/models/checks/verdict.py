"""What a check found."""

from enum import StrEnum
from typing import NamedTuple

from baton.errors import StartupError


class Outcome(StrEnum):
    OK = "ok"
    WRONG = "wrong"  # its results differ from plain torch's
    FAILED = "failed"  # it raised an error
    CRASHED = "crashed"
    HUNG = "hung"
    NOT_APPLICABLE = "not applicable"
    LEFT_OUT = "left out"


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.outcome}: {self.detail}" if self.detail else self.outcome

    @classmethod
    def of(cls, error: BaseException) -> "Verdict":
        if isinstance(error, CheckError):
            return error.verdict
        if isinstance(error, StartupError):
            return cls(Outcome.FAILED, str(error))
        # Triton wraps an error in others that say only where it was.
        while error.__cause__:
            error = error.__cause__
        cause = str(error).strip().partition("\n")[0]
        return cls(Outcome.FAILED, f"{type(error).__name__}: {cause:.300}")


class CheckError(Exception):
    def __init__(self, outcome: Outcome, detail: str) -> None:
        self.verdict = Verdict(outcome, detail)
        super().__init__(str(self.verdict))
