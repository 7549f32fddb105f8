"""What a client asked for, as checked plain data."""

import re
from array import array
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from baton.text.lanes import BYTES_PER_TOKEN
from baton.text.prompts import TextPrompt, count_chars
from baton.v1.common_pb2 import Grammar
from scheduler_svc.core.messages import ORDINARY, Feature

_TOKENS_A_BIAS = 30  # a pair of Python numbers takes as much memory
# An image or a sound in a body, past the part of it that is charged as text is.
_MEDIA = re.compile(rb'"(?:url|data|file_data)": ?"(?:data:[\w/+.;=-]{,99},)?[\w+/]{4096}([\w+/]*)')


@dataclass(frozen=True, slots=True, repr=False)
class Passthrough:
    path: str
    body: bytes
    prompt_tokens: int
    whole: bool = False
    reason: str = ""

    def tokens_by_size(self) -> int:
        media_bytes = sum(each.end(1) - each.start(1) for each in _MEDIA.finditer(self.body))
        return (len(self.body) - media_bytes) // BYTES_PER_TOKEN


Prompt: TypeAlias = "array[int] | TextPrompt | Passthrough"


class Penalties(NamedTuple):
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0


NO_PENALTIES = Penalties()


class FrontEnd(NamedTuple):
    text_digest: str
    may_finish: bool
    markers: tuple[str, ...] = ()  # special tokens in whose text its stop strings may match


class Choice(NamedTuple):
    group: str
    number: int


@dataclass(frozen=True, slots=True)
class Resume:
    token_ids: "array[int]"
    text_bytes: int
    weights: str
    reasoning_bytes: int = 0
    tool_calls: int = 0


@dataclass(slots=True, repr=False)
class RequestParams:
    """All of a request but its prompt. See scheduler.proto."""

    request_id: str
    model: str
    tenant: str
    priority: int
    ttft_slo_ms: float = 0.0
    tpot_slo_ms: float = 0.0
    max_tokens: int | None = None
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    any_seed: bool = False
    grammar: Grammar | None = None
    grammar_checked: bool = False  # by this scheduler, since any caller can claim to be a front end
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    cache_salt: str = ""
    session_id: str = ""
    ends_session: bool = False
    batch_id: str = ""
    penalties: Penalties = NO_PENALTIES
    logprobs: int | None = None
    ignore_eos: bool = False
    stop_token_ids: tuple[int, ...] = ()
    stop: tuple[str, ...] = ()
    encoder_spans: tuple[tuple[int, int, bytes], ...] = ()  # start, length, data
    resume: Resume | None = None
    front_end: FrontEnd | None = None
    choice: Choice | None = None
    is_chat: bool = False
    needs: frozenset[Feature] = ORDINARY
    adapter: str = ""

    @property
    def runs_to_limit(self) -> bool:
        may_finish = self.front_end is not None and self.front_end.may_finish
        may_stop = self.stop or self.stop_token_ids or self.grammar or may_finish
        return self.ignore_eos and not may_stop

    @property
    def needs_preparing(self) -> bool:
        """Even a prompt of tokens may bring slow work."""
        return bool(
            (self.resume and self.resume.token_ids) or (self.grammar and not self.grammar_checked)
        )

    def extra_tokens(self) -> int:
        """The memory that a request takes beside its prompt."""
        resumed = len(self.resume.token_ids) if self.resume else 0
        data_bytes = sum(len(data) for _, _, data in self.encoder_spans)
        stop_bytes = sum(len(stop.encode()) for stop in self.stop)
        data_bytes += self.grammar.ByteSize() if self.grammar else 0
        ids = len(self.stop_token_ids) + _TOKENS_A_BIAS * len(self.logit_bias) + resumed
        return (data_bytes + stop_bytes) // BYTES_PER_TOKEN + ids


def prompt_bytes(prompt: Prompt) -> int:
    """Roughly the memory that it takes, at four bytes a token either way."""
    if isinstance(prompt, Passthrough):
        return len(prompt.body)
    return len(prompt) * prompt.itemsize if isinstance(prompt, array) else count_chars(prompt)
