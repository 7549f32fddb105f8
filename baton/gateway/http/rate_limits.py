"""A tenant's rate limits, as the headers that clients pace themselves by."""

import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from baton.v1.scheduler_pb2 import RateLimit, RateLimits


def openai_headers(limits: RateLimits) -> dict[str, str]:
    headers = {}
    for name, limit in _those_set(limits):
        headers[f"x-ratelimit-limit-{name}"] = str(limit.limit)
        headers[f"x-ratelimit-remaining-{name}"] = str(limit.remaining)
        headers[f"x-ratelimit-reset-{name}"] = _go_duration(math.ceil(limit.reset_ms))
    return headers


def anthropic_headers(limits: RateLimits) -> dict[str, str]:
    headers = {}
    for name, limit in _those_set(limits):
        reset = datetime.fromtimestamp(math.ceil(time.time() + limit.reset_ms / 1000), UTC)
        headers[f"anthropic-ratelimit-{name}-limit"] = str(limit.limit)
        headers[f"anthropic-ratelimit-{name}-remaining"] = str(limit.remaining)
        headers[f"anthropic-ratelimit-{name}-reset"] = f"{reset:%Y-%m-%dT%H:%M:%SZ}"
    return headers


def _those_set(limits: RateLimits) -> Iterator[tuple[str, RateLimit]]:
    return ((field.name, limit) for field, limit in limits.ListFields())


def _go_duration(ms: int) -> str:
    """Such as 12ms, 1.5s or 6m0s."""
    if 0 < ms < 1000:
        return f"{ms}ms"
    minutes, rest_ms = divmod(ms, 60_000)
    return (f"{minutes}m" if minutes else "") + f"{rest_ms / 1000:g}s"
