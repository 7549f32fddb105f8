"""What a process and the child that checks for it say to each other, as lines of JSON."""

import json
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import IO, Any

from worker_runtime.fast_paths import FastPath
from worker_runtime.models.checkpoint.config import Llama3Scaling, ModelConfig
from worker_runtime.models.checks.case import Case
from worker_runtime.settings import ModelSettings, Phase

# Beside JSON's own, a message can hold only these.
_KINDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (frozenset, FastPath, Phase, ModelSettings, Case, ModelConfig, Llama3Scaling)
}


def send(stream: IO[bytes], *values: object) -> None:
    stream.write(json.dumps(_encoded(values)).encode() + b"\n")
    stream.flush()


def receive(stream: IO[bytes]) -> Any:
    """The values as a list. Raises EOFError if the sender has gone."""
    line = stream.readline()
    if not line.endswith(b"\n"):
        raise EOFError
    return json.loads(line, object_hook=_decoded)


def _encoded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_encoded, value)]
    if isinstance(value, frozenset):
        content = _encoded([*value])
    elif isinstance(value, Enum):
        content = value.value
    elif is_dataclass(value):
        content = {field.name: _encoded(getattr(value, field.name)) for field in fields(value)}
    else:
        return value
    return {"$kind": type(value).__name__, "content": content}


def _decoded(found: dict[str, Any]) -> Any:
    if "$kind" not in found:
        return found
    kind, content = _KINDS[found["$kind"]], found["content"]
    return kind(**content) if isinstance(content, dict) else kind(content)
