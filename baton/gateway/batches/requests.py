"""Reads the request on one line of an input file. A long line is read in another process."""

import hashlib
import json
from typing import NamedTuple

from baton.gateway.http.errors import ApiError, invalid, shortened
from baton.gateway.http.fields import Json
from baton.gateway.reading.request import MAX_CHOICES
from baton.net.protocol import MAX_NAME_CHARS, is_name

MAX_CUSTOM_ID_CHARS = 512

_compact = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


class LineRequest(NamedTuple):
    custom_id: str
    model: str
    choices: int
    body: bytes


def read_request(endpoint: str, line: Json) -> LineRequest:
    """Raises ApiError. What is wrong inside the body is found when the line runs."""
    custom_id, body = _required(line, "custom_id"), _required(line, "body")
    if not (isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_CUSTOM_ID_CHARS):
        raise invalid("custom_id", f"must be a string of 1 to {MAX_CUSTOM_ID_CHARS} characters")
    if line.get("method") not in (None, "POST", "post"):
        raise ApiError(400, "invalid_method", "method must be POST", param="method")
    if (url := line.get("url")) not in (None, endpoint):
        message = f"url is {shortened(str(url))!r}, but the batch's endpoint is {endpoint}"
        raise ApiError(400, "mismatched_url", message, param="url")
    if not isinstance(body, dict):
        raise invalid("body", "must be an object")
    model = "" if body.get("model") is None else body["model"]
    if not (isinstance(model, str) and is_name(model)):
        raise invalid("body.model", f"must be up to {MAX_NAME_CHARS} printable characters")
    try:
        data = _compact(body).encode(errors="surrogatepass")
    except RecursionError:
        raise invalid("body", "is nested too deeply") from None
    return LineRequest(custom_id, model, _choices(body), data)


def line_digest(batch_id: str, custom_id: str) -> bytes:
    """It is the same on every gateway and at every try."""
    return hashlib.sha256(f"{batch_id} {custom_id}".encode()).digest()[:16]


def line_seed(batch_id: str, custom_id: str) -> int:
    return int.from_bytes(line_digest(batch_id, custom_id)[:8]) >> 1


def _required(line: Json, name: str) -> object:
    if (value := line.get(name)) is None:
        message = f"{name} is missing; a line has custom_id, method, url and body"
        raise ApiError(400, "missing_required_parameter", message, param=name)
    return value


def _choices(body: Json) -> int:
    n, prompt = body.get("n"), body.get("prompt")
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    prompts = len(prompt) if several and prompt else 1
    return min(prompts * (n if type(n) is int and n > 0 else 1), MAX_CHOICES)
