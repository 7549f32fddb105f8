"""Turns one answer's tokens into its text, and notices when they end it."""

from collections.abc import Sequence

from baton.text.decoders import NOTHING, Decoder
from baton.text.stops import StopFilter


class Detokenizer:
    __slots__ = ("_decoder", "_fast", "_filter", "at_once", "stop_ids", "stopped")

    def __init__(self, decoder: Decoder, stop_ids: frozenset[int], stop: Sequence[str]) -> None:
        self._decoder = decoder
        self._filter = StopFilter(stop) if stop else None
        self.stop_ids = stop_ids
        self.stopped = False
        # Tokens that need no `push` right now, with their texts. None of them can end the answer.
        self._fast = not stop and not any(each in decoder.at_once for each in stop_ids)
        self.at_once = decoder.at_once if self._fast else NOTHING

    @property
    def stop_string(self) -> str | None:
        """The one that ended the answer, if one did."""
        return self._filter.stop_string if self._filter else None

    def push(self, token_id: int) -> str:
        if token_id in self.stop_ids:
            self.stopped = True
            return ""
        text = self._decoder.push(token_id)
        if self._fast:
            self.at_once = self._decoder.at_once
        elif self._filter is not None:
            text = self._filter.push(text)
            self.stopped = self._filter.matched
        return text

    def push_many(self, token_ids: Sequence[int]) -> tuple[str, int]:
        """Their text, and how many of them belong to the answer: fewer if it stops among them."""
        text = ""
        for count, token_id in enumerate(token_ids, 1):
            piece = self.at_once.get(token_id)
            text += self.push(token_id) if piece is None else piece
            if self.stopped:
                return text, count
        return text, len(token_ids)

    def flush(self) -> str:
        """The text that was held back, now that the answer is complete."""
        text = self._decoder.flush()
        return self._filter.push(text) + self._filter.flush() if self._filter else text
