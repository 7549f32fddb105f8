"""What the adapter needs to know of a kind of server."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import NamedTuple

from baton.adapter.http.client import ServerClient
from baton.adapter.http.errors import RequestRejected
from baton.adapter.http.sse import Json
from baton.text import Codec
from baton.v1 import common_pb2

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
        return {
            "temperature": self.sampling.temperature,
            "top_k": self.sampling.top_k or -1,
            "top_p": self.top_p,
            "min_p": 0.0,
            "presence_penalty": self.sampling.presence_penalty,
            "frequency_penalty": self.sampling.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "ignore_eos": self.sampling.ignore_eos,
            "stop_token_ids": list(self.sampling.stop_token_ids),
        }


class Output(NamedTuple):
    token_ids: Sequence[int]
    logprobs: Sequence[common_pb2.Logprobs] = ()
    finish: str | None = None  # "stop" or "length", once the server has ended the answer


class Dialect:
    """Any server with OpenAI's routes. It takes pass-through requests only."""

    name = "openai"
    owner = "openai"  # the `owned_by` in its list of models
    health_path = "/v1/models"

    def __init__(self, server: ServerClient, card: Json, adapters: list[str]) -> None:
        self.server = server
        self.card = card
        self.model = str(card["id"])
        self.adapters = adapters

    async def server_info(self) -> ServerInfo:
        names = ("max_model_len", "context_length", "context_window")
        return ServerInfo(next(filter(None, map(self.card.get, names)), None))

    async def facts(self) -> ServerInfo:
        """The released name of `server_info`."""
        return await self.server_info()

    async def try_out(self, timeout_s: float = 0) -> None:
        """Has the server write one token. A health route may say yes of one that cannot."""
        body = {"model": self.model, "max_tokens": 1}
        try:
            await self.server.fetch(COMPLETIONS, body | {"prompt": "Hi"}, timeout_s)
        except RequestRejected:  # some have only the other route
            messages = [{"role": "user", "content": "Hi"}]
            await self.server.fetch(CHAT, body | {"messages": messages}, timeout_s)

    def adapter_model(self, adapter: str) -> str:
        """The `model` that selects an adapter."""
        return adapter


class TokenDialect(Dialect, ABC):
    """A server that takes and returns token ids, so that an answer can be resumed."""

    health_path = "/health"
    has_logprobs = True

    async def tokenize(self, text: str) -> list[int]:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return list((await self.server.json("/tokenize", body))["tokens"])

    def learn(self, codec: Codec, vocab_size: int) -> None:
        """Called once before `generate`, and off the loop."""

    @abstractmethod
    def generate(self, ask: EngineRequest) -> AsyncGenerator[Output, None]:
        """Sets every sampling field, as a server has defaults of its own for those left out."""


def logprobs_of(
    token_id: int, logprob: float, candidates: Iterable[tuple[int, float]], count: int
) -> common_pb2.Logprobs:
    entry = common_pb2.Logprobs(chosen=common_pb2.Candidate(token_id=token_id, logprob=logprob))
    for candidate, value in sorted(candidates, key=lambda pair: -pair[1])[:count]:
        entry.top.add(token_id=candidate, logprob=value)
    return entry
