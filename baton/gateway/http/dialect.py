"""How an API takes a key, and how it writes ids and errors."""

from collections.abc import Mapping
from typing import Any

from baton.gateway.http.errors import ApiError
from baton.gateway.http.rate_limits import openai_headers
from baton.gateway.http.scheduling import bearer_key
from baton.gateway.http.sse import event
from baton.v1.scheduler_pb2 import RateLimits


class Dialect:
    """OpenAI's. Another API overrides what differs."""

    def __init__(self, id_prefix: str = "req-") -> None:
        self.id_prefix = id_prefix

    def key(self, headers: Mapping[str, str]) -> str:
        """Empty if there is none."""
        return bearer_key(headers)

    def id_headers(self, request_id: str) -> dict[str, str]:
        return {"X-Request-Id": request_id}

    def rate_limit_headers(self, limits: RateLimits) -> dict[str, str]:
        return openai_headers(limits)

    def status(self, error: ApiError) -> int:
        return error.status

    def error_body(self, error: ApiError, request_id: str, trace_id: str) -> dict[str, Any]:
        return {"error": error.fields() | {"request_id": request_id, "trace_id": trace_id}}

    def error_event(self, body: dict[str, Any]) -> str:
        """For an `error_body`, once a stream has begun."""
        return event(body)
