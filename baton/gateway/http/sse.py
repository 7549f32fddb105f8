"""Compact JSON, and server-sent events that carry it."""

import json

WAITING = ": waiting\n\n"  # a comment, which clients skip

dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def event(value: object) -> str:
    return f"data: {dumps(value)}\n\n"


def named_event(name: str, value: object) -> str:
    return f"event: {name}\n{event(value)}"
