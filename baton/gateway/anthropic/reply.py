"""Writes an answer as a message of content blocks, whole or as events."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from baton.client import Logprobs
from baton.gateway.anthropic import signatures
from baton.gateway.anthropic.request import Notes
from baton.gateway.http.sse import dumps, named_event
from baton.gateway.pipeline.api import Outcome, Serializer, SerializerArgs
from baton.text.parts import Part, Reasoning
from baton.v1.scheduler_pb2 import ToolCall

_TIERS = {"default": "standard", "priority": "priority", "flex": "batch"}
_EMPTY_BLOCKS: dict[str, dict[str, Any]] = {
    "text": {"type": "text", "text": "", "citations": None},
    "thinking": {"type": "thinking", "thinking": "", "signature": ""},
}


class MessageSerializer(Serializer):
    def __init__(self, args: SerializerArgs) -> None:
        self._args = args
        self._notes: Notes = args.notes
        self._index = -1  # of the last block that was started
        self._open = ""  # its type, until it is stopped
        self._hidden: list[str] = []  # its reasoning, if that goes in the signature

    def full_response(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        (outcome,) = outcomes
        content = [self._block(part) for part in self._shown(outcome.parts)]
        return self._message(content, self._usage(outcome)) | self._ending(outcome)

    def first_event(self, index: int, prompt_tokens: int) -> str:
        """What was cached is known only at the end, and the last usage replaces this one."""
        usage = _input_usage(prompt_tokens, 0) | {"output_tokens": 0}
        return _event("message_start", message=self._message([], usage))

    def part_events(self, index: int, parts: Sequence[Part], logprobs: Sequence[Logprobs]) -> str:
        return "".join(event for part in self._shown(parts) for event in self._events(part))

    def last_event(self, index: int, outcome: Outcome) -> str:
        delta = _event("message_delta", delta=self._ending(outcome), usage=self._usage(outcome))
        return "".join([*self._stop_block(), delta, _event("message_stop")])

    def keep_alive_event(self) -> str:
        return _event("ping")

    def _shown(self, parts: Sequence[Part]) -> list[Part]:
        return [*map(_sendable, parts)] if self._notes.max_tokens else []

    def _message(self, content: list[dict[str, Any]], usage: dict[str, Any]) -> dict[str, Any]:
        return {
            "id": self._args.request_id,
            "type": "message",
            "role": "assistant",
            "model": self._args.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage | {"service_tier": _TIERS[self._args.service_tier]},
        }

    def _usage(self, outcome: Outcome) -> dict[str, Any]:
        output_tokens = outcome.usage.output_tokens if self._notes.max_tokens else 0
        details = {"thinking_tokens": min(outcome.reasoning_tokens, output_tokens)}
        output = {"output_tokens": output_tokens, "output_tokens_details": details}
        return _input_usage(outcome.usage.prompt_tokens, outcome.usage.cached_tokens) | output

    def _ending(self, outcome: Outcome) -> dict[str, Any]:
        if outcome.finish_reason == "length" or not self._notes.max_tokens:
            was_lowered = outcome.usage.output_tokens < self._notes.max_tokens
            reason = "model_context_window_exceeded" if was_lowered else "max_tokens"
        elif any(isinstance(part, ToolCall) for part in self._shown(outcome.parts)):
            reason = "tool_use"
        else:
            reason = "end_turn" if outcome.stop is None else "stop_sequence"
        stop = outcome.stop if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _block(self, part: Part) -> dict[str, Any]:
        if isinstance(part, str):
            return _EMPTY_BLOCKS["text"] | {"text": part}
        if isinstance(part, ToolCall):
            return _tool_use(part, json.loads(part.arguments_json))
        if self._notes.hides_thinking:
            return _EMPTY_BLOCKS["thinking"] | {"signature": signatures.carrying(part.text)}
        return _EMPTY_BLOCKS["thinking"] | {"thinking": part.text, "signature": signatures.SHOWN}

    def _events(self, part: Part) -> Iterator[str]:
        if isinstance(part, ToolCall):
            yield from self._start_block(_tool_use(part, {}))
            yield self._delta("input_json_delta", partial_json=part.arguments_json)
            yield from self._stop_block()
            return
        kind = "thinking" if isinstance(part, Reasoning) else "text"
        if self._open != kind:
            yield from self._start_block(_EMPTY_BLOCKS[kind])
        if isinstance(part, str):
            yield self._delta("text_delta", text=part)
        elif self._notes.hides_thinking:
            self._hidden.append(part.text)
        else:
            yield self._delta("thinking_delta", thinking=part.text)

    def _start_block(self, block: dict[str, Any]) -> Iterator[str]:
        yield from self._stop_block()
        self._index, self._open = self._index + 1, block["type"]
        yield _event("content_block_start", index=self._index, content_block=block)

    def _stop_block(self) -> Iterator[str]:
        if self._open == "thinking":
            signature = self._block(Reasoning("".join(self._hidden)))["signature"]
            yield self._delta("signature_delta", signature=signature)
        if self._open:
            yield _event("content_block_stop", index=self._index)
        self._open, self._hidden = "", []

    def _delta(self, kind: str, **fields: str) -> str:
        return _event("content_block_delta", index=self._index, delta={"type": kind, **fields})


def _event(kind: str, **fields: object) -> str:
    return named_event(kind, {"type": kind, **fields})


def _sendable(part: Part) -> Part:
    """A call's input is sent as an object, so one with a number such as 1e999 can only be text."""
    if isinstance(part, ToolCall):
        try:
            dumps(json.loads(part.arguments_json))
        except (ValueError, RecursionError):
            return f'{{"name": {dumps(part.name)}, "arguments": {part.arguments_json}}}'
    return part


def _tool_use(call: ToolCall, arguments: object) -> dict[str, Any]:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _input_usage(prompt_tokens: int, cached_tokens: int) -> dict[str, Any]:
    """The three add up to the prompt. Writing to Baton's cache costs nothing, and is not told."""
    return {
        "input_tokens": prompt_tokens - cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached_tokens,
    }
