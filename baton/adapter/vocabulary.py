"""Finds a tokenizer for a server, and makes sure that it is the server's own."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import aclosing
from typing import NamedTuple

from baton.adapter.dialects import Dialect, EngineRequest, ServerInfo, TokenDialect
from baton.adapter.http.errors import RequestRejected
from baton.config.chat import ChatSettings
from baton.errors import StartupError
from baton.text import Codec
from baton.text.overrides import overridden, read_overrides
from baton.v1 import common_pb2
from baton.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

_SAMPLES = (
    "The quick brown fox doesn't jump over 1234567 lazy dogs.",
    "def area(radius):\n    return 3.14 * radius**2\n",
    "Größe, привет, 你好, 🦜",
)


class Vocabulary(NamedTuple):
    tokenizer: pb.Tokenizer
    size: int
    eos_token_ids: tuple[int, ...]
    sampling_defaults: common_pb2.SamplingDefaults | None = None


# Takes a folder or a hub's name, and raises StartupError. It is called off the loop.
VocabularyLoader = Callable[[str], Vocabulary]


class _NoTokenizer(Exception):
    """Why requests cannot go as token ids."""


def with_overrides(load: VocabularyLoader, settings: ChatSettings) -> VocabularyLoader:
    """Applies --chat-template and the flags for formats to what it loads. Raises SettingError."""
    overrides = read_overrides(settings)

    def load_overridden(source: str) -> Vocabulary:
        vocabulary = load(source)
        return vocabulary._replace(tokenizer=overridden(vocabulary.tokenizer, overrides))

    return load_overridden


async def find_vocabulary(
    dialect: Dialect, info: ServerInfo, given: str | None, load: VocabularyLoader
) -> Vocabulary | None:
    """None: every request goes as a Passthrough. Raises ServerError and StartupError."""
    if given == "none":
        return None
    try:
        if not isinstance(dialect, TokenDialect):
            raise _NoTokenizer("this kind of server is not known to take token ids")
        source, vocabulary = await asyncio.to_thread(_load, dialect, info, given, load)
        codec = await asyncio.to_thread(Codec, vocabulary.tokenizer)
        await _compare(dialect, codec, source, vocabulary)
        vocabulary = vocabulary._replace(size=info.vocab_size or vocabulary.size)
        await asyncio.to_thread(dialect.learn, codec, vocabulary.size)
        await _require_token_ids(dialect, codec)
    except _NoTokenizer as why:
        if given:
            raise StartupError(f"cannot use --tokenizer, as {why}; leave it out") from None
        log.warning("taking pass-through requests only, which cannot be resumed: %s", why)
        return None
    return vocabulary


def _load(
    dialect: Dialect, info: ServerInfo, given: str | None, load: VocabularyLoader
) -> tuple[str, Vocabulary]:
    if given:
        return given, load(given)
    for source in dict.fromkeys(filter(None, (info.tokenizer, dialect.model))):
        try:
            if not source.endswith(".gguf"):
                return source, load(source)
        except StartupError as error:
            log.debug("no tokenizer at %r: %s", source, error)
    raise _NoTokenizer(f"no tokenizer was found for {dialect.model!r}; set --tokenizer")


async def _compare(dialect: TokenDialect, codec: Codec, source: str, ours: Vocabulary) -> None:
    added = set(codec.encode(""))  # such as BOS, which is for the scheduler to add
    end = ours.tokenizer.special_tokens.get("eos_token")
    for text in (*_SAMPLES, *([end] if end else [])):
        try:
            theirs = await dialect.tokenize(text)
        except RequestRejected as error:
            raise _NoTokenizer(f"/tokenize cannot confirm it ({error})") from None
        expected = [token for token in codec.encode(text) if token not in added]
        if [token for token in theirs if token not in added] != expected:
            raise StartupError(
                f"the tokenizer {source!r} is not the server's: for {text!r} it gives {expected}, "
                f"and the server {theirs}; set --tokenizer to the right one, or to none"
            )


async def _require_token_ids(dialect: TokenDialect, codec: Codec) -> None:
    """An older release may ignore the field that asks for them."""
    outputs = dialect.generate(
        EngineRequest(codec.encode("Hi"), 0, 1, common_pb2.Sampling(ignore_eos=True))
    )
    try:
        async with aclosing(outputs):
            async for output in outputs:
                if output.token_ids:
                    return
    except RequestRejected as error:
        raise _NoTokenizer(f"the server takes no token ids ({error})") from None
    raise _NoTokenizer("the server returns no token ids")
