"""Reads the body that creates a batch. A big body is read in another process, so this is pure."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.http.fields import Json
from baton.gateway.http.nodes import Node
from baton.gateway.http.scheduling import read_scheduling_options

MAX_WINDOW_S = 7 * 86_400
MIN_OUTPUT_LIFETIME_S, MAX_OUTPUT_LIFETIME_S = 3600, 30 * 86_400

_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_FIELDS = (
    *("input_file_id", "endpoint", "completion_window", "metadata", "output_expires_after"),
    *("priority", "service_tier"),
)


class NewBatch(NamedTuple):
    input_file_id: str
    endpoint: str
    completion_window: str
    window_s: int
    labels: dict[str, str] | None
    output_lifetime_s: int | None
    priority: int | None  # None: it names none


def read_new_batch(
    endpoints: Collection[str],
    headers: Mapping[str, str],
    tiers: Mapping[str, int | None],
    given: Json,
) -> NewBatch:
    """Raises ApiError."""
    if (name := next((name for name in given if name not in _FIELDS), None)) is not None:
        message = f"{shortened(name)!r} is not a field of a batch, which has {', '.join(_FIELDS)}"
        raise ApiError(400, "unknown_parameter", message, param=shortened(name))
    body = Node(given)
    window = body.text("completion_window", "24h")
    return NewBatch(
        input_file_id=body.text("input_file_id")[:100],
        endpoint=body.one_of("endpoint", endpoints),
        completion_window=window,
        window_s=_window_s(window),
        labels=dict(fields.metadata(given)) if body.has("metadata") else None,
        output_lifetime_s=_output_lifetime_s(body),
        priority=read_scheduling_options(given, headers, tiers)["priority"],
    )


def _window_s(window: str) -> int:
    found = re.fullmatch("([1-9][0-9]{0,6})([smhd])", window)
    if not found or (window_s := int(found[1]) * _UNITS_S[found[2]]) > MAX_WINDOW_S:
        raise invalid("completion_window", "must be a time of up to 7d, such as 24h, 30m or 2d")
    return window_s


def _output_lifetime_s(body: Node) -> int | None:
    if not body.has("output_expires_after"):
        return None
    expiry = body.child("output_expires_after")
    expiry.one_of("anchor", ["created_at"], "created_at")
    seconds = expiry.get("seconds")
    if type(seconds) is not int or not MIN_OUTPUT_LIFETIME_S <= seconds <= MAX_OUTPUT_LIFETIME_S:
        span = f"from {MIN_OUTPUT_LIFETIME_S:,} to {MAX_OUTPUT_LIFETIME_S:,}"
        raise invalid(expiry.path_of("seconds"), f"must be a whole number {span}")
    return seconds
