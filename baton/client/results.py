"""What a request gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import grpc

from baton.v1.scheduler_pb2 import RateLimits


class Candidate(NamedTuple):
    """A token and its probability. `piece` is its UTF-8, which may be part of a character."""

    token_id: int
    logprob: float
    piece: bytes


class Logprobs(NamedTuple):
    """How likely one token of an answer was, and the likeliest tokens in falling order."""

    chosen: Candidate
    top: list[Candidate]


class Reply(NamedTuple):
    """A server's HTTP reply to a `passthrough`, or a piece of it. The status may be an error's."""

    status: int
    content_type: str
    data: bytes


class ToolCall(NamedTuple):
    """A call that the model made. `arguments` is a JSON object, as text."""

    id: str
    name: str
    arguments: str


class Piece(NamedTuple):
    """All that arrived since the last read. The text may lag the tokens."""

    token_ids: list[int]
    text: str
    logprobs: Sequence[Logprobs] = ()
    reply: Reply | None = None

    # These are no fields, so that a piece still unpacks into four.

    @property
    def reasoning(self) -> str:
        return ""

    @property
    def tool_calls(self) -> Sequence[ToolCall]:
        return ()


class ParsedPiece(Piece):
    """A piece that has reasoning or calls."""

    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()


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
    logprobs: Sequence[Logprobs] = ()
    reply: Reply | None = None
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()

    @property
    def message(self) -> dict[str, Any]:
        """The answer as one of `messages`, for the next turn."""
        calls = [
            {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for call_id, name, arguments in self.tool_calls
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {k: v for k, v in parts.items() if v}


class BatonError(Exception):
    """A request or a call failed. `retry_after_s` is the scheduler's hint, if it gave one.

    `rate_limits` is set if the request was refused for one of them.
    """

    def __init__(
        self,
        code: grpc.StatusCode,
        message: str,
        retry_after_s: float | None = None,
        rate_limits: RateLimits | None = None,
    ) -> None:
        super().__init__(code, message, retry_after_s)
        self.code = code
        self.message = message
        self.retry_after_s = retry_after_s
        self.rate_limits = rate_limits

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(message: str) -> BatonError:
    return BatonError(grpc.StatusCode.INVALID_ARGUMENT, message)
