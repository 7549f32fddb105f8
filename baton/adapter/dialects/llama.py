"""llama.cpp's llama-server: its own /completion."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from baton.adapter.dialects.base import EngineRequest, Output, ServerInfo, TokenDialect
from baton.adapter.dialects.skipped_tokens import SkippedTokens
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
        props, meta = await self.server.json("/props"), self.card.get("meta") or {}
        context, slots = props["default_generation_settings"]["n_ctx"], props["total_slots"]
        return ServerInfo(
            context_tokens=context,
            max_sequences=slots,
            kv_tokens=context if slots == _DEFAULT_SLOTS else None,
            vocab_size=meta.get("n_vocab"),
            variant=f"{meta.get('n_params')} {meta.get('size')}",
        )

    async def tokenize(self, text: str) -> list[int]:
        return list((await self.server.json("/tokenize", {"content": text}))["tokens"])

    def learn(self, codec: Codec, vocab_size: int) -> None:
        self._skipped = SkippedTokens(codec.piece, vocab_size)

    async def generate(self, ask: EngineRequest) -> AsyncGenerator[Output, None]:
        events, seen = self.server.events("/completion", _body(ask), ask.trace_context), 0
        async with aclosing(events):
            async for event in events:
                if event["stop"]:
                    yield Output([], (), "length" if event["stop_type"] == "limit" else "stop")
                elif token_ids := event.get("tokens"):
                    missing = event["tokens_predicted"] - seen - len(token_ids)
                    seen = event["tokens_predicted"]
                    if missing > 0:
                        text = event["content"].encode()
                        token_ids = self._skipped.restore(text, missing, token_ids[-1])
                    yield Output(token_ids)


def _body(request: EngineRequest) -> Json:
    sampling = request.sampling
    return {
        "prompt": list(request.token_ids),
        "n_predict": request.max_tokens + _EXTRA_TOKENS,
        "stream": True,
        "return_tokens": True,
        "cache_prompt": True,
        "samplers": ["penalties", "temperature", "top_k", "top_p"],
        "temperature": sampling.temperature,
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
