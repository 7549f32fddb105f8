"""Calls through a gateway whose scheduler is played by the test."""

import asyncio
import json

from grpc import StatusCode

from tests.support.rigs.gateway_rig import CHAT

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds.",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
            "required": ["a", "b"],
            "additionalProperties": False,
        },
    },
}
STRICT_ADD = ADD | {"function": ADD["function"] | {"strict": True}}
SHELL = {"type": "custom", "custom": {"name": "shell"}}


async def exchange(caller, scheduler, body, reply=b"{}", *, path=CHAT, status=200, answer=None):
    """The request that the scheduler gets, and the reply. A list of replies is a stream."""
    call = asyncio.create_task(caller.post(path, body))
    accepting = asyncio.create_task(scheduler.accept())
    await asyncio.wait([call, accepting], return_when=asyncio.FIRST_COMPLETED)
    if not accepting.done():
        accepting.cancel()
        raise AssertionError(call.result().data)
    start = accepting.result()
    if answer:
        answer(start)
    elif start.request.HasField("passthrough"):
        kind = "text/event-stream" if isinstance(reply, list) else "application/json"
        for piece in reply if isinstance(reply, list) else [reply]:
            data = piece if isinstance(piece, bytes) else json.dumps(piece).encode()
            scheduler.reply(start, data, status=status, content_type=kind)
    scheduler.end(start, StatusCode.OK)
    return start.request, await call


async def sent(caller, scheduler, body, path=CHAT):
    request, got = await exchange(caller, scheduler, body, path=path)
    assert got.status == 200, got.data
    return request
