"""What a request gives back."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import grpc


class Piece(NamedTuple):
    """All that arrived since the last read. The text may lag the tokens."""

    token_ids: list[int]
    text: str


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    output_tokens: int
    cached_tokens: int
    preemptions: int


@dataclass(frozen=True, slots=True)
class Answer:
    """A whole answer."""

    request_id: str
    trace_id: str
    seed: int
    token_ids: list[int]
    text: str
    finish_reason: Literal["stop", "length"]
    usage: Usage


class BatonError(Exception):
    """A request or a call failed. `retry_after_s` is the scheduler's hint, if it gave one."""

    def __init__(
        self, code: grpc.StatusCode, message: str, retry_after_s: float | None = None
    ) -> None:
        super().__init__(code, message, retry_after_s)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"
