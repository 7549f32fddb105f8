"""Reads a server's Chat Completions reply back into parts, for an API that the server lacks."""

import json
import secrets
from dataclasses import replace
from typing import Any

from baton.client import AsyncStream, Candidate, Logprobs
from baton.gateway.http.errors import ApiError, from_server
from baton.gateway.http.fields import Json
from baton.gateway.pipeline.relay import checked
from baton.gateway.text.streams import AnswerStream, Chunk, Outcome, finish_reason, joined
from baton.net.protocol import EVENT_STREAM
from baton.text.parts import Part, Reasoning
from baton.v1.scheduler_pb2 import ToolCall

_MAX_ERROR_CHARS = 2000
_NOT_A_CHAT = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


class ServerStream(AnswerStream):
    def __init__(self, stream: AsyncStream, prompt_tokens: int) -> None:
        super().__init__(stream, prompt_tokens)
        self._reply = _ChatReply()
        self._has_begun = self._has_ended = False
        self._line: list[bytes] = []  # the pieces of one that has not ended

    async def read(self) -> Chunk | None:
        if self._has_ended:
            return None
        piece = await self._stream.read()
        reply = piece.reply if piece else None
        if not self._has_begun:
            head, self._has_begun = checked(reply), True
            if head.status >= 300 or not head.content_type.startswith(EVENT_STREAM):
                whole = checked((await self._stream.result()).reply)
                if whole.status >= 300:
                    raise from_server(whole.status, _error_message(whole.data))
                return self._take([whole.data], last=True)
        data = b"\n" if piece is None else reply.data if reply else b""
        return self._take(self._events(data), last=piece is None)

    async def result(self) -> Outcome:
        outcome, reply = await super().result(), self._reply
        return outcome._replace(
            finish_reason=finish_reason(reply.finish_reason, outcome.parts),
            usage=replace(outcome.usage, **reply.usage),
            logprobs=reply.logprobs,
        )

    def _stop(self) -> str | None:
        return self._reply.stop

    def _count_reasoning(self, parts: Any, output_tokens: int) -> int:
        output_tokens = self._reply.usage.get("output_tokens", output_tokens)
        return self._reply.reasoning_tokens or super()._count_reasoning(parts, output_tokens)

    def _events(self, data: bytes) -> list[bytes]:
        """The data of the lines that these bytes end."""
        self._line.append(data)
        if b"\n" not in data:
            return []
        *lines, rest = b"".join(self._line).split(b"\n")
        self._line = [rest]
        values = (line[5:].strip() for line in lines if line.startswith(b"data:"))
        return [value for value in values if value not in (b"", b"[DONE]")]

    def _take(self, events: list[bytes], *, last: bool) -> Chunk:
        reply, before = self._reply, len(self._reply.logprobs)
        try:
            parts = [part for event in events for part in reply.push(event)]
            parts = joined(parts + reply.end_calls() if last else parts)
        except _NOT_A_CHAT:
            raise ApiError(502, "bad_reply", "the model's server sent no chat completion") from None
        if last and reply.finish_reason in ("", "abort", "error"):
            raise ApiError(502, "answer_lost", "the model's server did not finish its answer")
        self._has_ended = last
        self._parts += parts
        return Chunk(parts, reply.logprobs[before:])


class _ChatReply:
    """One choice of a completion, or of its chunks."""

    def __init__(self) -> None:
        self.finish_reason = ""
        self.stop: str | None = None
        self.usage: dict[str, int] = {}
        self.reasoning_tokens = 0
        self.logprobs: list[Logprobs] = []
        self._calls: dict[int, tuple[list[str], list[str], list[str]]] = {}  # id, name, arguments

    def push(self, event: bytes) -> list[Part]:
        body = json.loads(event)
        if body.get("error"):
            status = body["error"].get("code") if isinstance(body["error"], dict) else None
            is_status = isinstance(status, int) and 400 <= status <= 599
            raise from_server(status if is_status else 502, _error_message(event))  # type: ignore[arg-type]
        if body.get("usage"):
            self._note_usage(body["usage"])
        return self._choice(body["choices"][0]) if body.get("choices") else []

    def end_calls(self) -> list[Part]:
        """The pieces of several calls may take turns, so only now is each sure to be whole."""
        calls, self._calls = self._calls, {}
        return [_call(ids[:1], "".join(name), "".join(text)) for ids, name, text in calls.values()]

    def _choice(self, choice: Json) -> list[Part]:
        message = choice.get("delta") or choice.get("message") or {}
        reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        text = message.get("content") or message.get("refusal") or ""
        if not isinstance(text, str):
            raise TypeError
        for at, call in enumerate(message.get("tool_calls") or ()):
            function = call.get("function") or {}
            pieces = self._calls.setdefault(call.get("index") or at, ([], [], []))
            news = (call.get("id"), function.get("name"), function.get("arguments"))
            for kept, new in zip(pieces, news, strict=True):
                kept += [new] if new else []
        entries = (choice.get("logprobs") or {}).get("content") or ()
        self.logprobs += (
            Logprobs(_candidate(each), [*map(_candidate, each.get("top_logprobs") or ())])
            for each in entries
        )
        self.finish_reason = choice.get("finish_reason") or self.finish_reason
        if isinstance(stop := choice.get("stop_reason") or choice.get("matched_stop"), str):
            self.stop = stop
        return [Reasoning(reasoning), text]

    def _note_usage(self, usage: Json) -> None:
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        counts = {
            "prompt_tokens": usage.get("prompt_tokens"),
            "output_tokens": usage.get("completion_tokens"),
            "cached_tokens": cached,
        }
        self.usage = {name: int(count) for name, count in counts.items() if count is not None}
        details = usage.get("completion_tokens_details") or {}
        self.reasoning_tokens = int(details.get("reasoning_tokens") or 0)


def _call(ids: list[str], name: str, arguments: str) -> Part:
    """One that is malformed or cut off is text, as it is when Baton parses."""
    try:
        is_whole = bool(name) and isinstance(json.loads(arguments or "{}"), dict)
    except ValueError:
        is_whole = False
    if not is_whole:
        return f'{{"name": {json.dumps(name)}, "arguments": {arguments}'
    call_id = ids[0] if ids else f"call_{secrets.token_hex(12)}"
    return ToolCall(id=call_id, name=name, arguments_json=arguments or "{}")


def _candidate(entry: Json) -> Candidate:
    piece = bytes(list(entry["bytes"])) if entry.get("bytes") else entry["token"].encode()
    return Candidate(0, float(entry["logprob"]), piece)  # a chat's reply has no token ids


def _error_message(data: bytes) -> str:
    try:
        body = json.loads(data)
        error = body.get("error") or body
        message = error if isinstance(error, str) else str(error["message"])
    except _NOT_A_CHAT:
        message = data.decode(errors="replace")
    return message[:_MAX_ERROR_CHARS]
