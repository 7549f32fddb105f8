"""Reads an answer as its parts, whoever turns its tokens into text and parses that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from baton.client import AsyncStream, Logprobs, Piece, Usage
from baton.client.pipe import pipe
from baton.text.detokenizer import Detokenizer
from baton.text.parts import OutputParser, Part, Reasoning
from baton.v1.scheduler_pb2 import ToolCall


class Chunk(NamedTuple):
    """What is new in an answer."""

    parts: Sequence[Part]
    logprobs: Sequence[Logprobs] = ()


class Outcome(NamedTuple):
    """A whole answer."""

    parts: Sequence[Part]  # in order, with neighbours of one kind joined
    finish_reason: str  # "stop", "length" or "tool_calls"
    usage: Usage
    stop: str | None = None  # the stop string that ended it, if that is known
    reasoning_tokens: int = 0
    logprobs: Sequence[Logprobs] = ()


class AnswerStream(ABC):
    """Its methods raise BatonError and ApiError."""

    def __init__(self, stream: AsyncStream, prompt_tokens: int) -> None:
        """`prompt_tokens` is an estimate, unless the gateway tokenized the prompt."""
        self.accepted = stream.accepted
        self.prompt_tokens = prompt_tokens
        self._stream = stream
        self._parts: list[Part] = []

    @abstractmethod
    async def read(self) -> Chunk | None:
        """None: the answer is complete."""

    async def result(self) -> Outcome:
        """Reads to the end."""
        while await self.read():
            pass
        answer, parts = await self._stream.result(), joined(self._parts)
        reason = finish_reason(answer.finish_reason, parts)
        reasoning_tokens = self._count_reasoning(parts, answer.usage.output_tokens)
        return Outcome(parts, reason, answer.usage, self._stop(), reasoning_tokens, answer.logprobs)

    def _stop(self) -> str | None:
        return None

    def _count_reasoning(self, parts: Sequence[Part], output_tokens: int) -> int:
        """With no tokens to go by, it has its share of the characters."""
        thought = sum(len(part.text) for part in parts if isinstance(part, Reasoning))
        return thought and round(output_tokens * thought / sum(map(_count_chars, parts)))


class SchedulerStream(AnswerStream):
    """The scheduler does the text work."""

    async def read(self) -> Chunk | None:
        if (piece := await self._stream.read()) is None:
            return None
        parts: list[Part] = [Reasoning(piece.reasoning)] if piece.reasoning else []
        if piece.text:
            parts.append(piece.text)
        parts += (
            ToolCall(id=c.id, name=c.name, arguments_json=c.arguments) for c in piece.tool_calls
        )
        self._parts += parts
        return Chunk(parts, piece.logprobs)


class DetokenizedStream(AnswerStream):
    """It comes as token ids, and is ended here at a stop string. All of it is text."""

    def __init__(self, stream: AsyncStream, prompt_tokens: int, detokenizer: Detokenizer) -> None:
        super().__init__(stream, prompt_tokens)
        self._detokenizer = detokenizer
        self._tokens = 0
        self._is_flushed = False

    async def read(self) -> Chunk | None:
        if (piece := await self._stream.read()) is not None:
            before = self._tokens
            return Chunk(self._take(piece), piece.logprobs[: self._tokens - before])
        if self._is_flushed:
            return None
        self._is_flushed = True
        self._parts += (parts := self._flush())
        return Chunk(parts)

    async def pipe_parts(self, sink: Callable[[Sequence[Part]], bool]) -> None:
        """Like `baton.client.pipe`, for new parts."""
        await pipe(self._stream, lambda piece: not (parts := self._take(piece)) or sink(parts))

    async def pipe_text(self, sink: Callable[[str], bool]) -> None:
        """The same with less work, but not for a ParsedStream."""
        keep, decode = self._parts.append, self._decode

        def deliver(piece: Piece) -> bool:
            if not (text := decode(piece.token_ids)):
                return True
            keep(text)
            return sink(text)

        await pipe(self._stream, deliver)

    def _take(self, piece: Piece) -> list[Part]:
        self._parts += (parts := self._parse(piece.token_ids))
        return parts

    def _parse(self, token_ids: Sequence[int]) -> list[Part]:
        return [text] if (text := self._decode(token_ids)) else []

    def _flush(self) -> list[Part]:
        return [text] if (text := self._detokenizer.flush()) else []

    def _stop(self) -> str | None:
        return self._detokenizer.stop_string

    def _decode(self, token_ids: Sequence[int]) -> str:
        detokenizer = self._detokenizer
        text, count = ("", 0) if detokenizer.stopped else detokenizer.push_many(token_ids)
        self._tokens += count
        # At a stop token the scheduler ends the answer itself, and need not be told.
        if detokenizer.stopped and (
            count < len(token_ids) or not detokenizer.stop_ids.issuperset(token_ids[-1:])
        ):
            self._stream.finish(self._tokens)
        return text


class ParsedStream(DetokenizedStream):
    """Its text may hold reasoning and tool calls."""

    def __init__(
        self,
        stream: AsyncStream,
        prompt_tokens: int,
        detokenizer: Detokenizer,
        parser: OutputParser,
    ) -> None:
        super().__init__(stream, prompt_tokens, detokenizer)
        self._parser = parser
        self._may_reason = True  # reasoning comes first
        self._reasoning_tokens = 0

    def _parse(self, token_ids: Sequence[int]) -> list[Part]:
        """Reasoning is read a token at a time, so that its count does not depend on the pieces."""
        parts: list[Part] = []
        at = 0
        while at < len(token_ids):
            end = at + 1 if self._may_reason else len(token_ids)
            parts += self._noted(self._parser.push(self._decode(token_ids[at:end])))
            at = end
        return joined(parts)

    def _flush(self) -> list[Part]:
        last = self._parser.push(self._detokenizer.flush()) + self._parser.flush()
        return joined(self._noted(last))

    def _noted(self, parts: list[Part]) -> list[Part]:
        for part in parts:
            if isinstance(part, Reasoning):
                self._reasoning_tokens = self._tokens
            else:
                self._may_reason = False
        return parts

    def _count_reasoning(self, parts: Sequence[Part], output_tokens: int) -> int:
        return min(self._reasoning_tokens, output_tokens)


def joined(parts: Iterable[Part]) -> list[Part]:
    whole: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is ToolCall:
            whole += run
        elif text := "".join(run if kind is str else (part.text for part in run)):  # type: ignore[arg-type,union-attr]
            whole.append(text if kind is str else Reasoning(text))
    return whole


def finish_reason(ending: str, parts: Sequence[Part]) -> str:
    if ending == "length":
        return ending
    return "tool_calls" if any(isinstance(part, ToolCall) for part in parts) else "stop"


def _count_chars(part: Part) -> int:
    if isinstance(part, ToolCall):
        return len(part.name) + len(part.arguments_json)
    return len(part if isinstance(part, str) else part.text)
