"""Reads server-sent events."""

import json
from typing import Any

from baton.adapter.http.errors import ServerError, from_status

MAX_EVENT_BYTES = 64 * 2**20

Json = dict[str, Any]


class EventReader:
    """Takes a stream's bytes, cut anywhere, and gives the JSON objects in its events."""

    def __init__(self) -> None:
        self._line = bytearray()
        self._data = bytearray()

    def feed(self, chunk: bytes) -> list[Json]:
        *lines, rest = chunk.split(b"\n")
        events = []
        for end in lines:
            line = (self._line + end).removesuffix(b"\r")
            self._line.clear()
            if line.startswith(b"data:"):
                self._data += line[5:] + b"\n"
            elif not line:
                text = self._data.decode(errors="replace")
                self._data.clear()
                if text.lstrip().startswith("{"):  # and so not [DONE]
                    events.append(json.loads(text))
        self._line += rest
        if len(self._line) + len(self._data) > MAX_EVENT_BYTES:
            raise ServerError(f"the server sent an event of over {MAX_EVENT_BYTES >> 20} MiB")
        return events


def error_in(event: Json) -> ServerError | None:
    """A stream begins with status 200, so a later error comes as an event."""
    if not (error := event.get("error")):
        return None
    code = error.get("code") if isinstance(error, dict) else None
    return from_status(code if isinstance(code, int) else 500, json.dumps(error).encode())
