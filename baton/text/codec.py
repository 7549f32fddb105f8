"""One model's tokenizer and chat template, as a worker supplies them."""

import hashlib
import re
import sys
from array import array
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer, decoders

from baton.text.cache import TenantCache
from baton.text.chat import ChatError, Message
from baton.text.chat_format import ChatFormat
from baton.text.decoders import ByteDecoder, ByteTable, Decoder, WindowDecoder, byte_level_table
from baton.text.formats.output import OutputFormat
from baton.text.formats.registry import UnknownFormat
from baton.text.segments import Segmenter, special_affixes
from baton.v1 import worker_pb2

# Ordinary text has about four characters a token.
_PROBE_CHARS_PER_TOKEN = 8
# Cutting a text changes only its last few tokens.
_PROBE_MARGIN_TOKENS = 256

_MAX_DECODINGS = 64  # a model has a few sets of markers, but a front end may name any


class TokenizerError(ValueError):
    """A tokenizer cannot be loaded, or cannot encode a text."""


class TooManyTokens(ValueError):
    """The start of a text already has more tokens than the caller can use."""


class Codec:
    """Loading and encoding are slow, and safe to call from any thread."""

    def __init__(self, message: worker_pb2.Tokenizer) -> None:
        """Raises TokenizerError."""
        source = message.tokenizer_json.removeprefix("\ufeff")
        self._tokenizer = _load(source) if source else None
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        self._added = {token_id: token.content for token_id, token in added.items()}
        self._special_ids = frozenset(i for i, token in added.items() if token.special)
        self._table = _byte_table(self._tokenizer, self._special_ids)
        #: Of the vocabulary without its added tokens.
        self.fingerprint = _fingerprint(self._tokenizer)
        self._chat_format = _chat_format(message)
        #: The tokens that a grammar must name by id. llguidance counts any `<...>` among them.
        self.grammar_tokens = {
            token.content: token_id
            for token_id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self._decoding: dict[tuple[str, ...], tuple[ByteTable | None, frozenset[int]]] = {
            (): (self._table, self._special_ids)
        }
        self._affixes = special_affixes(self._tokenizer) if self._tokenizer else None
        written = " ".join(
            [message.chat_template, message.tool_template, *message.special_tokens.values()]
        )
        self._segmenter = Segmenter(self._tokenizer, written) if self._tokenizer else None
        self._cache_key = object()  # not itself, or a cache would keep it in memory

    @property
    def chats(self) -> bool:
        return self._chat_format is not None

    @property
    def takes_tools(self) -> bool:
        """Whether the template has a place for tools, and the format of calls is known."""
        return self._chat_format is not None and self._chat_format.takes_tools

    @property
    def chat_format(self) -> ChatFormat:
        """Raises ChatError."""
        if self._chat_format is None:
            raise ChatError("the model has none; send prompt or prompt_token_ids")
        return self._chat_format

    def same_tokens(self, other: "Codec") -> bool:
        """Whether each id that both know is the same token. They may split text differently."""
        return self.fingerprint == other.fingerprint and all(
            other._added.get(token_id, token) == token for token_id, token in self._added.items()
        )

    def decoder(self, prompt: Sequence[int] = (), output: OutputFormat | None = None) -> Decoder:
        """For one answer, whose text goes on from that of the prompt.

        Special tokens give no text, but for the markers that the parser of `output` must see.
        """
        return self.decoder_showing(output.markers if output else (), prompt)

    def decoder_showing(self, markers: tuple[str, ...], prompt: Sequence[int] = ()) -> Decoder:
        """The same, for those markers."""
        if (decoding := self._decoding.get(markers)) is None:
            shown = {i: text for i in self._special_ids if (text := self._added[i]) in markers}
            table = self._table.with_tokens(shown) if self._table else None
            decoding = (table, self._special_ids.difference(shown))
            if len(self._decoding) < _MAX_DECODINGS:
                self._decoding[markers] = decoding
        table, silent_ids = decoding
        if table:
            return ByteDecoder(table)
        assert self._tokenizer is not None
        return WindowDecoder(self._tokenizer, silent_ids, prompt)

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

    def encode(
        self, text: str, most_tokens: int = sys.maxsize, cache: TenantCache | None = None
    ) -> "array[int]":
        """Adds the tokenizer's own special tokens, such as BOS. A cache never changes the result.

        Raises TooManyTokens rather than spend seconds on a text that is far over `most_tokens`.
        One that is only somewhat over is returned, so that the caller can say by how much.
        """
        return _within(most_tokens, text, lambda part: self._encode(part, True, cache))

    def encode_chat(
        self,
        messages: Sequence[Message],
        most_tokens: int = sys.maxsize,
        cache: TenantCache | None = None,
    ) -> "array[int]":
        """Like `encode`, but special tokens are the template's to write. Raises ChatError."""
        return self.encode_rendered(self.chat_format.template.render(messages), most_tokens, cache)

    def encode_rendered(
        self, text: str, most_tokens: int = sys.maxsize, cache: TenantCache | None = None
    ) -> "array[int]":
        """Of a text that the template has written."""
        return _within(most_tokens, text, lambda part: self._encode(part, False, cache))

    def _encode(
        self, text: str, add_special_tokens: bool, cache: TenantCache | None
    ) -> "array[int]":
        if cache is None or self._segmenter is None or self._affixes is None:
            return self._encode_whole(text, add_special_tokens)
        if len(segments := self._segmenter.split(text)) == 1:
            return self._encode_whole(text, add_special_tokens)
        keys = [(self._cache_key, segment) for segment in segments]
        packed = cache.get_or_make(keys, lambda new: self._encode_whole(new, False).tobytes())
        before, after = self._affixes if add_special_tokens else ([], [])
        return array("i", before) + array("i", b"".join(packed)) + array("i", after)

    def _encode_whole(self, text: str, add_special_tokens: bool) -> "array[int]":
        try:
            if self._tokenizer is None:
                return array("i", memoryview(text.encode()))
            # Only the batch calls release the GIL.
            batch = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
            return array("i", batch[0].ids)
        except Exception as error:  # the library has no error type of its own
            raise TokenizerError(str(error)) from None


def _within(most_tokens: int, text: str, encode: Callable[[str], "array[int]"]) -> "array[int]":
    too_many = most_tokens + _PROBE_MARGIN_TOKENS
    probe_chars = too_many * _PROBE_CHARS_PER_TOKEN
    while probe_chars < len(text):
        if len(encode(text[:probe_chars])) > too_many:
            raise TooManyTokens(f"more than {most_tokens:,} tokens")
        probe_chars *= 4
    return encode(text)


def _load(source: str) -> Tokenizer:
    try:
        tokenizer: Tokenizer = Tokenizer.from_str(source)
    except Exception as error:
        raise TokenizerError(str(error)) from None
    # Some files keep these from training. They would silently cut or pad a prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _chat_format(message: worker_pb2.Tokenizer) -> ChatFormat | None:
    try:
        return ChatFormat(message) if message.chat_template.removeprefix("\ufeff") else None
    except UnknownFormat as error:
        raise TokenizerError(f"{error}; a plug-in must be installed here too") from None


def _byte_table(tokenizer: Tokenizer | None, special_ids: frozenset[int]) -> ByteTable | None:
    if tokenizer is None:
        return ByteTable((byte, bytes([byte])) for byte in range(256))
    if isinstance(tokenizer.decoder, decoders.ByteLevel):
        return byte_level_table(tokenizer, special_ids)
    return None


def _fingerprint(tokenizer: Tokenizer | None) -> str:
    digest = hashlib.sha256()
    if tokenizer is not None:
        for token_id in sorted(tokenizer.get_vocab(with_added_tokens=False).values()):
            digest.update(f"{token_id} {tokenizer.id_to_token(token_id)!r}".encode())
    return digest.hexdigest()
