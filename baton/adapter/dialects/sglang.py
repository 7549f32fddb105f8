"""SGLang: its own /generate."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from baton.adapter.dialects.base import (
    NO_CONTEXT,
    EngineRequest,
    Output,
    RequestContext,
    ServerInfo,
    TokenDialect,
    logprobs_of,
)
from baton.adapter.dialects.event_sources import EventSource, from_ranks
from baton.adapter.http.errors import AuthError, RequestRejected, from_status
from baton.adapter.http.sse import Json
from baton.v1 import common_pb2

_PROMPT_MARGIN_TOKENS = 5  # it takes no prompt that ends this near the end of its context


class Sglang(TokenDialect):
    name = owner = "sglang"
    has_cache_salt = needs_usage_option = True
    engine_health_path: str | None = "/health_generate"

    async def find_tasks(self, timeout_s: float) -> None:
        """It does not check that its model writes before it runs a request for tokens."""
        with suppress(RequestRejected, AuthError):
            self.writes = (await self.server.json("/model_info")).get("is_generation", True)
        await super().find_tasks(timeout_s)

    async def server_info(self) -> ServerInfo:
        try:
            info = await self.server.json("/server_info")
        except (RequestRejected, AuthError):  # a proxy may keep it to itself
            context_tokens = self.card.get("max_model_len")
            return ServerInfo(context_tokens and context_tokens - _PROMPT_MARGIN_TOKENS)
        ranks = info.get("internal_states") or [{}]
        slots = sum(rank.get("effective_max_running_requests_per_dp", 0) for rank in ranks)
        return ServerInfo(
            context_tokens=_context_tokens(info) or self.card.get("max_model_len"),
            max_sequences=slots or info.get("max_running_requests"),
            kv_tokens=info.get("max_total_num_tokens", 0) * len(ranks) or None,
            tokenizer=info.get("tokenizer_path"),
            variant=f"{info.get('quantization')} {info.get('weight_version')}",
        )

    async def event_sources(self) -> list[EventSource]:
        """From its flag, since its summary in `kv_events` has no replay endpoint."""
        info = await self.server.json("/server_info")
        config = {"endpoint": "tcp://*:5557"} | json.loads(info.get("kv_events_config") or "{}")
        ranks = (info.get("kv_events") or info).get("dp_size") or 1
        return from_ranks(config, self.server.url, ranks)

    def adapter_model(self, adapter: str) -> str:
        """It lists an adapter by a bare name, and would answer to that with the base model."""
        return f"{self.model}:{adapter}"

    async def generate(
        self, ask: EngineRequest, context: RequestContext = NO_CONTEXT
    ) -> AsyncGenerator[Output, None]:
        body = _body(ask, context.any_seed) | self.salt_field(context.cache_salt)
        events, seen = self.server.events("/generate", body, ask.trace_context), 0
        async with aclosing(events):
            async for event in events:
                meta = event["meta_info"]
                finish = meta.get("finish_reason") or {}
                if finish.get("type") == "abort":
                    message = str(finish.get("message")).encode()
                    raise from_status(finish.get("status_code") or 503, message)
                if not seen:
                    context.on_cached(meta.get("cached_tokens"))
                # An event has the whole answer so far or only its new part, as the server was
                # started. Either way the new tokens are its last.
                new, seen = meta["completion_tokens"] - seen, meta["completion_tokens"]
                token_ids = event.get("output_ids", [])[-new:] if new else []
                if token_ids and len(token_ids) != new:
                    raise ValueError("tokens are missing")
                wanted = ask.logprobs if token_ids else None
                logprobs = () if wanted is None else _logprobs(meta, new, wanted)
                yield Output(token_ids, logprobs, finish.get("type"))


def _context_tokens(info: Json) -> int | None:
    """A sequence must fit beside speculation's drafts, and as a prompt when it resumes late."""
    drafts = 0
    if info.get("speculative_algorithm"):
        topk, steps, verified = (
            info.get(f"speculative_{name}") or 0
            for name in ("eagle_topk", "num_steps", "num_draft_tokens")
        )
        drafts = max(topk * steps, verified)
    margins = {"max_req_len": -drafts, "max_req_input_len": 1}
    return min(
        (info[name] + more for name, more in margins.items() if info.get(name)), default=None
    )


def _body(request: EngineRequest, any_seed: bool) -> Json:
    sampling = request.sampling
    parameters = request.sampling_params() | {"max_new_tokens": request.max_tokens}
    if sampling.temperature and not any_seed:  # a seed puts the whole batch on a slower sampler
        parameters["sampling_seed"] = sampling.seed
    body = {"input_ids": list(request.token_ids), "sampling_params": parameters, "stream": True}
    if request.logprobs is not None:
        body |= {"return_logprob": True, "top_logprobs_num": request.logprobs}
    return body


def _logprobs(meta: Json, new: int, count: int) -> list[common_pb2.Logprobs]:
    tops = meta["output_top_logprobs"][-new:] if count else [[]] * new
    return [
        logprobs_of(token_id, logprob, [(each[1], each[0]) for each in top], count)
        for (logprob, token_id, _), top in zip(
            meta["output_token_logprobs"][-new:], tops, strict=True
        )
    ]
