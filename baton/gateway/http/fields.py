"""Reads one field of a JSON object, or names it in an error. Null is the same as absent."""

import math
from collections.abc import Mapping
from typing import Any

from baton.gateway.http.errors import invalid
from baton.net.protocol import INT32_MAX

Json = Mapping[str, Any]


def integer(body: Json, name: str, least: int, most: int = INT32_MAX) -> int | None:
    value = body.get(name)
    if type(value) is float and value.is_integer():
        value = int(value)
    if value is None or (type(value) is int and least <= value <= most):
        return value
    raise invalid(name, f"must be a whole number from {least:,} to {most:,}")


def number(body: Json, name: str) -> float | None:
    """Its range is the scheduler's to check."""
    value: float | None = body.get(name)
    if value is None or (type(value) in (int, float) and abs(value) < math.inf):
        return value
    raise invalid(name, "must be a number")


def flag(body: Json, name: str) -> bool:
    value = body.get(name)
    if value is None or isinstance(value, bool):
        return bool(value)
    raise invalid(name, "must be true or false")


def text(body: Json, name: str) -> str:
    value = body.get(name)
    if value is None or isinstance(value, str):
        return value or ""
    raise invalid(name, "must be a string")


def is_list_of(kind: type, value: object) -> bool:
    return isinstance(value, list) and set(map(type, value)) <= {kind}
