"""llama.cpp's llama-server: its own /completion."""

import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from urllib.parse import urlencode

from baton.adapter.dialects.base import (
    NO_CONTEXT,
    EngineRequest,
    Output,
    RequestContext,
    ServerInfo,
    TokenDialect,
)
from baton.adapter.dialects.skipped_tokens import SkippedTokens
from baton.adapter.http.errors import RequestRejected, ServerBusy
from baton.adapter.http.sse import Json
from baton.text import Codec

# Unless told otherwise it has this many slots, which share one context. It does not say whether
# they do, so with this many they are taken to.
_DEFAULT_SLOTS = 4
# Asked for beyond the limit, to bring out the tokens that are skipped there.
_EXTRA_TOKENS = 8
_RANDOM_SEED = 2**32 - 1
_SEED_STRIDE = 0x9E3779B1


class Llama(TokenDialect):
    name = "llama.cpp"
    owner = "llamacpp"
    has_logprobs = False  # it has none for the tokens that it skips

    async def server_info(self) -> ServerInfo:
        props, meta = await self._props(), await self._meta()
        context, slots = props["default_generation_settings"]["n_ctx"], props["total_slots"]
        return ServerInfo(
            context_tokens=context,
            max_sequences=slots,
            kv_tokens=context if slots == _DEFAULT_SLOTS else None,
            vocab_size=meta.get("n_vocab"),
            variant=f"{meta.get('n_params')} {meta.get('size')}",
        )

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "content": text}
        return list((await self.server.json("/tokenize", body))["tokens"])

    def learn(self, codec: Codec, vocab_size: int) -> None:
        self._skipped = SkippedTokens(codec.piece, vocab_size)

    async def generate(
        self, ask: EngineRequest, context: RequestContext = NO_CONTEXT
    ) -> AsyncGenerator[Output, None]:
        events = self.server.events("/completion", self._body(ask), ask.trace_context)
        written: list[int] = []
        seen = 0
        async with aclosing(events):
            async for event in events:
                if progress := event.get("prompt_progress"):
                    context.on_cached(progress["cache"])
                elif event["stop"]:
                    if missing := max(0, event["tokens_predicted"] - seen):
                        yield await self._write_unstreamed(ask, written, missing)
                    else:
                        yield Output([], (), _finish(event))
                elif token_ids := event.get("tokens"):
                    missing = event["tokens_predicted"] - seen - len(token_ids)
                    seen = event["tokens_predicted"]
                    if missing > 0:
                        text = event["content"].encode()
                        token_ids = self._skipped.restore(text, missing, token_ids[-1])
                    written += token_ids
                    yield Output(token_ids)

    async def _write_unstreamed(self, ask: EngineRequest, written: list[int], count: int) -> Output:
        """A stream that ends inside a character has neither the ids nor the text of its end."""
        rest = ask._replace(
            token_ids=[*ask.token_ids, *written],
            written=ask.written + len(written),
            max_tokens=ask.max_tokens - len(written),
        )
        body = self._body(rest) | {"stream": False, "n_predict": min(count, rest.max_tokens)}
        timeout_s = self.server.silence_timeout_s
        reply = json.loads(
            await self.server.fetch("/completion", body, timeout_s, ask.trace_context)
        )
        return Output(reply["tokens"], (), _finish(reply))

    async def _props(self) -> Json:
        """Under --models-dir, a router passes each call on by its `model`, and loads that first."""
        path = f"/props?{urlencode({'model': self.model})}"
        try:
            return await self.server.json(path, timeout_s=self.server.silence_timeout_s)
        except RequestRejected:
            if (self.card.get("status") or {}).get("value", "loaded") != "loaded":
                raise ServerBusy(f"it has not loaded {self.model!r}") from None
            raise

    async def _meta(self) -> Json:
        """A router's card has none until the model is loaded."""
        cards = (await self.server.json("/v1/models"))["data"]
        return next((card.get("meta") or {} for card in cards if card["id"] == self.model), {})

    def _body(self, request: EngineRequest) -> Json:
        return {"model": self.model} | _parameters(request)


def _finish(reply: Json) -> str:
    return "length" if reply["stop_type"] == "limit" else "stop"


def _parameters(request: EngineRequest) -> Json:
    sampling = request.sampling
    return {
        "prompt": list(request.token_ids),
        "n_predict": request.max_tokens + _EXTRA_TOKENS,
        "stream": True,
        "return_tokens": True,
        "return_progress": True,  # for the cached tokens, and so that a long prompt is not silent
        "cache_prompt": True,
        "samplers": ["penalties", "temperature", "min_p", "top_k", "top_p"],
        "temperature": sampling.temperature,
        "min_p": sampling.min_p,
        "logit_bias": list(sampling.logit_bias.items()),
        "top_k": sampling.top_k,
        "top_p": request.top_p,
        # Its random numbers start anew with each request, and a resumed answer must not reuse them.
        "seed": (sampling.seed + request.written * _SEED_STRIDE) % _RANDOM_SEED,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repeat_penalty": request.repetition_penalty,
        "repeat_last_n": len(request.token_ids) + request.max_tokens,
        "ignore_eos": sampling.ignore_eos,
    }
