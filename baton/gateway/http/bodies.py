"""Reads a body on the loop if that is quick, and otherwise in another process."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from baton.gateway.http.fields import Json
from baton.gateway.http.json_body import parse
from baton.gateway.http.parser_process import ParserProcess
from baton.text.lanes import BYTES_PER_TOKEN, Lanes, Share

T = TypeVar("T")

# A body within both takes the loop milliseconds. A long chat has many bytes, but few values.
MAX_INLINE_BYTES = 2**20
MAX_INLINE_VALUES = 16_384

_LANE_BYTES = 4 * 2**20  # bodies up to this do not wait behind larger ones


class BodyParser:
    def __init__(self) -> None:
        self._lanes = Lanes([_LANE_BYTES // BYTES_PER_TOKEN])
        self._processes = [ParserProcess(), ParserProcess()]  # one for each lane

    async def read(self, pieces: Sequence[bytes], reader: Callable[[Json], T], share: Share) -> T:
        tokens = sum(map(len, pieces)) // BYTES_PER_TOKEN
        process = self._processes[self._lanes.lane_of(tokens)]
        return await self._lanes.run(partial(process.read, pieces, reader), share, tokens)

    def close(self) -> None:
        for process in self._processes:
            process.close()


class Body:
    """Its methods raise ApiError if it is no JSON object."""

    def __init__(self, pieces: Sequence[bytes], parser: BodyParser) -> None:
        self._pieces = pieces
        self._parser = parser
        self._json: Json | None = None
        if _is_small(pieces):
            self._json, self._pieces = parse(b"".join(pieces)), ()

    def expect_history(self, history: bytes) -> None:
        """Its readers will parse this JSON too, so it has a say in where they run."""
        if self._json is not None and not _is_small([history]):
            self._json, self._pieces = None, [json.dumps(self._json).encode()]

    async def read(self, reader: Callable[[Json], T], share: Share) -> T:
        """What the reader makes of it. See `ParserProcess.read` for what a reader may be."""
        if self._json is not None:
            return reader(self._json)
        return await self._parser.read(self._pieces, reader, share)


def _is_small(pieces: Sequence[bytes]) -> bool:
    if (size_bytes := sum(map(len, pieces))) > MAX_INLINE_BYTES:
        return False
    # Marks inside strings count too, which errs on the safe side.
    marks = (piece.count(mark) for piece in pieces for mark in b",[{")
    return size_bytes <= MAX_INLINE_VALUES or sum(marks) <= MAX_INLINE_VALUES
