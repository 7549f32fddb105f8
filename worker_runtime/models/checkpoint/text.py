"""What the scheduler needs from a checkpoint to turn text into tokens and to end an answer."""

from collections.abc import Mapping
from typing import Any

import tokenizers

from baton.v1 import worker_pb2
from worker_runtime.backend import LoadError
from worker_runtime.models.checkpoint.files import Checkpoint, first_line


def eos_token_ids(*configs: Mapping[str, Any]) -> tuple[int, ...]:
    """Every end token that any of the configs names. Chat models often list more in one."""
    found: list[int] = []
    for config in configs:
        named = config.get("eos_token_id")
        ids = named if isinstance(named, list) else [] if named is None else [named]
        if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
            raise LoadError(f"eos_token_id must be a token id or a list of them, not {named!r}")
        found += ids
    return tuple(dict.fromkeys(found))


def read_tokenizer(checkpoint: Checkpoint) -> worker_pb2.Tokenizer | None:
    tokenizer_json = checkpoint.text("tokenizer.json")
    if tokenizer_json is None:
        return None
    try:
        tokenizers.Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"tokenizer.json is not a tokenizer: {first_line(error)}") from error
    config = checkpoint.json("tokenizer_config.json")
    return worker_pb2.Tokenizer(
        tokenizer_json=tokenizer_json,
        chat_template=checkpoint.text("chat_template.jinja") or _chat_template(config),
        special_tokens=_special_tokens(checkpoint.json("special_tokens_map.json"))
        | _special_tokens(config),
    )


def _chat_template(config: Mapping[str, Any]) -> str:
    template = config.get("chat_template")
    if isinstance(template, list):  # several, by name
        defaults = (t for t in template if isinstance(t, dict) and t.get("name") == "default")
        template = next(defaults, {}).get("template")
    return template if isinstance(template, str) else ""


def _special_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    tokens = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: text for name, text in tokens.items() if isinstance(text, str)}
