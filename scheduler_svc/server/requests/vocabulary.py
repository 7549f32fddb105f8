"""The checks and the text work that need to know the model."""

from array import array
from dataclasses import dataclass
from typing import NamedTuple

from grpc import StatusCode

from baton.text import Codec
from baton.text.cache import SegmentCache, TenantCache
from baton.text.decoders import NOTHING
from baton.text.detokenizer import Detokenizer
from baton.text.prompts import field_of, tokenize
from baton.v1.common_pb2 import SamplingDefaults
from scheduler_svc.server import checks, limits
from scheduler_svc.server.errors import LENGTH, STOP, Status, invalid, refusal
from scheduler_svc.server.requests.params import Passthrough, Prompt, RequestParams, Resume


@dataclass(frozen=True, slots=True)
class Vocabulary:
    """What a worker says about its model's tokens."""

    size: int
    context_tokens: int
    eos_token_ids: frozenset[int]
    digest: str
    codec: Codec | None  # None: the model takes and returns token ids only
    sampling_defaults: SamplingDefaults
    tokenizer: bytes = b""  # the worker's Tokenizer message

    @property
    def text_digest(self) -> str:
        """What the ids mean, and then how text becomes them."""
        return f"{self.codec.fingerprint[:16]}-{self.digest}" if self.codec else ""

    def same_tokens(self, other: "Vocabulary") -> bool:
        """Whether an id means the same in both. New weights often bring a new chat template."""
        mine, theirs = self.codec, other.codec
        agree = mine.same_tokens(theirs) if mine and theirs else mine is theirs
        return agree and self.size == other.size

    def detokenizer(self, params: RequestParams, prompt: "array[int]") -> Detokenizer:
        eos = frozenset() if params.ignore_eos else self.eos_token_ids
        stop_ids = eos.union(params.stop_token_ids) if params.stop_token_ids else eos
        decoder = self.codec.decoder(prompt) if self.codec and not params.front_end else _NoText()
        return Detokenizer(decoder, stop_ids, params.stop)

    def check(self, params: RequestParams, token_ids: "array[int]") -> None:
        if params.front_end and not self._is_current(params.front_end.text_digest, params.resume):
            message = "front_end.text_digest is not the model's; get its tokenizer again"
            raise refusal(StatusCode.FAILED_PRECONDITION, message)
        checks.in_vocabulary("prompt_token_ids", token_ids, self.size)
        checks.in_vocabulary("sampling.stop_token_ids", params.stop_token_ids, self.size)
        if params.logit_bias:
            checks.in_vocabulary("sampling.logit_bias", params.logit_bias[-1][:1], self.size)
        if (params.stop or params.grammar) and self.codec is None:
            field = "sampling.stop" if params.stop else "sampling.grammar"
            raise invalid(f"{field} needs a tokenizer, and the model has none")

    def _is_current(self, text_digest: str, resume: Resume | None) -> bool:
        """An answer that has begun keeps its prompt, though the template may have changed."""
        if resume and resume.token_ids:
            return text_digest.partition("-")[0] == self.text_digest.partition("-")[0]
        return text_digest == self.text_digest


class _NoText:
    at_once = NOTHING

    def push(self, token_id: int) -> str:
        return ""

    def flush(self) -> str:
        return ""


class Prepared(NamedTuple):
    token_ids: "array[int]"
    detokenizer: Detokenizer | None = None  # of a resumed answer, where it left off
    late_text: str = ""  # of the tokens that its client already has
    status: Status | None = None  # if those tokens were all of it


def prepare(
    vocabulary: Vocabulary, params: RequestParams, prompt: Prompt, cache: SegmentCache
) -> Prepared:
    """Tokenizes a prompt and replays a resumed answer. Slow, so not for the loop."""
    token_ids = _tokenize(vocabulary, prompt, cache.of(params.tenant))
    vocabulary.check(params, token_ids)
    if params.resume is None or not params.resume.token_ids:
        return Prepared(token_ids)
    return _replay(vocabulary, params, token_ids, params.resume)


def _tokenize(vocabulary: Vocabulary, prompt: Prompt, cache: TenantCache) -> "array[int]":
    assert not isinstance(prompt, Passthrough), "it goes straight to the core"
    if isinstance(prompt, array):
        return prompt
    if (codec := vocabulary.codec) is None:
        field = field_of(prompt)
        raise invalid(f"{field} needs a tokenizer, and the model has none; send prompt_token_ids")
    sizes = (vocabulary.context_tokens, vocabulary.size)
    return checks.refusing(tokenize)(codec, prompt, *sizes, cache).token_ids


def _replay(
    vocabulary: Vocabulary, params: RequestParams, prompt: "array[int]", resume: Resume
) -> Prepared:
    received = resume.token_ids
    checks.in_vocabulary("resume.token_ids", received, vocabulary.size)
    length = len(prompt) + len(received)
    checks.count("resume with its prompt", length, vocabulary.context_tokens, "tokens")
    detokenizer = vocabulary.detokenizer(params, prompt)
    text, count = detokenizer.push_many(received)
    if count < len(received):
        raise invalid(f"resume.token_ids goes on after the answer stopped, at {count} tokens")
    full = len(received) == params.max_tokens or length == vocabulary.context_tokens
    status = STOP if detokenizer.stopped else LENGTH if full else None
    text += detokenizer.flush() if status else ""
    return Prepared(prompt, detokenizer, _after(text, resume.text_bytes), status)


def _after(text: str, received_bytes: int) -> str:
    data = text.encode()
    checks.number("resume.text_bytes", received_bytes, 0, len(data))
    try:
        rest = data[received_bytes:].decode()
    except UnicodeDecodeError:
        raise invalid(f"resume.text_bytes is {received_bytes}, inside a character") from None
    field = "the text after resume.text_bytes"
    checks.count(field, len(rest), limits.MAX_UNSENT_TEXT_CHARS, "characters")
    return rest
