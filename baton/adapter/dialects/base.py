"""What the adapter needs to know of a kind of server."""

import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import NamedTuple

from baton.adapter.dialects.event_sources import EventSource
from baton.adapter.dialects.metrics import ServerLoad
from baton.adapter.http.client import ServerClient
from baton.adapter.http.errors import AuthError, RequestRejected, ServerBusy, ServerError
from baton.adapter.http.sse import Json
from baton.net.protocol import EMBEDDINGS_PATH
from baton.text import Codec
from baton.v1 import common_pb2

log = logging.getLogger(__name__)

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class ServerInfo(NamedTuple):
    """What a server reports of its limits and its model."""

    context_tokens: int | None = None
    max_sequences: int | None = None
    kv_tokens: int | None = None
    vocab_size: int | None = None
    tokenizer: str | None = None  # where it loaded its own from
    variant: str = ""  # tells builds of one model apart, such as quantizations


class EngineRequest(NamedTuple):
    """A sequence to continue."""

    token_ids: Sequence[int]
    written: int  # how many of those are the answer so far
    max_tokens: int  # new ones
    sampling: common_pb2.Sampling
    traceparent: str = ""
    kv_transfer: Json | None = None
    tracestate: str = ""

    @property
    def trace_context(self) -> tuple[str, str]:
        return self.traceparent, self.tracestate

    @property
    def logprobs(self) -> int | None:
        return self.sampling.logprobs if self.sampling.HasField("logprobs") else None

    @property
    def top_p(self) -> float:
        return self.sampling.top_p or 1.0

    @property
    def repetition_penalty(self) -> float:
        return self.sampling.repetition_penalty or 1.0

    def sampling_params(self) -> Json:
        """The fields that vLLM and SGLang spell alike."""
        bias = {str(token_id): value for token_id, value in self.sampling.logit_bias.items()}
        return ({"logit_bias": bias} if bias else {}) | {
            "temperature": self.sampling.temperature,
            "top_k": self.sampling.top_k or -1,
            "top_p": self.top_p,
            "min_p": self.sampling.min_p,
            "presence_penalty": self.sampling.presence_penalty,
            "frequency_penalty": self.sampling.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "ignore_eos": self.sampling.ignore_eos,
            "stop_token_ids": list(self.sampling.stop_token_ids),
        }


class RequestContext(NamedTuple):
    """What goes with an EngineRequest, and has no say in its answer."""

    cache_salt: str = ""
    any_seed: bool = False  # the caller chose no seed
    # Told how much of the prompt the server had cached, before the last Output if at all.
    on_cached: Callable[[object], None] = lambda tokens: None


NO_CONTEXT = RequestContext()


class Output(NamedTuple):
    token_ids: Sequence[int]
    logprobs: Sequence[common_pb2.Logprobs] = ()
    finish: str | None = None  # "stop" or "length", once the server has ended the answer


class Dialect:
    """Any server with OpenAI's routes. It takes pass-through requests only."""

    name = "openai"
    owner = "openai"  # the `owned_by` in its list of models
    health_path = "/v1/models"
    has_cache_salt = False
    stores_twice = False  # its device may hold two copies of a block, each with its own KV events
    needs_usage_option = False  # its streams have no counts unless `stream_options` asks for them

    def __init__(self, server: ServerClient, card: Json, adapters: list[str]) -> None:
        self.server = server
        self.card = card
        self.model = str(card["id"])
        self.adapters = adapters
        self.writes = True
        self.embeds = False

    async def check_health(self) -> None:
        await self.server.fetch(self.health_path)

    async def load(self) -> ServerLoad | None:
        """None if it does not tell, or tells its limit of sequences and so need not be watched."""
        return None

    async def server_info(self) -> ServerInfo:
        names = ("max_model_len", "context_length", "context_window")
        return ServerInfo(next(filter(None, map(self.card.get, names)), None))

    async def event_sources(self) -> list[EventSource]:
        """Where it says that it publishes KV events. Raises ServerError."""
        return []

    async def facts(self) -> ServerInfo:
        """The released name of `server_info`."""
        return await self.server_info()

    async def find_tasks(self, timeout_s: float) -> None:
        """Sets `writes` and `embeds` by trying both. Raises ServerError if it does neither."""
        try:
            await self.try_out(timeout_s)
        except ServerError as error:
            # llama-server refuses with status 500 if its model has no logits.
            refused = error.reply and not isinstance(error, ServerBusy | AuthError)
            if not (refused and await self._can_embed(timeout_s)):
                raise
            self.writes, self.embeds = False, True
        else:
            self.embeds = not self.writes or await self._can_embed(timeout_s)

    async def try_out(self, timeout_s: float = 0) -> None:
        """Has it write one token, or embed one. A health route may say yes of one that cannot."""
        if not self.writes:
            await self._embed(timeout_s)
            return
        body = {"model": self.model, "max_tokens": 1}
        try:
            await self.server.fetch(COMPLETIONS, body | {"prompt": "Hi"}, timeout_s)
        except RequestRejected:  # some have only the other route
            messages = [{"role": "user", "content": "Hi"}]
            await self.server.fetch(CHAT, body | {"messages": messages}, timeout_s)

    async def _embed(self, timeout_s: float) -> None:
        reply = await self.server.fetch(
            EMBEDDINGS_PATH, {"model": self.model, "input": "Hi"}, timeout_s
        )
        if b'"embedding"' not in reply:
            raise ServerError(f"the server answered {EMBEDDINGS_PATH} with no embedding")

    async def _can_embed(self, timeout_s: float) -> bool:
        try:
            await self._embed(timeout_s)
        except ServerError as error:
            log.debug("the server takes no embeddings (%s)", error)
            return False
        return True

    def salt_field(self, cache_salt: str) -> Json:
        return {"cache_salt": cache_salt} if cache_salt and self.has_cache_salt else {}

    def adapter_model(self, adapter: str) -> str:
        """The `model` that selects an adapter."""
        return adapter


class TokenDialect(Dialect, ABC):
    """A server that takes and returns token ids, so that an answer can be resumed."""

    health_path = "/health"
    has_logprobs = True
    # A route that its engine answers, where `health_path` is answered by the HTTP server alone.
    engine_health_path: str | None = None

    async def check_health(self) -> None:
        if self.engine_health_path:
            try:
                await self.server.fetch(self.engine_health_path)
            except (RequestRejected, AuthError):  # an older release, or a proxy that hides it
                self.engine_health_path = None
            else:
                return
        await super().check_health()

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return list((await self.server.json("/tokenize", body))["tokens"])

    def learn(self, codec: Codec, vocab_size: int) -> None:
        """Called once before `generate`, and off the loop."""

    @abstractmethod
    def generate(
        self, ask: EngineRequest, context: RequestContext = NO_CONTEXT
    ) -> AsyncGenerator[Output, None]:
        """Sets every sampling field, as a server has defaults of its own for those left out."""


def logprobs_of(
    token_id: int, logprob: float, candidates: Iterable[tuple[int, float]], count: int
) -> common_pb2.Logprobs:
    entry = common_pb2.Logprobs(chosen=common_pb2.Candidate(token_id=token_id, logprob=logprob))
    for candidate, value in sorted(candidates, key=lambda pair: -pair[1])[:count]:
        entry.top.add(token_id=candidate, logprob=value)
    return entry


def cached_tokens_in(reply: Json) -> object:
    """From a reply or an event. None if it does not say."""
    details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
    return details.get("cached_tokens", (reply.get("timings") or {}).get("cache_n"))
