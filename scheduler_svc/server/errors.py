"""How a request or a call ends."""

from typing import NamedTuple

from grpc import StatusCode

from baton.v1 import scheduler_pb2


class Status(NamedTuple):
    code: StatusCode
    message: str = ""
    finish_reason: scheduler_pb2.FinishReason.ValueType = scheduler_pb2.FINISH_REASON_UNSPECIFIED
    retry_after_ms: float = 0.0
    quotes_prompt: bool = False  # so the message is for the client only
    rate_limits: scheduler_pb2.RateLimits | None = None  # if it is refused for one


STOP = Status(StatusCode.OK, finish_reason=scheduler_pb2.FINISH_REASON_STOP)
LENGTH = Status(StatusCode.OK, finish_reason=scheduler_pb2.FINISH_REASON_LENGTH)
CANCELLED = Status(StatusCode.CANCELLED, "the request was cancelled")
TIMED_OUT = Status(StatusCode.DEADLINE_EXCEEDED, "the request's deadline passed")
STOPPING = Status(StatusCode.UNAVAILABLE, "the scheduler is stopping; resume on another")

RETRY_AFTER_MS = 1000.0


class Refusal(Exception):
    def __init__(self, status: Status) -> None:
        super().__init__(status.code.name)
        self.status = status


def refusal(code: StatusCode, message: str) -> Refusal:
    return Refusal(Status(code, message))


def invalid(message: str) -> Refusal:
    return refusal(StatusCode.INVALID_ARGUMENT, message)


def overloaded(message: str) -> Status:
    return Status(StatusCode.RESOURCE_EXHAUSTED, message, retry_after_ms=RETRY_AFTER_MS)
