"""Parses a completion or chat request into the arguments of the client's `generate`."""

import re
from array import array
from collections import ChainMap
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

from baton.client import RequestOptions
from baton.gateway.http import fields
from baton.gateway.http.errors import invalid
from baton.gateway.http.fields import Json, is_list_of
from baton.gateway.reading import tools
from baton.gateway.reading.chat import as_plain, read_chat
from baton.gateway.reading.grammar import read_grammar
from baton.gateway.reading.unsupported import Target
from baton.text import prompts
from baton.text.prompts import InvalidField, TextPrompt
from baton.v1.scheduler_pb2 import ModelOffer

MAX_CHOICES = 1024
MAX_BIASES = 1024
RANDOM_SEED = -1  # to vLLM and llama.cpp

# OpenAI's defaults, where they are not the scheduler's.
_TEMPERATURE = 1.0
_COMPLETION_TOKENS = 16

_MAX_TOP_LOGPROBS = 20
_MAX_BIAS = 100
_SEED_SPAN = 2**63

Prompt: TypeAlias = "TextPrompt | array[int]"


class ReplyForm(NamedTuple):
    """What a request says about how its answers are written."""

    echo: bool = False
    hides_reasoning: bool = False
    legacy_calls: bool = False  # as `function_call`
    custom_tools: frozenset[str] = frozenset()


_PLAIN_FORM = ReplyForm()


class CompletionRequest(NamedTuple):
    """`n` choices for each prompt. A chat has one prompt, which is its messages."""

    prompts: list[Prompt]
    n: int
    options: RequestOptions
    stream: bool
    include_usage: bool
    extension: str | None  # a field that asks for more than plain text
    form: ReplyForm
    chars: list[int]  # of each prompt that is text. Counting a long chat's is not for the loop

    def choices(self) -> list[RequestOptions]:
        """The options of each choice of one prompt, in the order of their indexes."""
        return [self.options | {"seed": self._seed(index)} for index in range(self.n)]

    def _seed(self, index: int) -> int | None:
        """With one seed, all choices would be the same."""
        seed = self.options.get("seed")
        return None if seed is None else (seed + index + _SEED_SPAN) % (2 * _SEED_SPAN) - _SEED_SPAN


def parse_request(
    body: Json, chat: bool, target: Target, extension: str | None
) -> CompletionRequest:
    """Raises ApiError, and InvalidField for what is over the scheduler's limits."""
    options = _sampling(_with_defaults(body, target.offer)) | _ending(body, chat)
    n = fields.integer(body, "n", 1, MAX_CHOICES) or 1
    given: list[Prompt]
    if chat:
        has_grammars = target.offer is not None and target.offer.grammar
        conversation = read_chat(body, extension is not None, has_grammars)
        given = [conversation if target.parses else as_plain(conversation)]
        options["logprobs"] = _chat_logprobs(body)
    else:
        given = _prompts(body.get("prompt"), n)
        if body.get("logprobs") is not False:
            options["logprobs"] = fields.integer(body, "logprobs", 0, _MAX_TOP_LOGPROBS)
    form = _PLAIN_FORM
    if extension:
        options, form = options | _extended_options(body), _form(body)
    stream = fields.flag(body, "stream")
    include_usage = fields.flag(fields.mapping(body, "stream_options"), "include_usage")
    chars = [0 if isinstance(each, array) else prompts.count_chars(each) for each in given]
    return CompletionRequest(given, n, options, stream, include_usage, extension, form, chars)


def _extended_options(body: Json) -> RequestOptions:
    return {
        "grammar": read_grammar(body),
        "min_p": fields.number(body, "min_p") or None,
        "logit_bias": _logit_bias(body.get("logit_bias")),
        "cache_salt": fields.text(body, "cache_salt") or None,
    }


def _form(body: Json) -> ReplyForm:
    hides = body.get("include_reasoning") is not None and not fields.flag(body, "include_reasoning")
    return ReplyForm(
        fields.flag(body, "echo"), hides, tools.is_legacy(body), tools.custom_names(body)
    )


def _logit_bias(given: Any) -> dict[int, float] | None:
    """llama.cpp also takes a list of pairs, and false to forbid a token. vLLM clamps a bias."""
    if given in (None, {}, []):
        return None
    wrong = invalid("logit_bias", "must be an object from token ids to numbers")
    if not isinstance(given, dict | list):
        raise wrong
    prompts.check_count("logit_bias", len(given), MAX_BIASES, "tokens")
    biases = {}
    for pair in given.items() if isinstance(given, dict) else given:
        match pair:
            case (str() | int() as token, int() | float() as bias) if (
                re.fullmatch("[0-9]{1,9}", str(token)) and bias is not True and bias == bias
            ):
                clamped = max(-_MAX_BIAS, min(bias, _MAX_BIAS))
                biases[int(token)] = -_MAX_BIAS if bias is False else clamped
            case _:
                raise wrong
    return biases


