"""Keys, ids and failures, as Anthropic's clients send and expect them."""

from collections.abc import Mapping
from typing import Any

from baton.gateway.http.dialect import Dialect
from baton.gateway.http.errors import ApiError, ContextExceeded
from baton.gateway.http.rate_limits import anthropic_headers
from baton.gateway.http.scheduling import usable_key
from baton.gateway.http.sse import named_event
from baton.v1.scheduler_pb2 import RateLimits

_OVERLOADED = 529
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    _OVERLOADED: "overloaded_error",
}


class AnthropicDialect(Dialect):
    def key(self, headers: Mapping[str, str]) -> str:
        """A bearer token wins: Claude Code may send a key of Anthropic's beside it."""
        return super().key(headers) or usable_key(headers.get("X-Api-Key", ""))

    def id_headers(self, request_id: str) -> dict[str, str]:
        return super().id_headers(request_id) | {"Request-Id": request_id}

    def rate_limit_headers(self, limits: RateLimits) -> dict[str, str]:
        return super().rate_limit_headers(limits) | anthropic_headers(limits)

    def status(self, error: ApiError) -> int:
        return _OVERLOADED if error.status == 503 else error.status

    def error_body(self, error: ApiError, request_id: str, trace_id: str) -> dict[str, Any]:
        default = "invalid_request_error" if error.status < 500 else "api_error"
        kind = _TYPES.get(self.status(error), default)
        fields: dict[str, Any] = {"type": kind, "message": _message(error)}
        if error.param == "thread":  # on this, the tool runner sends whole conversations instead
            fields["details"] = {"error_code": "thread_unsupported_request"}
        return {"type": "error", "error": fields, "request_id": request_id, "trace_id": trace_id}

    def error_event(self, body: dict[str, Any]) -> str:
        return named_event("error", body)


def _message(error: ApiError) -> str:
    if error.status == 401:
        return "the API key is missing or unknown; send it as `x-api-key: KEY`, or a bearer token"
    if not isinstance(error, ContextExceeded):
        return error.message
    # On these words Claude Code compacts the conversation, by as much as the figures call for.
    prompt, context = error.prompt_tokens, error.context_tokens
    if prompt and context and prompt >= context:
        return f"prompt is too long: {prompt} tokens > {context - 1} maximum"
    return f"prompt is too long: {error.message}"
