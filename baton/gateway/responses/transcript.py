"""A conversation as it is stored: one item a line, as JSON that begins with the item's id."""

import json
import secrets
from collections.abc import Iterable, Sequence

from baton.gateway.http.errors import invalid
from baton.gateway.http.fields import Json
from baton.gateway.http.paging import PageRequest, list_object
from baton.gateway.http.sse import dumps

_ID_PREFIXES = {
    "message": "msg",
    "reasoning": "rs",
    "function_call": "fc",
    "function_call_output": "fco",
    "custom_tool_call": "ctc",
    "custom_tool_call_output": "ctco",
}
_ID_START = len('{"id":')


def read_items(lines: bytes) -> list[Json]:
    return [json.loads(line) for line in lines.splitlines()]


def input_lines(given: str | Sequence[Json] | None, earlier: Iterable[Json]) -> bytes:
    """For an `input` that has been found valid. Each item gets an id of its own, to page by."""
    taken = {item["id"] for item in earlier}
    lines = []
    for item in [{"role": "user", "content": given}] if isinstance(given, str) else given or ():
        kind, item_id = item.get("type") or "message", item.get("id")
        if not (item_id and isinstance(item_id, str)) or item_id in taken:
            item_id = f"{_ID_PREFIXES.get(kind, 'item')}_{secrets.token_hex(12)}"
        taken.add(item_id)
        whole = {"status": "completed", **item, "type": kind}
        lines.append(_line(item_id, _with_parts(whole) if kind == "message" else whole))
    return b"".join(lines)


def output_lines(items: Iterable[Json]) -> bytes:
    return b"".join(_line(item["id"], _without_logprobs(item)) for item in items)


def page_of(lines: bytes, request: PageRequest) -> bytes:
    """A list object. No item is parsed, since one may be an image of many megabytes."""
    items = lines.splitlines()[:: -1 if request.newest_first else 1]
    start = 0
    if request.after:
        head = f'{{"id":{dumps(request.after)},'.encode()
        start = next((i + 1 for i, line in enumerate(items) if line.startswith(head)), 0)
        if not start:
            raise invalid("after", "must be the id of one of this response's input items")
    page = items[start : start + request.limit]
    ends = [{"id": _id_of(line)} for line in (*page[:1], *page[-1:])]
    outline = list_object(ends, start + request.limit < len(items))
    del outline["data"]
    return b'%b,"data":[%b]}' % (dumps(outline)[:-1].encode(), b",".join(page))


def _line(item_id: str, item: Json) -> bytes:
    return f"{dumps({'id': item_id} | {k: v for k, v in item.items() if k != 'id'})}\n".encode()


def _id_of(line: bytes) -> str:
    return str(json.JSONDecoder().raw_decode(line.decode(), _ID_START)[0])


def _with_parts(message: Json) -> Json:
    if not isinstance(text := message["content"], str):
        return message
    part = {"type": "input_text", "text": text}
    if message["role"] == "assistant":
        return {**message, "content": [{**part, "type": "output_text", "annotations": []}]}
    return {**message, "content": [part]}


def _without_logprobs(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return {**item, "content": [{**part, "logprobs": []} for part in item["content"]]}
