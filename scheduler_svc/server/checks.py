"""Checks of single fields. Each raises a Refusal that names the field and the limit."""

from array import array
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import numpy as np

from baton.text import prompts
from scheduler_svc.server.errors import Refusal, invalid

P = ParamSpec("P")
T = TypeVar("T")


def refusing(check: Callable[P, T]) -> Callable[P, T]:
    """For the checks that a gateway makes too, which know nothing of a Refusal."""

    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return check(*args, **kwargs)
        except prompts.InvalidField as error:
            quotes = isinstance(error, prompts.PromptRejected)
            raise Refusal(invalid(str(error)).status._replace(quotes_prompt=quotes)) from None

    return checked


name = refusing(prompts.check_name)
count = refusing(prompts.check_count)
chat = refusing(prompts.check_chat)
stops = refusing(prompts.check_stops)
token_array = refusing(prompts.token_array)
in_vocabulary = refusing(prompts.check_in_vocabulary)


def number(field: str, value: float, least: int, most: int) -> None:
    if not least <= value <= most:  # NaN fails too
        raise invalid(f"{field} must be from {least:,} to {most:,}, not {value}")


def unpack(field: str, data: bytes, typecode: str) -> "array[int]":
    values: array[int] = array(typecode)
    if len(data) % values.itemsize:
        raise invalid(f"{field} has {len(data)} bytes, which is no multiple of {values.itemsize}")
    return array(typecode, data)


def packed_in_vocabulary(field: str, token_ids: "array[int]", vocab_size: int) -> None:
    """Read without a sign, a negative id is a high one."""
    values = np.frombuffer(token_ids, np.uint32)
    if token_ids and values[at := values.argmax()] >= vocab_size:
        raise invalid(f"{field} has {token_ids[at]}, and token ids are from 0 to {vocab_size - 1}")
