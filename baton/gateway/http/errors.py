"""Failures, as OpenAI's clients expect them."""

import math
import re
from typing import Any

from grpc import StatusCode

from baton.client import BatonError
from baton.v1.scheduler_pb2 import RateLimits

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
# A prompt that does not fit, in the words of Baton, vLLM, SGLang and llama.cpp.
_TOO_LONG = re.compile(
    r"^the prompt \(\d+ tokens\) .*exceeds |^\w+ has more tokens than the model's context"
    r"|maximum context length|longer than the model's context|exceeds the available context size"
)
_CONTEXT_TOKENS = re.compile(
    r"(?:which is|context of|context length(?: is| of)?|context size) \(?(\d{1,12})"
)
_PROMPT_TOKENS = re.compile(
    r"(?:prompt \(|input \(|request \(|contains )(\d{1,12}) (?:input )?tokens"
)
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
        self.is_from_translation = False  # so it has the names of the caller's own API
        self.rate_limits: RateLimits | None = None  # if it is past one of its tenant's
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
        if self.status == 409:  # which the openai package would send again, with the same id
            return {"X-Should-Retry": "false"}
        return retry_headers(self._retry_after_s) if self.status in (429, 503) else {}


def retry_headers(wait_s: float) -> dict[str, str]:
    return {"Retry-After": str(math.ceil(wait_s)), "Retry-After-Ms": str(math.ceil(wait_s * 1000))}


class ContextExceeded(ApiError):
    """A prompt does not fit. On this, clients shorten a chat or fall back to another model."""

    def __init__(self, cause: str) -> None:
        self.context_tokens = _number(_CONTEXT_TOKENS, cause)
        self.prompt_tokens = _number(_PROMPT_TOKENS, cause)
        # LiteLLM looks for the first phrase, and LangChain for the other two.
        most = f"{self.context_tokens} tokens" if self.context_tokens else "too short"
        message = (
            f"This model's maximum context length is {most}, so the prompt is too long and "
            f"exceeds the context window: {cause}"
        )
        super().__init__(400, "context_length_exceeded", message)


def _number(pattern: re.Pattern[str], text: str) -> int | None:
    found = pattern.search(text)
    return int(found[1]) if found else None


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {problem}", param=param)


def unknown_model(name: str) -> ApiError:
    message = f"model {shortened(name)!r} is unknown; /v1/models lists them"
    return ApiError(404, "model_not_found", message, param="model")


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
    elif status == 400 and _TOO_LONG.search(message):
        return ContextExceeded(message)
    elif status == 400 and message.startswith("sampling."):
        message = message.removeprefix("sampling.")
        param = message.split()[0]
    wait_s = error.retry_after_s or RETRY_AFTER_S
    failure = ApiError(status, code, message, param=param, retry_after_s=wait_s)
    failure.rate_limits = error.rate_limits
    return failure


def from_server(status: int, message: str) -> ApiError:
    """An attached server's refusal of a passthrough."""
    if status == 400 and _TOO_LONG.search(message):
        return ContextExceeded(message)
    return ApiError(status if status >= 400 else 502, "server_reply", message)
