"""Failures, as OpenAI's clients expect them."""

import math
from typing import Any

from grpc import StatusCode

from baton.client import BatonError

RETRY_AFTER_S = 1.0

_MAX_QUOTED_CHARS = 64
_STATUSES = {
    StatusCode.INVALID_ARGUMENT: (400, "invalid_value"),
    StatusCode.UNAUTHENTICATED: (401, "invalid_api_key"),
    StatusCode.PERMISSION_DENIED: (403, "permission_denied"),
    StatusCode.NOT_FOUND: (404, "model_not_found"),
    StatusCode.ALREADY_EXISTS: (409, "request_id_in_use"),
    StatusCode.RESOURCE_EXHAUSTED: (429, "rate_limit_exceeded"),
    StatusCode.CANCELLED: (499, "cancelled"),  # a 5xx would be sent again
    StatusCode.ABORTED: (502, "answer_lost"),
    StatusCode.FAILED_PRECONDITION: (502, "answer_lost"),  # its token ids mean something else now
    StatusCode.UNAVAILABLE: (503, "unavailable"),
    StatusCode.DEADLINE_EXCEEDED: (504, "timeout"),
}
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """The message may quote the request, so it is for the caller only."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float = RETRY_AFTER_S,
    ) -> None:
        super().__init__(code)
        self.status = status
        self.code = code
        self.message = message
        self.param = param
        self._retry_after_s = retry_after_s

    def __reduce__(self) -> tuple[Any, ...]:
        """It may come from the process that parses big bodies."""
        return ApiError, (self.status, self.code, self.message), vars(self)

    def fields(self) -> dict[str, Any]:
        default = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, default)
        return {"message": self.message, "type": kind, "param": self.param, "code": self.code}

    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        if self.status not in (429, 503):
            return {}
        return {
            "Retry-After": str(math.ceil(self._retry_after_s)),
            "Retry-After-Ms": f"{self._retry_after_s * 1000:.0f}",
        }


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {problem}", param=param)


def shortened(text: str) -> str:
    """For a caller's own words in a message."""
    return text if len(text) <= _MAX_QUOTED_CHARS else text[:_MAX_QUOTED_CHARS] + "..."


def from_baton(error: BatonError) -> ApiError:
    status, code = _STATUSES.get(error.code, (500, "internal_error"))
    message, param = error.message, None
    if status == 401:
        message = "the API key is missing or unknown; send it as `Authorization: Bearer KEY`"
    elif status == 429 and error.retry_after_s is None:  # no wait will make room for it
        status, code = 413, "request_too_large"
    elif status == 400 and "the model's context" in message:
        code = "context_length_exceeded"  # on which clients shorten a chat, or fall back
    elif status == 400 and message.startswith("sampling."):
        message = message.removeprefix("sampling.")
        param = message.split()[0]
    wait_s = error.retry_after_s or RETRY_AFTER_S
    return ApiError(status, code, message, param=param, retry_after_s=wait_s)
