"""Turns the reply to a line into a line of the output or the error file."""

import json
from typing import NamedTuple

from baton.gateway.batches.records import Result, Status, Usage
from baton.gateway.batches.requests import line_digest
from baton.gateway.http.fields import Json

# Overload, a rate limit or an outage, whether Baton or an attached server says so.
_WAITING_STATUSES = (429, 503, 504)
# A batch's key and model have been good, so it is for the feeder to find that the key is revoked.
_WAITING_CODES = (
    *("answer_lost", "model_not_found", "request_id_in_use"),
    *("invalid_api_key", "permission_denied", "keys_needed"),
)
_MAX_TOKENS = 2**40  # so that no server's word can overflow a sum

_NOT_RUN: dict[str, tuple[str, str]] = {
    Status.EXPIRED: ("batch_expired", "the batch expired before this request was answered"),
    Status.CANCELLED: ("batch_cancelled", "the batch was cancelled before this was answered"),
    Status.FAILED: ("batch_failed", "the batch failed before this request was answered"),
}


class Summary(NamedTuple):
    """What is needed of a reply's body."""

    usage: Usage = Usage()
    error_code: str = ""


class LineId(NamedTuple):
    batch_id: str
    number: int
    custom_id: str  # as JSON


def summarize(body: Json) -> Summary:
    """A big reply is read in another process. An attached server's may have any shape."""
    usage, code = _object(body, "usage"), _object(body, "error").get("code")
    prompt, answer = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    counts = (
        usage.get(f"{prompt}_tokens"),
        _object(usage, f"{prompt}_tokens_details").get("cached_tokens"),
        usage.get(f"{answer}_tokens"),
        _object(usage, f"{answer}_tokens_details").get("reasoning_tokens"),
    )
    tokens = (count if type(count) is int and 0 <= count < _MAX_TOKENS else 0 for count in counts)
    return Summary(Usage(*tokens), code if isinstance(code, str) else "")


def must_wait(status: int, summary: Summary) -> bool:
    """Whether the line failed for no fault of its own, and so is to be sent again."""
    return status in _WAITING_STATUSES or (status >= 400 and summary.error_code in _WAITING_CODES)


def answered(line: LineId, request_id: str, status: int, body: bytes, usage: Usage) -> Result:
    """`body` is a JSON object, in which a line break can only be white space."""
    is_error = status >= 300
    head = f'{_head(line, is_error)},"response":{{"status_code":{status},'
    head += f'"request_id":"{request_id}","body":'
    data = b"".join([head.encode(), body.translate(None, b"\r\n"), b'},"error":null}\n'])
    return Result(line.number, is_error, data, usage)


def not_answered(line: LineId, outcome: str) -> bytes:
    code, message = _NOT_RUN[outcome]
    error = json.dumps({"code": code, "message": message}, separators=(",", ":"))
    return f'{_head(line, True)},"response":null,"error":{error}}}\n'.encode()


def _head(line: LineId, is_error: bool) -> str:
    digest = line_digest(line.batch_id, line.custom_id).hex()
    head = f'{{"id":"batch_req_{digest}","custom_id":{line.custom_id}'
    return f'{head},"line":{line.number}' if is_error else head


def _object(parent: Json, name: str) -> Json:
    value = parent.get(name)
    return value if isinstance(value, dict) else {}
