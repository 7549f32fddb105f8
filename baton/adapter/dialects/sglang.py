"""SGLang: its own /generate."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from baton.adapter.dialects.base import EngineRequest, Output, ServerInfo, TokenDialect, logprobs_of
from baton.adapter.http.errors import AuthError, RequestRejected, from_status
from baton.adapter.http.sse import Json
from baton.v1 import common_pb2


class Sglang(TokenDialect):
    name = owner = "sglang"

    async def server_info(self) -> ServerInfo:
        try:
            info = await self.server.json("/server_info")
        except (RequestRejected, AuthError):  # a proxy may keep it to itself
            return ServerInfo(self.card.get("max_model_len"))
        ranks = info.get("internal_states") or [{}]
        slots = sum(rank.get("effective_max_running_requests_per_dp", 0) for rank in ranks)
        return ServerInfo(
            context_tokens=info.get("max_req_len") or self.card.get("max_model_len"),
            max_sequences=slots or info.get("max_running_requests"),
            kv_tokens=info.get("max_total_num_tokens", 0) * len(ranks) or None,
            tokenizer=info.get("tokenizer_path"),
            variant=f"{info.get('quantization')} {info.get('weight_version')}",
        )

    def adapter_model(self, adapter: str) -> str:
        """It lists an adapter by a bare name, and would answer to that with the base model."""
        return f"{self.model}:{adapter}"

    async def generate(self, ask: EngineRequest) -> AsyncGenerator[Output, None]:
        events, seen = self.server.events("/generate", _body(ask), ask.trace_context), 0
        async with aclosing(events):
            async for event in events:
                meta = event["meta_info"]
                finish = meta.get("finish_reason") or {}
                if finish.get("type") == "abort":
                    message = str(finish.get("message")).encode()
                    raise from_status(finish.get("status_code") or 503, message)
                # An event has the whole answer so far or only its new part, as the server was
                # started. Either way the new tokens are its last.
                new, seen = meta["completion_tokens"] - seen, meta["completion_tokens"]
                token_ids = event.get("output_ids", [])[-new:] if new else []
                if token_ids and len(token_ids) != new:
                    raise ValueError("tokens are missing")
                wanted = ask.logprobs if token_ids else None
                logprobs = () if wanted is None else _logprobs(meta, new, wanted)
                yield Output(token_ids, logprobs, finish.get("type"))


def _body(request: EngineRequest) -> Json:
    sampling = request.sampling
    parameters = request.sampling_params() | {"max_new_tokens": request.max_tokens}
    if sampling.temperature:  # a seed puts the whole batch on a slower sampler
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
