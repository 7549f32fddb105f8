"""The fields of a trace, the names that they go by, and the error for a trace that is unusable."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from baton.errors import StartupError

REQUIRED = ("timestamp", "input_length", "output_length")

_OTHER_NAMES = {
    "timestamp": (
        "time datetime arrival arrival_time arrived_at timestamp_utc "
        "timestamp_s time_s arrival_s timestamp_ms time_ms arrival_ms"
    ),
    "input_length": "ContextTokens input_tokens prompt_tokens request_tokens num_prefill_tokens",
    "output_length": (
        "GeneratedTokens output_tokens completion_tokens response_tokens num_decode_tokens"
    ),
    "hash_ids": "",
    "max_tokens": "",
    "ignore_eos": "",
    "priority": "",
    "tenant": "",
    "ttft_slo_ms": "",
    "tpot_slo_ms": "",
    "session_id": "conversation_id",
    "ends_session": "",
    "think_ms": "think_time_ms",
}


class TraceError(StartupError):
    """A trace cannot be read. The message is one line that says where and why."""


class Cell(NamedTuple):
    line: int
    name: str  # of its column or key, as the file spells it
    value: object

    def error(self, cause: str) -> TraceError:
        return TraceError(f"line {self.line}: {self.name} is {excerpt(self.value)}, {cause}")


Entry = dict[str, Cell]  # one request's cells that are not empty, by field


def excerpt(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def squeeze(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


# A field's own name comes first and so outranks the others, which extra columns may also have.
_FIELDS = {
    squeeze(name): (field, rank)
    for field, others in _OTHER_NAMES.items()
    for rank, name in enumerate([field, *others.split()])
}


def known_fields(names: Sequence[str]) -> set[str]:
    return {_FIELDS[key][0] for key in map(squeeze, names) if key in _FIELDS}


@functools.lru_cache(maxsize=64)
def locate(names: tuple[str, ...]) -> dict[str, int]:
    """Where each field is among `names`. Raises ValueError if one is missing or there twice."""
    keys = [squeeze(name) for name in names]
    places: dict[str, int] = {}
    for (field, _), place in sorted((_FIELDS[k], i) for i, k in enumerate(keys) if k in _FIELDS):
        if keys.count(keys[place]) > 1:
            raise ValueError(f"{excerpt(names[place])} is there twice; remove one")
        places.setdefault(field, place)
    if missing := [field for field in REQUIRED if field not in places]:
        raise ValueError(
            f"no {missing[0]} among {excerpt(', '.join(names))}; a request needs timestamp, "
            "input_length (or ContextTokens) and output_length (or GeneratedTokens)"
        )
    return places


def make_entry(line: int, names: tuple[str, ...], values: Sequence[object]) -> Entry:
    try:
        places = locate(names)
    except ValueError as error:
        raise TraceError(f"line {line}: {error}") from None
    entry = {}
    for field, place in places.items():
        value = values[place] if place < len(values) else None
        value = value.strip() if isinstance(value, str) else value
        if value is not None and value != "":
            entry[field] = Cell(line, names[place].strip(), value)
        elif field in REQUIRED and (field == "timestamp" or place >= len(values)):
            raise TraceError(f"line {line}: {names[place].strip()} is empty")
    return entry
