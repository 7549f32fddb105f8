"""Writes a response, whole or as numbered events."""

import json
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from baton.client import Logprobs
from baton.gateway.http.errors import ApiError
from baton.gateway.http.sse import dumps
from baton.gateway.pipeline.api import Outcome, Serializer, SerializerArgs
from baton.gateway.responses.output import Output
from baton.gateway.responses.request import Notes
from baton.gateway.responses.transcript import output_lines
from baton.text.parts import Part

#: Stores a response, with the lines of its input and its output. False: it could not be.
Save = Callable[[bytes, bytes, bytes], Awaitable[bool]]


class ResponseSerializer(Serializer):
    def __init__(self, args: SerializerArgs, save: Save | None = None) -> None:
        self._save = save
        self._notes: Notes = args.notes
        self._output = Output(self._notes.tools, self._notes.wants_summary, self._emit)
        self._fields: dict[str, Any] = {
            "id": args.request_id,
            "object": "response",
            "created_at": int(time.time()),
            "completed_at": None,
            "model": args.model,
            "service_tier": args.service_tier,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            "store": save is not None,
        }
        self._events = 0  # none, in a response that is not streamed
        self._unsent: list[str] = []

    def full_response(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        self._take_whole(outcomes[0])
        echoed: dict[str, Any] = json.loads(self._notes.echoed_json)
        return self._fields | echoed

    def first_event(self, index: int, prompt_tokens: int) -> str:
        self._begin()
        return self._flush()

    def part_events(self, index: int, parts: Sequence[Part], logprobs: Sequence[Logprobs]) -> str:
        self._output.add(parts, logprobs)
        return self._flush()

    def last_event(self, index: int, outcome: Outcome) -> str:
        self._finish(outcome)
        return self._flush()

    async def save(self, outcomes: Sequence[Outcome]) -> None:
        if self._save:
            self._take_whole(outcomes[0])
            lines = (self._notes.input_lines, output_lines(self._output.items))
            self._fields["store"] = await self._save(self._response_json().encode(), *lines)

    def closing_events(self, outcomes: Sequence[Outcome]) -> str:
        self._write_response(self._fields["status"])
        return self._flush()

    def error_event(self, error: ApiError) -> str:
        """The specification has the fields flat, but the openai package and Codex read `error`."""
        self._begin()
        self._output.finish("incomplete")
        fields = error.fields()
        flat = {name: fields[name] for name in ("code", "message", "param")}
        self._write("error", dumps(flat | {"error": fields})[1:-1])
        failure = {"code": _failure_code(error), "message": error.message}
        self._fields |= {"status": "failed", "error": failure, "completed_at": None, "store": False}
        self._write_response("failed")
        return self._flush()

    def _begin(self) -> None:
        if not self._events:
            self._write_response("created")
            self._write_response("in_progress")

    def _take_whole(self, outcome: Outcome) -> None:
        if self._fields["status"] == "in_progress":
            self._output.add(outcome.parts, outcome.logprobs)
            self._finish(outcome)

    def _finish(self, outcome: Outcome) -> None:
        if outcome.finish_reason == "length":
            ending: dict[str, Any] = {"incomplete_details": {"reason": "max_output_tokens"}}
            ending["status"] = "incomplete"
        else:
            ending = {"status": "completed", "completed_at": int(time.time())}
        self._output.finish(ending["status"])
        self._fields |= ending | {"usage": _usage(outcome)}

    def _emit(self, kind: str, fields: dict[str, Any]) -> None:
        if self._events:
            self._write(f"response.{kind}", dumps(fields)[1:-1])

    def _write_response(self, kind: str) -> None:
        self._write(f"response.{kind}", f'"response":{self._response_json()}')

    def _response_json(self) -> str:
        return f"{dumps(self._fields)[:-1]},{self._notes.echoed_json[1:]}"

    def _write(self, kind: str, members: str) -> None:
        data = f'{{"type":"{kind}","sequence_number":{self._events},{members}}}'
        self._unsent.append(f"event: {kind}\ndata: {data}\n\n")
        self._events += 1

    def _flush(self) -> str:
        events, self._unsent = "".join(self._unsent), []
        return events


def _usage(outcome: Outcome) -> dict[str, Any]:
    usage = outcome.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
    }


def _failure_code(error: ApiError) -> str:
    """A failed response has few codes. Codex tries again after any but `invalid_prompt`."""
    if error.status == 429:
        return "rate_limit_exceeded"
    return "invalid_prompt" if error.status < 500 else "server_error"
