"""vLLM: /v1/completions, with `return_token_ids`."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from prometheus_client.parser import text_string_to_metric_families

from baton.adapter.dialects.base import (
    COMPLETIONS,
    EngineRequest,
    Output,
    ServerInfo,
    TokenDialect,
    logprobs_of,
)
from baton.adapter.http.errors import AuthError, RequestRejected, ServerBusy
from baton.adapter.http.sse import Json
from baton.v1 import common_pb2

_MAX_NUM_SEQS = 256  # it reports no limit, and this is the lower of its defaults for a GPU


class Vllm(TokenDialect):
    name = owner = "vllm"

    async def server_info(self) -> ServerInfo:
        return ServerInfo(
            context_tokens=self.card.get("max_model_len"),
            max_sequences=_MAX_NUM_SEQS,
            kv_tokens=await self._kv_tokens(),
            tokenizer=self.card.get("root"),
        )

    async def generate(self, ask: EngineRequest) -> AsyncGenerator[Output, None]:
        events = self.server.events(COMPLETIONS, self.body(ask), ask.trace_context)
        async with aclosing(events):
            async for event in events:
                for choice in event["choices"]:
                    yield _output(choice, ask.logprobs)

    def body(self, request: EngineRequest) -> Json:
        sampling = request.sampling
        body = request.sampling_params() | {
            "model": self.model,
            "prompt": list(request.token_ids),
            "max_tokens": request.max_tokens,
            "stream": True,
            "return_token_ids": True,
            "seed": 2**63 - 1 if sampling.seed == -1 else sampling.seed,  # -1 would mean none
        }
        if request.logprobs is not None:
            body |= {"logprobs": request.logprobs, "return_tokens_as_token_ids": True}
        return body | ({"kv_transfer_params": request.kv_transfer} if request.kv_transfer else {})

    async def _kv_tokens(self) -> int | None:
        """Summed over its data-parallel engines."""
        try:
            text = (await self.server.fetch("/metrics")).decode()
        except (RequestRejected, AuthError):  # a proxy may keep it to itself
            return None
        lines = [line for line in text.splitlines() if line.startswith("vllm:cache_config_info")]
        families = text_string_to_metric_families("\n".join(lines))
        return sum(_capacity(s.labels) for family in families for s in family.samples) or None


def _capacity(labels: dict[str, str]) -> int:
    tokens, blocks, block_tokens = (
        int(labels[name]) if labels.get(name, "").isdecimal() else 0
        for name in ("kv_cache_size_tokens", "num_gpu_blocks", "block_size")
    )
    return tokens or blocks * block_tokens


def _output(choice: Json, count: int | None) -> Output:
    finish = choice.get("finish_reason")
    if finish == "abort":
        raise ServerBusy("the server aborted the request")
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
