"""Finds the tokens of a message among those of an answer, which has reasoning and calls too."""

from collections import deque
from collections.abc import Sequence
from typing import Any

from baton.client import Logprobs
from baton.gateway.reading.logprobs import chat_logprobs


class TokenCursor:
    """Follows the parts of an answer through the bytes of its tokens."""

    def __init__(self) -> None:
        self._bytes = bytearray()
        self._position = 0
        self._untaken: deque[tuple[int, Logprobs]] = deque()  # each with where it starts

    def extend(self, tokens: Sequence[Logprobs]) -> None:
        for token in tokens:
            self._untaken.append((len(self._bytes), token))
            self._bytes += token.chosen.piece

    def seek(self, text: str) -> None:
        """Passes over the markup before a text."""
        self._position = max(self._position, self._bytes.find(_utf8(text), self._position))
        while len(self._untaken) > 1 and self._untaken[1][0] <= self._position:
            self._untaken.popleft()

    def skip_all(self) -> None:
        self._position = len(self._bytes)
        self._untaken.clear()

    def take(self, text: str) -> list[dict[str, Any]]:
        """The tokens that begin in the next text, in OpenAI's format."""
        if not self._bytes:
            return []
        self._position = min(self._position + len(_utf8(text)), len(self._bytes))
        taken = []
        while self._untaken and self._untaken[0][0] < self._position:
            taken.append(self._untaken.popleft()[1])
        entries: list[dict[str, Any]] = chat_logprobs(taken)["content"]
        return entries


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")
