"""Makes the reply of Chat Completions from the steps of an answer, whole or as events."""

import time
from typing import Protocol

from baton.adapter.http.client import encode
from baton.adapter.http.sse import Json
from baton.adapter.rendering.parser import ResumedParser
from baton.adapter.rendering.routes import RenderedChat, Step
from baton.v1 import common_pb2

_RANDOM_CALL_ID = "chatcmpl-tool-"  # other ids have a form that the model needs to see again


class ReplyWriter(Protocol):
    content_type: str
    wants_parsed: bool  # its steps must have a `delta`

    async def write(self, step: Step) -> common_pb2.Reply | None:
        """A piece with the tokens that it accounts for, or None while it gathers them."""


class WholeWriter:
    content_type = "application/json"
    wants_parsed = False

    def __init__(self, chat: RenderedChat, name: str, earlier: list[int]) -> None:
        self._chat, self._name, self._answer = chat, name, earlier.copy()

    async def write(self, step: Step) -> common_pb2.Reply:
        self._answer += step.token_ids
        if step.usage is None:
            return common_pb2.Reply(token_ids=step.token_ids)
        response = {
            "request_id": f"chatcmpl-{self._name}",
            "choices": [step.choice | {"token_ids": self._answer}],
            "usage": step.usage,
        }
        reply = await self._chat.derender({"generate_response": response})
        return common_pb2.Reply(token_ids=step.token_ids, data=encode(reply))


class StreamWriter:
    content_type = "text/event-stream; charset=utf-8"

    def __init__(self, chat: RenderedChat, name: str, earlier: list[int]) -> None:
        # The generate route parses for next to nothing, but only from an answer's beginning.
        self.wants_parsed = not earlier
        self._parser = ResumedParser(chat, earlier) if earlier else None
        self._name, self._prompt_tokens, self._written = name, len(chat.prompt), len(earlier)
        self._options = chat.body.get("stream_options") or {}
        self._head = {
            "id": f"chatcmpl-{name}",
            "object": "chat.completion.chunk",
            "created": int(time.time()),
            "model": chat.body["model"],
        }

    async def write(self, step: Step) -> common_pb2.Reply | None:
        parsed = await self._parser.parse(step) if self._parser else step
        if parsed is None:
            return None
        self._written += len(parsed.token_ids)
        data = self._choice_event(parsed.choice)
        if parsed.usage is not None:
            if self._options.get("include_usage"):
                data += self._event({"choices": [], "usage": parsed.usage})
            data += b"data: [DONE]\n\n"
        return common_pb2.Reply(token_ids=parsed.token_ids, data=data)

    def _choice_event(self, choice: Json) -> bytes:
        delta = {name: value for name, value in _without_nulls(choice["delta"]).items() if value}
        if not (delta or choice["finish_reason"]):
            return b""
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = list(map(self._call, calls))
        fields = {name: choice.get(name) for name in ("logprobs", "finish_reason", "stop_reason")}
        event: Json = {"choices": [{"index": 0, "delta": delta} | fields]}
        if self._options.get("include_usage") and self._options.get("continuous_usage_stats"):
            event["usage"] = usage_of(self._prompt_tokens, self._written)
        return self._event(event)

    def _call(self, call: Json) -> Json:
        """A parser may give a call's id twice, and a resumed one would draw another."""
        call = _without_nulls(call)
        if call.get("id", "").startswith(_RANDOM_CALL_ID):
            call["id"] = f"{_RANDOM_CALL_ID}{self._name[:16]}{call['index']}"
        return call

    def _event(self, fields: Json) -> bytes:
        return b"data: %s\n\n" % encode(self._head | fields)


def usage_of(prompt_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }


def _without_nulls(fields: Json) -> Json:
    """The derender route spells out what is unset, and a client may append it to its text."""
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in fields.items()
        if value is not None
    }
