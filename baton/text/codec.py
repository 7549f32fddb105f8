"""One model's tokenizer and chat template, as a worker supplies them."""

import hashlib
import re
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import partial

from tokenizers import Tokenizer, decoders

from baton.text.chat import ChatError, ChatTemplate, Message
from baton.text.decoders import ByteDecoder, ByteTable, Decoder, WindowDecoder, byte_level_table
from baton.v1 import worker_pb2

# Ordinary text has about four characters a token.
_PROBE_CHARS_PER_TOKEN = 8
# Cutting a text changes only its last few tokens.
_PROBE_MARGIN_TOKENS = 256


class TokenizerError(ValueError):
    """A tokenizer cannot be loaded, or cannot encode a text."""


class TooManyTokens(ValueError):
    """The start of a text already has more tokens than the caller can use."""


class Codec:
    """Loading and encoding are slow, and safe to call from any thread."""

    def __init__(self, message: worker_pb2.Tokenizer) -> None:
        """Raises TokenizerError."""
        source = message.tokenizer_json.removeprefix("\ufeff")
        # Equal for codecs that differ in their chat templates at most.
        self.fingerprint = hashlib.sha256(source.encode()).hexdigest()
        self._tokenizer = _load(source) if source else None
        self._table, self.decoder = _decoding(self._tokenizer)
        template = message.chat_template.removeprefix("\ufeff")
        self._template = ChatTemplate(template, message.special_tokens) if template else None

    @property
    def chats(self) -> bool:
        return self._template is not None

    def piece(self, token_id: int) -> bytes:
        """One token's text, as it would follow another. A special token is spelled out."""
        if self._table and (found := self._table.piece(token_id)) is not None:
            return found
        if self._tokenizer is None or (token := self._tokenizer.id_to_token(token_id)) is None:
            return b""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", token):
            return bytes.fromhex(byte[1])
        once, twice = (self._tokenizer.decode([token_id] * n, False) for n in (1, 2))
        return str(twice[len(once) :]).encode()

    def encode(self, text: str, most_tokens: int = sys.maxsize) -> "array[int]":
        """Adds the tokenizer's own special tokens, such as BOS.

        Raises TooManyTokens rather than spend seconds on a text that is far over `most_tokens`.
        One that is only somewhat over is returned, so that the caller can say by how much.
        """
        return self._encode_within(text, most_tokens, add_special_tokens=True)

    def encode_chat(
        self, messages: Sequence[Message], most_tokens: int = sys.maxsize
    ) -> "array[int]":
        """Like `encode`, but special tokens are the template's to write. Raises ChatError."""
        if self._template is None:
            raise ChatError("the model has none; send prompt or prompt_token_ids")
        text = self._template.render(messages)
        return self._encode_within(text, most_tokens, add_special_tokens=False)

    def _encode_within(self, text: str, most_tokens: int, add_special_tokens: bool) -> "array[int]":
        too_many = most_tokens + _PROBE_MARGIN_TOKENS
        probe_chars = too_many * _PROBE_CHARS_PER_TOKEN
        while probe_chars < len(text):
            if len(self._encode(text[:probe_chars], add_special_tokens)) > too_many:
                raise TooManyTokens(f"more than {most_tokens:,} tokens")
            probe_chars *= 4
        return self._encode(text, add_special_tokens)

    def _encode(self, text: str, add_special_tokens: bool) -> "array[int]":
        try:
            if self._tokenizer is None:
                return array("i", memoryview(text.encode()))
            # Only the batch calls release the GIL.
            batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return array("i", batch[0].ids)
        except Exception as error:  # the library has no error type of its own
            raise TokenizerError(str(error)) from None


def _load(source: str) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except Exception as error:
        raise TokenizerError(str(error)) from None
    # Some files keep these from training. They would silently cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _decoding(tokenizer: Tokenizer | None) -> tuple[ByteTable | None, Callable[[], Decoder]]:
    if tokenizer is None:
        table = ByteTable((byte, bytes([byte])) for byte in range(256))
        return table, partial(ByteDecoder, table)
    added = tokenizer.get_added_tokens_decoder()
    special_ids = frozenset(token_id for token_id, token in added.items() if token.special)
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        table = byte_level_table(tokenizer, special_ids)
        return table, partial(ByteDecoder, table)
    return None, partial(WindowDecoder, tokenizer, special_ids)
