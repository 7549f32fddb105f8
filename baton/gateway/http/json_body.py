"""Parses a body into a JSON object: whole, or each large field only when it is read."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice, pairwise
from typing import Any, NoReturn

import numpy as np

from baton.gateway.http.errors import ApiError
from baton.gateway.http.fields import Json

_LARGE_FIELD_BYTES = 2**16
_MAX_LAZY_FIELDS = 1024
_SCAN_BYTES = 2**20

_DEPTH_CHANGE = np.zeros(256, np.int8)
_DEPTH_CHANGE[list(b"[{")], _DEPTH_CHANGE[list(b"]}")] = 1, -1

_compact = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode


def parse(data: bytes) -> dict[str, Any]:
    try:
        body = json.loads(data)  # which takes UTF-16 and a byte order mark too
    except json.JSONDecodeError as error:
        _refuse(f"is not JSON: {error.msg} at line {error.lineno}, column {error.colno}")
    except UnicodeDecodeError as error:
        _refuse(f"is not UTF-8 at byte {error.start}")
    except (ValueError, RecursionError):
        _refuse("has a number that is too long, or is nested too deeply")
    return body if isinstance(body, dict) else _refuse("must be a JSON object")


def parse_lazily(data: bytes) -> Json:
    """As objects, JSON can take 40 times its size, and a field such as `metadata` is never read.

    Of a large field that nobody reads, only the brackets and the quotes are checked.
    """
    try:
        return _LazyObject(data)
    except (ValueError, RecursionError):
        return parse(data)  # which says what is wrong, if anything is


def serialize(body: Json, names: Iterable[str]) -> bytes:
    """An object of these fields. Large ones are copied as they came. Raises ValueError."""
    large = body.large if isinstance(body, _LazyObject) else {}
    parts: list[bytes | memoryview] = []
    for name in names:
        parts += (
            b",",
            _compact(name).encode(),
            b":",
            large.get(name) or _compact(body[name]).encode(),
        )
    return b"".join([b"{", *parts[1:], b"}"])


class _LazyObject(Mapping[str, Any]):
    def __init__(self, data: bytes) -> None:
        """Raises ValueError unless it is an object in UTF-8, with a usual number of fields."""
        self.large: dict[str, memoryview] = {}
        self._data = data
        self._values: dict[str, Any] = {}
        edges = list(islice(_outer_punctuation(data), 2 * _MAX_LAZY_FIELDS))
        outline = bytes(data[at] for at in edges)
        if outline != b"{:" + b",:" * (len(edges) // 2 - 1) + b"}":
            raise ValueError
        if (data[: edges[0]] + data[edges[-1] + 1 :]).strip(b" \t\r\n"):
            raise ValueError
        parts = [memoryview(data)[start + 1 : end] for start, end in pairwise(edges)]
        for spelled, value in zip(parts[::2], parts[1::2], strict=True):
            if not isinstance(name := _loads(spelled), str):
                raise ValueError
            self.large.pop(name, None)  # of two with one name, the last counts
            if len(value) > _LARGE_FIELD_BYTES:
                self._values[name] = self.large[name] = value
            else:
                self._values[name] = _loads(value)

    def __getitem__(self, name: str) -> Any:
        if isinstance(value := self._values[name], memoryview):
            try:
                value = self._values[name] = _loads(value)
            except (ValueError, RecursionError):
                value = parse(self._data)[name]  # for the error's place in the whole
        return value

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def _loads(data: memoryview) -> Any:
    return json.loads(str(data, "utf-8", "surrogatepass"))


def _outer_punctuation(data: bytes) -> Iterator[int]:
    """Where the outermost brackets are, and the commas and colons directly inside them."""
    codes = np.frombuffer(data.replace(b"\\\\", b"__").replace(b'\\"', b"__"), np.uint8)
    depth, in_string = 0, False
    for start in range(0, len(codes), _SCAN_BYTES):
        chunk = codes[start : start + _SCAN_BYTES]
        quoted = np.logical_xor.accumulate(chunk == ord('"')) ^ in_string
        changes = _DEPTH_CHANGE[chunk] * ~quoted
        depths = np.cumsum(changes, dtype=np.int32) + depth
        separates = ((chunk == ord(",")) | (chunk == ord(":"))) & ~quoted
        outer = ((depths == 1) & (separates | (changes == 1))) | ((depths == 0) & (changes == -1))
        yield from (np.flatnonzero(outer) + start).tolist()
        depth, in_string = int(depths[-1]), bool(quoted[-1])


def _refuse(problem: str) -> NoReturn:
    raise ApiError(400, "invalid_json", f"the body {problem}") from None
