"""Logprobs in OpenAI's two formats."""

import codecs
from collections.abc import Sequence
from typing import Any

from baton.client import Candidate, Logprobs

_LEAST = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def chat_logprobs(tokens: Sequence[Logprobs]) -> dict[str, Any]:
    content = [_entry(t.chosen) | {"top_logprobs": [*map(_entry, t.top)]} for t in tokens]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """The older format, for one choice. Offsets count on from one piece to the next."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._chars = 0

    def __call__(self, tokens: Sequence[Logprobs]) -> dict[str, Any]:
        return {
            "tokens": [_name(token.chosen) for token in tokens],
            "token_logprobs": [_finite(token.chosen) for token in tokens],
            "top_logprobs": [{_name(c): _finite(c) for c in (*t.top, t.chosen)} for t in tokens],
            "text_offset": [self._offset(token.chosen) for token in tokens],
        }

    def _offset(self, candidate: Candidate) -> int:
        start = self._chars
        self._chars += len(self._decoder.decode(candidate.piece))
        return start


def _entry(candidate: Candidate) -> dict[str, Any]:
    return {"token": _name(candidate), "logprob": _finite(candidate), "bytes": [*candidate.piece]}


def _name(candidate: Candidate) -> str:
    """Parts of characters are spelt out, or they would all be the same key."""
    try:
        return candidate.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.piece)


def _finite(candidate: Candidate) -> float:
    return candidate.logprob if candidate.logprob > _LEAST else _LEAST
