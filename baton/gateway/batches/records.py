"""A batch, its lines and their results, as the other modules pass them around."""

import re
import secrets
import time
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple, TypedDict

BATCH_ID = re.compile("batch_[0-9a-f]{32}")


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


LIVE = (Status.VALIDATING, Status.IN_PROGRESS)
STOPPED = (Status.FINALIZING, Status.CANCELLING)  # its results are fixed, but not yet in files
UNFINISHED = (*LIVE, *STOPPED)


class BatchError(TypedDict):
    """An entry of the API's `errors`."""

    code: str
    message: str
    param: str | None
    line: int | None


@dataclass(frozen=True, kw_only=True, repr=False)  # which would show the token
class Batch:
    """A row of the table `batches`, where the fields are described."""

    id: str
    tenant: str
    token: str
    priority: int
    endpoint: str
    completion_window: str
    labels: dict[str, str] | None
    input_file_id: str
    input_bytes: int = 0
    output_lifetime_s: int | None
    created_s: float
    expires_s: float
    status: str = Status.VALIDATING
    outcome: str | None = None
    errors: list[BatchError] | None = None
    model: str | None = None
    model_unknown_s: float | None = None
    in_progress_s: float | None = None
    stopped_s: float | None = None
    ended_s: float | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    total: int = 0
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    due_s: int = 0
    sweep_s: float | None = None


class Line(NamedTuple):
    number: int  # in the input file
    choices: int  # the requests that it makes of a scheduler
    custom_id: str  # as JSON
    body: bytes


class Usage(NamedTuple):
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0


class Result(NamedTuple):
    number: int
    is_error: bool
    data: bytes  # its line in the output or the error file
    usage: Usage = Usage()


def new_batch_id() -> str:
    """The time comes first, so that ids give a list its order."""
    return f"batch_{time.time_ns() // 1000:014x}{secrets.token_hex(9)}"


def batch_error(
    code: str, message: str, *, param: str | None = None, line: int | None = None
) -> BatchError:
    return {"code": code, "message": message, "param": param, "line": line}
