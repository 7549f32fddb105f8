"""Reads server-sent events."""

import json
import re
from typing import Any

from baton.adapter.http.errors import ServerBusy, ServerError, from_status

MAX_EVENT_BYTES = 64 * 2**20

Json = dict[str, Any]

_EVENT_END = re.compile(rb"\n\r?\n")


class EventReader:
    """Takes a stream's bytes, cut anywhere, and gives its events."""

    def __init__(self) -> None:
        self.rest = bytearray()  # of an event that is not whole yet

    def split(self, chunk: bytes) -> list[bytes]:
        """Each whole event as it was sent."""
        searched, start, events = max(0, len(self.rest) - 2), 0, []
        self.rest += chunk
        while end := _EVENT_END.search(self.rest, max(start, searched)):
            events.append(bytes(self.rest[start : (start := end.end())]))
        del self.rest[:start]
        if len(self.rest) > MAX_EVENT_BYTES:
            raise ServerError(f"the server sent an event of over {MAX_EVENT_BYTES >> 20} MiB")
        return events

    def feed(self, chunk: bytes) -> list[Json]:
        """The JSON objects in the whole events."""
        texts = map(data_of, self.split(chunk))
        return [json.loads(text) for text in texts if text.startswith("{")]


def data_of(event: bytes) -> str:
    lines = (line[5:] for line in event.split(b"\n") if line.startswith(b"data:"))
    return b"\n".join(lines).decode(errors="replace").strip()


def error_in(event: Json) -> ServerError | None:
    """A stream begins with status 200, so a later error comes as an event."""
    if not (error := event.get("error")):
        return None
    code = error.get("code") if isinstance(error, dict) else None
    return from_status(code if isinstance(code, int) else 500, json.dumps(error).encode())


def raise_if_cut_short(finish_reason: object) -> None:
    """vLLM and SGLang answer with status 200 for a request that they gave up."""
    if finish_reason == "abort":
        raise ServerBusy("the server aborted the request")
    if finish_reason == "error":
        raise ServerError("the server ended the answer with an error")
