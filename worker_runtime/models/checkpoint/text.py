"""What the scheduler needs from a checkpoint to turn text into tokens, sample and end an answer."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import tokenizers

from baton.net.protocol import check_sampling_defaults
from baton.v1 import worker_pb2
from baton.v1.common_pb2 import SamplingDefaults
from worker_runtime.backend import LoadError
from worker_runtime.models.checkpoint.files import Checkpoint
from worker_runtime.models.checkpoint.tokenizer import read_tokenizer

log = logging.getLogger(__name__)


class TextConfig(NamedTuple):
    eos_token_ids: tuple[int, ...]
    tokenizer: worker_pb2.Tokenizer | None
    sampling_defaults: SamplingDefaults | None


def read_text_config(checkpoint: Checkpoint | None, config: Mapping[str, Any]) -> TextConfig:
    """`config` is that of config.json. With no checkpoint, tokens are bytes. Raises LoadError."""
    if checkpoint is None:
        return TextConfig(_eos_token_ids(config), worker_pb2.Tokenizer(), None)
    generation, language = checkpoint.json("generation_config.json"), language_config(config)
    tokenizer = read_tokenizer(checkpoint)
    named = {"eos_token_id": _named_eos_token_id(tokenizer, language.get("vocab_size"))}
    eos_token_ids = _eos_token_ids(generation, config, language, named)
    return TextConfig(eos_token_ids, tokenizer, _sampling_defaults(generation))


def language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A multimodal checkpoint keeps that of its language model one level down."""
    inner = config.get("text_config")
    return inner if inner and isinstance(inner, dict) else config


def _eos_token_ids(*configs: Mapping[str, Any]) -> tuple[int, ...]:
    """Every end token that any of the configs names. Chat models often list more in one."""
    found: list[int] = []
    for config in configs:
        named = config.get("eos_token_id")
        ids = named if isinstance(named, list) else [] if named is None else [named]
        if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
            raise LoadError(f"eos_token_id must be a token id or a list of them, not {named!r}")
        found += ids
    return tuple(dict.fromkeys(found))


def _named_eos_token_id(message: worker_pb2.Tokenizer | None, vocab_size: int | None) -> int | None:
    if message is None or "eos_token" not in message.special_tokens:
        return None
    tokenizer = tokenizers.Tokenizer.from_str(message.tokenizer_json)
    token_id: int | None = tokenizer.token_to_id(message.special_tokens["eos_token"])
    # A tokenizer's class may add an end token of its own, which the model cannot write.
    return None if token_id and vocab_size and token_id >= vocab_size else token_id


def _sampling_defaults(generation: Mapping[str, Any]) -> SamplingDefaults | None:
    """As in vLLM, `do_sample` is not read: a checkpoint that omits it does not become greedy."""
    defaults = SamplingDefaults()
    for name in SamplingDefaults.DESCRIPTOR.fields_by_name:
        value = generation.get(name)
        if name == "top_k" and isinstance(value, int | float) and value % 1 == 0:
            value = 0 if value == -1 else int(value)  # either keeps all tokens
        try:
            field = SamplingDefaults(**{name: value})
            check_sampling_defaults(field)
        except (TypeError, ValueError, OverflowError):
            log.warning("ignoring %s in generation_config.json, which cannot be %r", name, value)
        else:
            defaults.MergeFrom(field)
    return defaults if defaults.ListFields() else None
