"""Reads an answer that comes as token ids as if it came with its text."""

from collections.abc import Callable
from dataclasses import replace

from baton.client import Answer, AsyncStream, Piece
from baton.client.pipe import pipe
from baton.text.detokenizer import Detokenizer


class DetokenizedStream:
    """It reads like the `AsyncStream` inside it, and ends that at a stop string."""

    def __init__(self, stream: AsyncStream, detokenizer: Detokenizer) -> None:
        self.accepted = stream.accepted
        self._stream = stream
        self._detokenizer = detokenizer
        self._texts: list[str] = []
        self._tokens = 0

    async def read(self) -> Piece | None:
        piece = await self._stream.read()
        if piece is None:
            self._texts.append(text := self._detokenizer.flush())
            return Piece([], text) if text else None
        before = self._tokens
        text = self._decode(piece)
        count = self._tokens - before
        return Piece(piece.token_ids[:count], text, piece.logprobs[:count])

    async def pipe_text(self, sink: Callable[[str], bool]) -> None:
        """Like `baton.client.pipe`, for new text."""
        await pipe(self._stream, lambda piece: not (text := self._decode(piece)) or sink(text))

    async def result(self) -> Answer:
        while await self.read():
            pass
        return replace(await self._stream.result(), text="".join(self._texts))

    def _decode(self, piece: Piece) -> str:
        detokenizer, token_ids = self._detokenizer, piece.token_ids
        text, count = ("", 0) if detokenizer.stopped else detokenizer.push_many(token_ids)
        self._tokens += count
        self._texts.append(text)
        # At a stop token the scheduler ends the answer itself, and need not be told.
        if detokenizer.stopped and (
            count < len(token_ids) or not detokenizer.stop_ids.issuperset(token_ids[-1:])
        ):
            self._stream.finish(self._tokens)
        return text


#: An answer with its text, whoever makes that.
TextStream = AsyncStream | DetokenizedStream
