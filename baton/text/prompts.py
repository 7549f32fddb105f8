"""Prompts and stop strings: their limits, and the way from text to checked token ids.

A gateway and a scheduler both call these, so a request gets the same error from either.
"""

from array import array
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from baton.net.protocol import MAX_NAME_CHARS
from baton.text.cache import TenantCache
from baton.text.chat import ChatError, Message
from baton.text.codec import Codec, TokenizerError, TooManyTokens

MAX_PROMPT_TOKENS = 4_194_304
MAX_PROMPT_CHARS = 33_554_432
MAX_MESSAGES = 65_536
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1_024
MAX_STOP_TOKENS = 1_024

TextPrompt: TypeAlias = str | tuple[Message, ...]


class InvalidField(ValueError):
    """The message names the field and the limit."""


class PromptRejected(InvalidField):
    """The template or the tokenizer said why. That may quote the prompt, so keep it out of logs."""


def tokenize(
    codec: Codec, prompt: TextPrompt, context_tokens: int, vocab_size: int, cache: TenantCache
) -> "array[int]":
    """Slow, so not for the loop. Raises InvalidField."""
    field, most = field_of(prompt), min(context_tokens, MAX_PROMPT_TOKENS)
    try:
        if isinstance(prompt, str):
            token_ids = codec.encode(prompt, most, cache)
        else:
            token_ids = codec.encode_chat(prompt, most, cache)
    except TooManyTokens:
        raise InvalidField(f"{field} has more tokens than the model's context of {most}") from None
    except ChatError as error:
        raise PromptRejected(f"messages cannot be rendered by the chat template: {error}") from None
    except TokenizerError as error:
        raise PromptRejected(f"{field} cannot be tokenized: {error}") from None
    if not token_ids:
        raise InvalidField(f"{field} makes no tokens, and at least 1 is needed")
    check_count(field, len(token_ids), MAX_PROMPT_TOKENS, "tokens")
    check_in_vocabulary(field, token_ids, vocab_size)
    return token_ids


def field_of(prompt: TextPrompt) -> str:
    return "prompt" if isinstance(prompt, str) else "messages"


def count_chars(prompt: TextPrompt) -> int:
    if isinstance(prompt, str):
        return len(prompt)
    return sum(len(role) + len(content) for role, content in prompt)


def check_count(field: str, found: int, most: int, unit: str) -> None:
    if found > most:
        raise InvalidField(f"{field} has {found:,} {unit}, and the limit is {most:,}")


def check_name(field: str, value: str, *, required: bool = False) -> str:
    if required and not value:
        raise InvalidField(f"{field} must not be empty")
    check_count(field, len(value), MAX_NAME_CHARS, "characters")
    if not value.isprintable():
        raise InvalidField(f"{field} must have printable characters only, and no line breaks")
    return value


def check_stops(stops: Sequence[str]) -> None:
    check_count("sampling.stop", len(stops), MAX_STOP_STRINGS, "strings")
    for index, stop in enumerate(stops):
        if not stop:
            raise InvalidField(f"sampling.stop[{index}] must not be empty")
        check_count(f"sampling.stop[{index}]", len(stop), MAX_STOP_CHARS, "characters")


def token_array(field: str, token_ids: Sequence[int], most: int) -> "array[int]":
    """A checked copy, so that a message or a list can be freed."""
    check_count(field, len(token_ids), most, "tokens")
    if not token_ids:
        return array("i")
    values = np.asarray(token_ids, dtype=np.int32)  # many times faster than iterating
    if (lowest := values.min()) < 0:
        raise InvalidField(f"{field} has {lowest}, and a token id cannot be negative")
    return array("i", values.tobytes())[:]  # the copy has no room to grow, so it is 6% smaller


def check_in_vocabulary(field: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if token_ids and (highest := np.asarray(token_ids).max()) >= vocab_size:
        message = f"{field} has {highest}, and the model's token ids are below {vocab_size}"
        raise InvalidField(message)
