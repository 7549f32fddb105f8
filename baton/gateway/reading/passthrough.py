"""Makes a passthrough: a request that goes as it is to a server that Baton schedules."""

import re
from typing import Any, NamedTuple

from baton.client import RequestOptions
from baton.gateway.http import fields
from baton.gateway.http.errors import ApiError
from baton.gateway.http.fields import Json, is_list_of
from baton.gateway.http.json_body import serialize
from baton.gateway.http.scheduling import BATON_FIELDS
from baton.net.protocol import INT32_MAX

# What an image costs depends on the model, and hardly on the size of its file.
MEDIA_TOKENS = 1024

_BYTES_PER_TOKEN = 4
_MEDIA = ("image_url", "image_embeds", "input_audio", "audio_url", "video_url", "file")
_PROMPT_FIELDS = ("messages", "prompt", "suffix", "tools", "functions", "documents", "input")
_REASONS = {
    "model": "an adapter",
    "messages": "no chat template",
    "prompt": "no tokenizer",
}


class PassedRequest(NamedTuple):
    """The first six are those of the protocol's Passthrough, which would copy a big body."""

    path: str
    body: bytes
    prompt_tokens: int
    whole: bool
    resumable: bool
    reason: str
    max_tokens: int | None
    seed: int | None
    cache_salt: str | None

    def options(self) -> RequestOptions:
        passthrough = self._asdict()
        rest: Any = {name: passthrough.pop(name) for name in ("max_tokens", "seed", "cache_salt")}
        options: RequestOptions = rest
        return options | {"passthrough": passthrough}


def as_passthrough(path: str, body: Json, reason: str, resumable: bool = False) -> PassedRequest:
    """Only the server knows what is valid, so a field that makes no sense counts for nothing."""
    try:
        data = serialize(body, (name for name in body if name not in BATON_FIELDS))
    except (ValueError, RecursionError):
        raise _not_json() from None
    seed = body.get("seed")
    return PassedRequest(
        path=path,
        body=data,
        prompt_tokens=estimate_tokens(body),
        whole=not body.get("stream"),
        resumable=resumable,
        reason=reason,
        max_tokens=_output_tokens(body),
        seed=seed if type(seed) is int and 0 <= seed < 2**63 else None,
        cache_salt=fields.text(body, "cache_salt") or None,
    )


def reason_for(field: str) -> str:
    """It is the same for every request with that field. A caller may make up a field's name."""
    name = re.sub(r"\[\d+\]", "", field)
    is_plain = re.fullmatch(r"[\w.=]+", name, re.ASCII)
    return _REASONS.get(name, name) if is_plain else "an unknown field"


def estimate_tokens(body: Json) -> int:
    try:
        return sum(_tokens(body[name]) for name in _PROMPT_FIELDS if name in body)
    except (ValueError, RecursionError):
        raise _not_json() from None


def _not_json() -> ApiError:
    message = "the body has a number that is not finite, half a character, or too many levels"
    return ApiError(400, "invalid_json", message)


def _tokens(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode()) // _BYTES_PER_TOKEN + 1
    if isinstance(value, dict):
        if value.get("type") in _MEDIA:
            return MEDIA_TOKENS
        return len(value) + sum(map(_tokens, value.values()))
    return sum(map(_tokens, value)) if isinstance(value, list) else 1


def _output_tokens(body: Json) -> int | None:
    """Of all choices together."""
    each = _count(body.get("max_completion_tokens")) or _count(body.get("max_tokens"))
    prompt = body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and not is_list_of(int, prompt) else 1
    return each and min(each * prompts * (_count(body.get("n")) or 1), INT32_MAX)


def _count(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None
