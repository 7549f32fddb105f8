"""Checks a Passthrough's body, and sets the fields that are the scheduler's to decide."""

import hashlib
import json
import re
from collections.abc import Iterator

from baton.adapter.dialects import Dialect
from baton.adapter.dialects.base import CHAT, COMPLETIONS
from baton.adapter.http.errors import RequestRejected
from baton.adapter.http.sse import Json
from baton.net.pairing import TAG
from baton.net.protocol import EMBEDDINGS_PATH
from baton.v1 import worker_pb2 as pb

# By what the caller would get to choose. The server behind a proxy may be of any kind, so all of
# them hold for every dialect.
_REFUSED_FIELDS = {
    "where the server reads KV from": r"(vllm_xargs\.)?(kv|ec)_transfer_params|bootstrap_.*",
    "which files the server loads; name an adapter in `model`": r"lora_path",
    "among the server's other requests": r"rid|session_params",
    "the request's tenant and priority": r"vllm_xargs\.baton_.*",
}
_REFUSED = {why: re.compile(pattern, re.DOTALL) for why, pattern in _REFUSED_FIELDS.items()}
# These choose when and where it runs. The answer is the same without them.
_DROPPED = {
    "priority", "id_slot", "routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank",
}  # fmt: skip
_MAX_QUOTED_CHARS = 64


def body_of(place: pb.Place, dialect: Dialect) -> tuple[Json, bool]:
    """The body for the server, and whether it differs from the caller's."""
    request = place.passthrough
    if request.path not in (CHAT, COMPLETIONS, EMBEDDINGS_PATH):
        raise RequestRejected(
            f"passthrough.path must be {CHAT}, {COMPLETIONS} or {EMBEDDINGS_PATH}"
        )
    try:
        body = json.loads(request.body)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise RequestRejected("passthrough.body must be a JSON object")
    for name in _fields_set(body):
        for why, pattern in _REFUSED.items():
            if pattern.fullmatch(name):
                quoted = repr(name[:_MAX_QUOTED_CHARS])
                raise RequestRejected(f"the body must not have {quoted}, which chooses {why}")
    decided = {"model": dialect.adapter_model(place.adapter) if place.adapter else dialect.model}
    decided |= dialect.salt_field(_salt(place.cache_salt, body.get("cache_salt")))
    kept = {name: value for name, value in body.items() if name not in _DROPPED}
    changed = any(body.get(name) != value for name, value in decided.items())
    return kept | decided, changed or len(kept) < len(body)


def usage_option(body: Json, dialect: Dialect) -> Json:
    """The field that makes a stream end with its usage, unless it will anyway."""
    options = body.get("stream_options") or {}
    if not (dialect.needs_usage_option and body.get("stream") and isinstance(options, dict)):
        return {}
    if options.get("include_usage"):
        return {}
    # It has no effect without `include_usage`, and must not get one.
    options = {name: value for name, value in options.items() if name != "continuous_usage_stats"}
    return {"stream_options": options | {"include_usage": True}}


def tag_field(body: Json, tag: str) -> Json:
    """The field by which the plug-in knows a request, and each of its choices."""
    extra = body.get("vllm_xargs") or {}
    return {"vllm_xargs": extra | {TAG: tag}} if isinstance(extra, dict) else {}


def _fields_set(body: Json) -> Iterator[str]:
    yield from (name for name, value in body.items() if value not in (None, {}))
    if isinstance(extra := body.get("vllm_xargs"), dict):
        yield from (f"vllm_xargs.{name}" for name in extra)


def _salt(given: str, own: object) -> str:
    """A salt in the body, which the scheduler does not read, divides the caller's cache further."""
    if not own:
        return given
    return hashlib.sha256(json.dumps([given, own]).encode()).hexdigest()