def max_tokens(body: Json) -> int | None:
    newer = fields.integer(body, "max_completion_tokens", 1)
    llama_cpp = max(fields.integer(body, "n_predict", -1) or 0, 0)  # -1 is no limit
    return newer or fields.integer(body, "max_tokens", 1) or llama_cpp or None


def _with_defaults(body: Json, offer: ModelOffer | None) -> Json:
    """Fills what the request leaves unset with what the model's checkpoint recommends."""
    if offer is None:
        return body
    defaults = {field.name: value for field, value in offer.sampling_defaults.ListFields()}
    if not offer.penalties:
        defaults.pop("repetition_penalty", None)
    unset = {name: value for name, value in defaults.items() if body.get(name) is None}
    return ChainMap(unset, body) if unset else body  # type: ignore[arg-type]


def _sampling(body: Json) -> RequestOptions:
    temperature, top_p = fields.number(body, "temperature"), fields.number(body, "top_p")
    top_k = max(fields.integer(body, "top_k", -1) or 0, 0)  # to vLLM and SGLang, -1 is all
    seed = fields.integer(body, "seed", -_SEED_SPAN, _SEED_SPAN - 1)
    repetition = fields.number(body, "repetition_penalty")
    return {
        "temperature": _TEMPERATURE if temperature is None else temperature,
        "top_k": 1 if top_p == 0 else top_k,  # OpenAI takes a top_p of 0 as the likeliest token
        "top_p": top_p or None,
        "seed": None if seed == RANDOM_SEED else seed,
        "presence_penalty": fields.number(body, "presence_penalty"),
        "frequency_penalty": fields.number(body, "frequency_penalty"),
        "repetition_penalty": None if repetition == 1 else repetition,
    }


def _ending(body: Json, chat: bool) -> RequestOptions:
    stop, token_ids = body.get("stop"), body.get("stop_token_ids")
    stops = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not is_list_of(str, stops):
        raise invalid("stop", "must be a string or a list of strings")
    if token_ids is not None and not is_list_of(int, token_ids):
        raise invalid("stop_token_ids", "must be a list of token ids")
    stops = [each for each in stops if each]
    prompts.check_count(
        "sampling.stop_token_ids", len(token_ids or ()), prompts.MAX_STOP_TOKENS, "tokens"
    )
    prompts.check_stops(stops)
    if not _is_unicode(stops):
        raise InvalidField("stop must be a list in which each item is valid Unicode text")
    # As in vLLM, a max_tokens of null asks for no limit.
    default = None if chat or "max_tokens" in body or "n_predict" in body else _COMPLETION_TOKENS
    return {
        "max_tokens": max_tokens(body) or default,
        "stop": stops,
        "stop_token_ids": token_ids,
        "ignore_eos": fields.flag(body, "ignore_eos"),
    }


def _chat_logprobs(body: Json) -> int | None:
    top = fields.integer(body, "top_logprobs", 0, _MAX_TOP_LOGPROBS)
    if fields.flag(body, "logprobs"):
        return top or 0
    if top:
        raise invalid("top_logprobs", "needs logprobs to be true")
    return None


def _prompts(prompt: object, n: int) -> list[Prompt]:
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    given: list[str | list[int]] = prompt if several else [prompt]  # type: ignore[assignment,list-item]
    if not all(each and (isinstance(each, str) or is_list_of(int, each)) for each in given):
        raise invalid("prompt", "must be text, token ids, or a list of either, and not empty")
    if (choices := n * len(given)) > MAX_CHOICES:
        raise invalid("prompt", f"times n makes {choices:,} choices; the limit is {MAX_CHOICES:,}")
    if not _is_unicode(each for each in given if isinstance(each, str)):
        raise InvalidField("prompt must be valid Unicode text")
    return [each if isinstance(each, str) else _token_ids(each) for each in given]


def _token_ids(given: list[int]) -> "array[int]":
    prompts.check_count("prompt_token_ids", len(given), prompts.MAX_PROMPT_TOKENS, "tokens")
    try:
        packed = array("i", given)
    except OverflowError:
        each = "each item is an integer from -2**31 to 2**31 - 1"
        raise InvalidField(f"prompt_token_ids must be a list in which {each}") from None
    return prompts.token_array("prompt_token_ids", packed, prompts.MAX_PROMPT_TOKENS)


def _is_unicode(texts: Iterable[str]) -> bool:
    """JSON can spell half a character."""
    try:
        for text in texts:
            if not text.isascii():
                text.encode()
    except UnicodeEncodeError:
        return False
    return True
