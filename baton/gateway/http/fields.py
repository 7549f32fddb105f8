"""Reads one field of a JSON object, or names it in an error. Null is the same as absent."""

import json
import math
from collections.abc import Mapping
from typing import Any

from baton.gateway.http.errors import ApiError, invalid
from baton.net.protocol import INT32_MAX

Json = Mapping[str, Any]

_MAX_METADATA_PAIRS, _MAX_KEY_CHARS, _MAX_VALUE_CHARS = 16, 64, 512

_json_text = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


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


def mapping(body: Json, name: str) -> Json:
    value = body.get(name)
    if value is None or isinstance(value, dict):
        return value or {}
    raise invalid(name, "must be an object")


def metadata(body: Json) -> Json:
    """The labels that a caller may put on a response or a batch."""
    pairs = mapping(body, "metadata")
    if len(pairs) > _MAX_METADATA_PAIRS or not all(
        len(key) <= _MAX_KEY_CHARS and isinstance(value, str) and len(value) <= _MAX_VALUE_CHARS
        for key, value in pairs.items()
    ):
        raise invalid(
            "metadata",
            f"may have {_MAX_METADATA_PAIRS} keys of up to {_MAX_KEY_CHARS} characters, each with "
            f"a string of up to {_MAX_VALUE_CHARS}",
        )
    return pairs


def objects(body: Json, name: str) -> list[Json]:
    value = body.get(name)
    if value is None or is_list_of(dict, value):
        return value or []
    raise invalid(name, "must be a list of objects")


def inside(parent: str, error: ApiError) -> ApiError:
    """An error about a field of `parent`, with the field's whole name."""
    message, param = f"{parent}.{error.message}", f"{parent}.{error.param}"
    return ApiError(error.status, error.code, message, param=param)


def json_text(value: object, name: str) -> str:
    try:
        return _json_text(value)
    except (ValueError, RecursionError):
        raise invalid(name, "has a number that is not finite, or too many levels") from None
