"""The routes that `vllm serve --enable-scale-out` has: render, generate and derender."""

import json
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from baton.adapter.dialects.base import CHAT, COMPLETIONS, Dialect
from baton.adapter.http.client import ServerClient
from baton.adapter.http.errors import AuthError, RequestRejected, ServerError
from baton.adapter.http.sse import Json, raise_if_cut_short

log = logging.getLogger(__name__)

GENERATE = "/inference/v1/generate"
_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}


async def can_render(dialect: Dialect) -> bool:
    """Raises ServerError."""
    plain = {"model": dialect.model, "messages": [{"role": "user", "content": "Hi"}]}
    for body in (plain | {"tools": [_TOOL]}, plain):  # it may have no parser for tools
        try:
            chat = await RenderedChat.render(dialect.server, body)
        except (RequestRejected, AuthError):  # without the flag, the routes say 403
            continue
        if chat.has_grammar:
            log.warning("the server holds all tool calls to a grammar, which cannot be resumed")
        return "parse_context" in chat.request and not chat.has_grammar
    return False


class Step(NamedTuple):
    """An event of the generate route."""

    token_ids: list[int]
    choice: Json  # with the parsed `delta`, if that was asked for
    usage: Json | None = None  # only the last has it


class RenderedChat(NamedTuple):
    server: ServerClient
    body: Json  # the chat
    request: Json  # for the generate route
    trace: tuple[str, str]

    @classmethod
    async def render(
        cls, server: ServerClient, body: Json, trace: tuple[str, str] = ("", "")
    ) -> "RenderedChat":
        request = await server.fetch(f"{CHAT}/render", body, server.silence_timeout_s, trace)
        return cls(server, body, json.loads(request), trace)

    @property
    def prompt(self) -> list[int]:
        token_ids: list[int] = self.request["token_ids"]
        return token_ids

    @property
    def has_grammar(self) -> bool:
        return bool(self.request["sampling_params"].get("structured_outputs"))

    async def has_ended(self, answer: list[int]) -> bool:
        """Only the server knows its end tokens. It shows one by leaving it out of the text."""
        if not answer:
            return False
        sampling = self.request["sampling_params"]
        if len(answer) >= sampling["max_tokens"]:
            return True
        choices = [
            {"index": index, "token_ids": answer[-1:], "finish_reason": reason}
            for index, reason in enumerate(("stop", "length"))
        ]
        completion = {"prompt": "Hi", "skip_special_tokens": False}
        completion |= {k: sampling[k] for k in ("ignore_eos", "stop_token_ids") if k in sampling}
        body = {"generate_responses": [{"choices": choices}], "completion_request": completion}
        reply = await self._post(f"{COMPLETIONS}/derender", body)
        return len({choice["text"] for choice in reply["choices"]}) > 1

    async def generate(
        self, answer: list[int], kv_transfer: Json, *, parsed: bool = False
    ) -> AsyncGenerator[Step, None]:
        """Goes on from `answer`. The last step comes after the connection has closed."""
        body = self.request | {
            "token_ids": self.prompt + answer,
            "sampling_params": self._sampling(len(answer)),
            "output_mode": "derender" if parsed else "tokens",
            "stream": True,
            "stream_options": {"include_usage": True},
            "kv_transfer_params": kv_transfer or None,
        }
        last = usage = None
        async with aclosing(self.server.events(GENERATE, body, self.trace)) as events:
            async for event in events:
                usage = event.get("usage")
                for choice in event["choices"]:
                    step = Step(choice.pop("token_ids", None) or [], choice)
                    raise_if_cut_short(choice["finish_reason"])
                    if choice["finish_reason"]:
                        last = step
                    else:
                        yield step
        if last is None or usage is None:
            raise ServerError("the server's stream ended before the answer did")
        yield last._replace(usage=usage)

    async def derender(self, fields: Json) -> Json:
        context = {"chat_request": self.body, "prompt_token_ids": self.prompt}
        return await self._post(f"{CHAT}/derender", context | fields)

    def _sampling(self, written: int) -> Json:
        sampling = dict(self.request["sampling_params"])
        sampling["max_tokens"] -= written
        sampling["min_tokens"] = max(0, sampling.get("min_tokens", 0) - written)
        if written:  # the caller asked for none, and the server's own would start afresh
            sampling.pop("structured_outputs", None)
        return sampling

    async def _post(self, path: str, body: Json) -> Json:
        body = body | {"model": self.body["model"]}
        reply = await self.server.fetch(path, body, self.server.silence_timeout_s, self.trace)
        return dict(json.loads(reply))
