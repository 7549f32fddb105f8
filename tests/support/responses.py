"""Checks replies of the Responses API against the openai package's models."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)


def checked_response(body: dict) -> Response:
    return Response.model_validate(body, strict=True)


def checked_events(stream: str) -> list:
    """Each is valid, named and numbered, and the deltas add up to the last one's output."""
    events = []
    for block in filter(None, stream.split("\n\n")):
        if not block.startswith(":"):
            name, data = block.split("\n")
            events.append(
                _EVENT.validate_python(json.loads(data.removeprefix("data: ")), strict=True)
            )
            assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    output = events[-1].response.output
    assert [e.item for e in events if e.type == "response.output_item.done"] == output
    for index, item in enumerate(output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert {getattr(event, "item_id", None) or event.item.id for event in own} == {item.id}
        assert "".join(getattr(event, "delta", "") for event in own) == text_of(item)
    return events


def text_of(item) -> str:
    if item.type in ("message", "reasoning"):
        return "".join(part.text for part in item.content or item.summary)
    return item.arguments if item.type == "function_call" else item.input


def outline(response: Response) -> list[tuple[str, str]]:
    return [(item.type, text_of(item)) for item in response.output]
