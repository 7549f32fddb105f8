"""What a model's tokens mean, and the checks that need to know it."""

from array import array
from dataclasses import dataclass

from grpc import StatusCode

from baton.text import Codec
from baton.text.decoders import NOTHING
from baton.text.detokenizer import Detokenizer
from baton.v1.common_pb2 import SamplingDefaults
from scheduler_svc.server import checks
from scheduler_svc.server.errors import invalid, refusal
from scheduler_svc.server.requests.params import RequestParams, Resume
from scheduler_svc.server.requests.parts import AnswerParser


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

    def detokenizer(
        self, params: RequestParams, prompt: "array[int]", parser: AnswerParser | None
    ) -> Detokenizer:
        eos = frozenset() if params.ignore_eos else self.eos_token_ids
        stop_ids = eos.union(params.stop_token_ids) if params.stop_token_ids else eos
        if self.codec and params.front_end and params.stop:
            decoder = self.codec.decoder_showing(params.front_end.markers, prompt)
            return _StopFinder(decoder, stop_ids, params.stop)
        if self.codec is None or params.front_end:
            return Detokenizer(_NoText(), stop_ids, params.stop)
        decoder = self.codec.decoder(prompt, parser.output if parser else None)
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


class _StopFinder(Detokenizer):
    """Ends a front end's answer at its stop strings, and leaves the text to it."""

    __slots__ = ()

    def push(self, token_id: int) -> str:
        super().push(token_id)
        return ""

    def flush(self) -> str:
        return ""


class _NoText:
    at_once = NOTHING

    def push(self, token_id: int) -> str:
        return ""

    def flush(self) -> str:
        return ""
