"""vLLM: /v1/completions, with `return_token_ids`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from baton.adapter.dialects.base import (
    COMPLETIONS,
    NO_CONTEXT,
    EngineRequest,
    Output,
    RequestContext,
    ServerInfo,
    TokenDialect,
    cached_tokens_in,
    logprobs_of,
)
from baton.adapter.dialects.event_sources import EventSource, from_config
from baton.adapter.dialects.metrics import ServerLoad, read_kv_tokens, read_load
from baton.adapter.http.client import ServerClient
from baton.adapter.http.errors import AuthError, RequestRejected
from baton.adapter.http.sse import Json, raise_if_cut_short
from baton.adapter.settings import MAX_EVENT_SOURCES
from baton.v1 import common_pb2

_MAX_NUM_SEQS = 256  # it reports no limit, and this is the lower of its defaults for a GPU
_MAX_LOGIT_BIAS_TOKENS = 1024  # only its model runner checks this, by raising in the step


class Vllm(TokenDialect):
    name = owner = "vllm"
    has_cache_salt = needs_usage_option = stores_twice = True

    def __init__(self, server: ServerClient, card: Json, adapters: list[str]) -> None:
        super().__init__(server, card, adapters)
        # Its own limit of 20 s must not come before --health-timeout-s.
        self.engine_health_path = f"/health_generate?timeout_s={server.health_timeout_s + 1:.0f}"

    async def server_info(self) -> ServerInfo:
        return ServerInfo(
            context_tokens=self.card.get("max_model_len"),
            max_sequences=_MAX_NUM_SEQS,
            kv_tokens=read_kv_tokens(await self._metrics()),
            tokenizer=self.card.get("root"),
        )

    async def event_sources(self) -> list[EventSource]:
        by_rank = await self.server.json("/kv_event_sources")
        sources = (from_config(config, self.server.url) for config in by_rank.values())
        return list(filter(None, sources))[:MAX_EVENT_SOURCES]

    async def load(self) -> ServerLoad | None:
        return read_load(await self._metrics())

    async def generate(
        self, ask: EngineRequest, context: RequestContext = NO_CONTEXT
    ) -> AsyncGenerator[Output, None]:
        events = self.server.events(COMPLETIONS, self.body(ask, context), ask.trace_context)
        last = None  # it waits for the usage, which follows at once
        async with aclosing(events):
            async for event in events:
                if event.get("usage"):
                    context.on_cached(cached_tokens_in(event))
                for choice in event["choices"]:
                    if (output := _output(choice, ask.logprobs)).finish:
                        last = output
                    else:
                        yield output
        if last:
            yield last

    def body(self, request: EngineRequest, context: RequestContext = NO_CONTEXT) -> Json:
        sampling = request.sampling
        if len(sampling.logit_bias) > _MAX_LOGIT_BIAS_TOKENS:
            raise RequestRejected(
                f"vLLM takes a logit_bias of at most {_MAX_LOGIT_BIAS_TOKENS} tokens"
            )
        body = request.sampling_params() | {
            "model": self.model,
            "prompt": list(request.token_ids),
            "max_tokens": request.max_tokens,
            "stream": True,
            "stream_options": {"include_usage": True},
            "return_token_ids": True,
            **self.salt_field(context.cache_salt),
        }
        if not context.any_seed:  # a seed puts the whole batch on a slower sampler
            body["seed"] = 2**63 - 1 if sampling.seed == -1 else sampling.seed  # -1 would mean none
        if request.logprobs is not None:
            body |= {"logprobs": request.logprobs, "return_tokens_as_token_ids": True}
        return body | ({"kv_transfer_params": request.kv_transfer} if request.kv_transfer else {})

    async def _metrics(self) -> str:
        try:
            return (await self.server.fetch("/metrics")).decode()
        except (RequestRejected, AuthError):  # a proxy may keep it to itself
            return ""


def _output(choice: Json, count: int | None) -> Output:
    raise_if_cut_short(finish := choice.get("finish_reason"))
    token_ids = choice.get("token_ids") or []
    if count is None or not token_ids:
        return Output(token_ids, (), finish)
    return Output(token_ids, _logprobs(token_ids, choice["logprobs"], count), finish)


def _logprobs(token_ids: list[int], given: Json, count: int) -> list[common_pb2.Logprobs]:
    """Each of its `top_logprobs` has the chosen token as well as the likeliest."""
    tops = [
        [(int(name.removeprefix("token_id:")), value) for name, value in top.items()]
        for top in given["top_logprobs"]
    ]
    rows = zip(token_ids, given["token_logprobs"], tops, strict=True)
    return [logprobs_of(*row, count) for row in rows]
