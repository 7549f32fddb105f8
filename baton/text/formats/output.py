"""How one answer is parsed into text, reasoning and calls."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field

from baton.text.formats.base import Call, ReasoningFormat, ToolFormat, Tools
from baton.text.formats.reader import AnswerReader, Malformed, Reading
from baton.text.parts import OutputParser, Part, Reasoning
from baton.v1.scheduler_pb2 import ToolCall


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputFormat:
    reasoning: ReasoningFormat | None = None
    #: The prompt ends inside the reasoning, so the answer has no opener.
    in_reasoning: bool = False
    calls: ToolFormat | None = None
    #: Those that may be called.
    tools: Tools = field(default_factory=dict)
    #: A call of any other tool is text. Otherwise the caller gets it, and can correct the model.
    only_these: bool = False
    single_call: bool = False
    #: The answer is either calls or a text of the caller's grammar, in which markers mean nothing.
    calls_or_text: bool = False
    #: Tells apart the ids of calls in requests that have the same id.
    prompt_digest: bytes = b""

    @property
    def markers(self) -> tuple[str, ...]:
        calls = (self.calls.opener, *self.calls.markers) if self.calls else ()
        return (*(self.reasoning or ()), *calls)

    def parser(self, request_id: str) -> OutputParser:
        return _Parser(self, request_id)


class _Parser:
    def __init__(self, output: OutputFormat, request_id: str) -> None:
        self._output = output
        self._request_id = request_id
        self._reader = AnswerReader()
        self._parts: list[Part] = []
        self._call_count = 0
        self._after_call = False
        self._steps: Iterator[None] | None = self._read()  # None: all the rest is text

    def push(self, text: str) -> list[Part]:
        if self._steps is None or not text:
            return [text] if text else []
        self._reader.feed(text)
        return self._advance(self._steps)

    def flush(self) -> list[Part]:
        self._reader.end()
        return self._advance(self._steps) if self._steps else []

    def _advance(self, steps: Iterator[None]) -> list[Part]:
        if next(steps, True):
            self._steps = None
            self._add_leftover(self._reader.rest())
        parts, self._parts = self._parts, []
        return parts

    def _read(self) -> Reading[None]:
        output, reader = self._output, self._reader
        if output.reasoning:
            yield from self._read_reasoning(output.reasoning)
        if (calls := output.calls) is None:
            return
        starts = yield from reader.peek(*filter(None, (calls.opener, calls.bare_start)))
        if starts:
            yield from self._read_calls(calls)
        elif output.calls_or_text:
            return
        while (yield from reader.pass_until(calls.opener, self._add_text)):
            yield from self._read_calls(calls)

    def _read_reasoning(self, markers: ReasoningFormat) -> Reading[None]:
        reader = self._reader
        if not ((yield from reader.accept(markers.opener)) or self._output.in_reasoning):
            return
        yield from reader.skip_newlines()
        if (yield from reader.pass_until(markers.closer, self._add_reasoning)):
            yield from reader.accept(markers.closer)
            yield from reader.skip_newlines()
        else:
            self._add_reasoning(reader.rest())
        reader.release()

    def _read_calls(self, calls: ToolFormat) -> Reading[None]:
        reader = self._reader
        try:
            yield from reader.accept(calls.opener)
            for call in calls.read(reader, self._output.tools):
                if call is None:
                    yield
                else:
                    self._add_call(call)
                    reader.release()
        except Malformed:
            self._add_leftover(reader.release())
        reader.release()

    def _add_call(self, call: Call) -> None:
        output = self._output
        if output.only_these and call.name not in output.tools:
            raise Malformed
        key = f"{self._call_count} {self._request_id}".encode() + output.prompt_digest
        try:
            arguments = json.dumps(call.arguments, ensure_ascii=False, allow_nan=False)
            call_id = f"call_{hashlib.sha256(key).hexdigest()[:24]}"
            part = ToolCall(id=call_id, name=call.name, arguments_json=arguments)
        except (ValueError, RecursionError):  # such as NaN, or half a surrogate pair
            raise Malformed from None
        if not (output.single_call and self._call_count):
            self._parts.append(part)
        self._call_count += 1
        self._after_call = True

    def _add_leftover(self, text: str) -> None:
        if not (self._after_call and text.isspace()):
            self._add_text(text)

    def _add_text(self, text: str) -> None:
        if text:
            self._parts.append(text)
            self._after_call = False

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text))
