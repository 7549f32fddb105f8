"""Prefill on one vLLM server and decode on another.

The first is asked for one token, and answers with `kv_transfer_params` that say where its KV is.
Those are the ticket. The second gets the whole request with them, and its connector pulls the KV.
"""

import json

from baton.adapter.dialects.base import (
    COMPLETIONS,
    NO_CONTEXT,
    Dialect,
    RequestContext,
    cached_tokens_in,
)
from baton.adapter.dialects.vllm import Vllm
from baton.adapter.http.client import ServerClient, encode
from baton.adapter.http.errors import RequestRejected, ServerError
from baton.adapter.http.sse import Json
from baton.errors import StartupError

FIELD = "kv_transfer_params"
MAX_TICKET_BYTES = 2**20

_NO_KV = b"{}"  # the decode server then computes the prompt itself
_DECODE_FIELDS = ("stream_options", "min_tokens", "max_completion_tokens", "return_token_ids")


async def require_connector(dialect: Dialect, role: str) -> None:
    if not isinstance(dialect, Vllm):
        raise StartupError(f"--role {role} needs vLLM, and this server is {dialect.name}")
    if role == "prefill":
        body = {"model": dialect.model, "prompt": "Hi"}
        if await prefill(dialect.server, COMPLETIONS, body) == _NO_KV:
            raise StartupError(
                "the server hands out no KV; start it with a --kv-transfer-config that names "
                "NixlConnector, or leave out --role"
            )


async def prefill(
    server: ServerClient,
    path: str,
    body: Json,
    timeout_s: float = 0,
    trace: tuple[str, str] = ("", ""),
    context: RequestContext = NO_CONTEXT,
) -> bytes:
    """Returns the ticket."""
    if _has_several_sequences(body):
        return _NO_KV  # the blocks would be freed once the first of them had pulled
    body = {name: value for name, value in body.items() if name not in _DECODE_FIELDS}
    body |= {"max_tokens": 1, "stream": False}
    body[FIELD] = {"do_remote_decode": True, "do_remote_prefill": False}
    try:
        reply = json.loads(await server.fetch(path, body, timeout_s, trace))
    except RequestRejected:
        return _NO_KV  # the client must get the error for its own request, not for this one
    if len(ticket := encode(reply.get(FIELD) or {})) > MAX_TICKET_BYTES:
        raise ServerError(f"the server's {FIELD} are over {MAX_TICKET_BYTES >> 20} MiB")
    context.on_cached(cached_tokens_in(reply))
    return ticket


def _has_several_sequences(body: Json) -> bool:
    prompt = body.get("prompt")
    prompts = isinstance(prompt, list) and len(prompt) > 1 and not isinstance(prompt[0], int)
    return prompts or body.get("n") not in (None, 1) or bool(body.get("use_beam_search"))
