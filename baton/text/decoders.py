"""Incremental detokenizing: the pieces of an answer add up to its whole decoding."""

import re
from codecs import utf_8_decode
from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

from tokenizers import Tokenizer

NOTHING: Mapping[int, str] = {}
_REPLACEMENT = "\ufffd"

# No character takes this many tokens, so a longer run that does not decode is simply invalid.
_MAX_PENDING_TOKENS = 32
# How far back a prompt is searched for text, past special tokens.
_MAX_LOOKBACK_TOKENS = 1024
_CONTINUATION_BYTE = re.compile("<0x[89AB][0-9A-F]>")


class Decoder(Protocol):
    """Decodes one answer. Special and unknown tokens give no text."""

    #: Tokens that need no `push` right now, with their texts. It may change with each push.
    at_once: Mapping[int, str]

    def push(self, token_id: int) -> str:
        """The text that this token completes."""

    def flush(self) -> str:
        """What is left when the answer ends in the middle of a character."""


class ByteTable:
    """The bytes of each token, for tokenizers in which they do not depend on its neighbours."""

    def __init__(self, pieces: Iterable[tuple[int, bytes]]) -> None:
        self.texts: dict[int, str] = {}  # most tokens are whole characters
        self.fragments: dict[int, bytes] = {}
        for token_id, piece in pieces:
            try:
                self.texts[token_id] = piece.decode()
            except UnicodeDecodeError:
                self.fragments[token_id] = piece

    def with_tokens(self, tokens: Mapping[int, str]) -> "ByteTable":
        """With these few too. It shares the large part of this one."""
        table = ByteTable(())
        table.texts = self.texts
        table.fragments = self.fragments | {i: text.encode() for i, text in tokens.items()}
        return table

    def piece(self, token_id: int) -> bytes | None:
        text = self.texts.get(token_id)
        return self.fragments.get(token_id) if text is None else text.encode()


class ByteDecoder:
    __slots__ = ("_fragments", "_pending", "_texts", "at_once")

    def __init__(self, table: ByteTable) -> None:
        self._texts = table.texts
        self._fragments = table.fragments
        self._pending = b""
        self.at_once: Mapping[int, str] = table.texts

    def push(self, token_id: int) -> str:
        text = self._texts.get(token_id)
        data = self._pending + (text.encode() if text else self._fragments.get(token_id, b""))
        text, used = utf_8_decode(data, "replace", False)
        self._pending = data[used:]
        self.at_once = NOTHING if self._pending else self._texts
        return text

    def flush(self) -> str:
        pending, self._pending = self._pending, b""
        return pending.decode(errors="replace")


class WindowDecoder:
    """For any tokenizer: decodes new tokens after the last ones, which settles leading spaces.

    It departs from whole decoding in one case. SentencePiece's byte fallback voids a whole run of
    byte tokens if any of it is invalid, and here the characters that came before have been sent.
    """

    __slots__ = ("_context", "_context_text", "_pending", "_silent", "_tokenizer", "at_once")

    def __init__(
        self, tokenizer: Tokenizer, special_ids: frozenset[int], prompt: Sequence[int]
    ) -> None:
        self._tokenizer = tokenizer
        self._silent = special_ids
        self._context = self._last_character(prompt)
        self._context_text = self._decode(self._context)
        self._pending: list[int] = []
        self.at_once = NOTHING

    def push(self, token_id: int) -> str:
        if token_id in self._silent or self._tokenizer.id_to_token(token_id) is None:
            return ""
        self._pending.append(token_id)
        window = self._decode(self._context + self._pending)
        if window.endswith(_REPLACEMENT) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        return self._advance(window)

    def flush(self) -> str:
        if not self._pending:
            return ""
        return self._advance(self._decode(self._context + self._pending))

    def _decode(self, token_ids: list[int]) -> str:
        text: str = self._tokenizer.decode(token_ids, skip_special_tokens=False)
        return text

    def _last_character(self, prompt: Sequence[int]) -> list[int]:
        """The fewest tokens at the prompt's end that have text and start with a whole character."""
        tail: list[int] = []
        for token_id in reversed(prompt[-_MAX_LOOKBACK_TOKENS:]):
            if token_id not in self._silent and (token := self._tokenizer.id_to_token(token_id)):
                tail.append(token_id)
                if not _CONTINUATION_BYTE.fullmatch(token):
                    break
        return tail[::-1]

    def _advance(self, window: str) -> str:
        before = self._context_text
        self._context, self._pending = self._pending, []
        self._context_text = self._decode(self._context)
        return window[len(before) :] if window.startswith(before) else self._context_text


def byte_level_table(tokenizer: Tokenizer, special_ids: frozenset[int]) -> ByteTable:
    """Undoes the spelling of bytes as visible characters that byte-level vocabularies use."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = [byte for byte in range(256) if byte not in visible]
    byte_of = {chr(byte): byte for byte in visible}
    byte_of |= {chr(256 + index): byte for index, byte in enumerate(hidden)}

    def piece(token: str) -> bytes:
        try:
            return bytes([byte_of[char] for char in token])
        except KeyError:  # an added token, which is spelled as it reads
            return token.encode()

    token_ids = set(tokenizer.get_vocab().values()) - special_ids
    return ByteTable((i, piece(tokenizer.id_to_token(i) or "")) for i in token_ids)
