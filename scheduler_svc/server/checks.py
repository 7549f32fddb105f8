"""Checks of single fields. Each raises a Refusal that names the field and the limit."""

from array import array
from collections.abc import Sequence

import numpy as np

from scheduler_svc.server.errors import invalid
from scheduler_svc.server.limits import MAX_NAME_CHARS


def name(field: str, value: str, *, required: bool = False) -> str:
    if required and not value:
        raise invalid(f"{field} must not be empty")
    count(field, len(value), MAX_NAME_CHARS, "characters")
    if not value.isprintable():
        raise invalid(f"{field} must have printable characters only, and no line breaks")
    return value


def count(field: str, found: int, most: int, unit: str) -> None:
    if found > most:
        raise invalid(f"{field} has {found:,} {unit}, and the limit is {most:,}")


def number(field: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:  # NaN fails too
        raise invalid(f"{field} must be from {least:,} to {most:,}, not {value}")


def token_array(field: str, token_ids: Sequence[int], most: int) -> "array[int]":
    """Copies a repeated field, so that its message can be freed."""
    count(field, len(token_ids), most, "tokens")
    if not token_ids:
        return array("i")
    values = np.asarray(token_ids, dtype=np.int32)  # many times faster than iterating
    if (lowest := values.min()) < 0:
        raise invalid(f"{field} has {lowest}, and a token id cannot be negative")
    return array("i", values.tobytes())[:]  # the copy has no room to grow, so it is 6% smaller


def unpack(field: str, data: bytes, typecode: str) -> "array[int]":
    values: array[int] = array(typecode)
    if len(data) % values.itemsize:
        raise invalid(f"{field} has {len(data)} bytes, which is no multiple of {values.itemsize}")
    return array(typecode, data)


def packed_in_vocabulary(field: str, token_ids: "array[int]", vocab_size: int) -> None:
    """Read without a sign, a negative id is a high one."""
    values = np.frombuffer(token_ids, np.uint32)
    if token_ids and values[at := values.argmax()] >= vocab_size:
        raise invalid(f"{field} has {token_ids[at]}, and token ids are from 0 to {vocab_size - 1}")


def in_vocabulary(field: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if token_ids and (highest := np.asarray(token_ids).max()) >= vocab_size:
        raise invalid(f"{field} has {highest}, and the model's token ids are below {vocab_size}")
