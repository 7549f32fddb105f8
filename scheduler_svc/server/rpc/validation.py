"""Turns a GenerateRequest into checked plain data, as far as that needs no model."""

import random
import secrets
from array import array
from collections.abc import Sequence
from copy import copy

from baton.net.protocol import (
    EMBEDDINGS_PATH,
    INT32_MAX,
    MAX_REPETITION_PENALTY,
    SEED_BITS,
    is_name,
    printable,
)
from baton.text import Message
from baton.text.lanes import BYTES_PER_TOKEN
from baton.v1 import common_pb2, scheduler_pb2
from scheduler_svc.core.messages import Feature
from scheduler_svc.server import checks, limits
from scheduler_svc.server.errors import invalid
from scheduler_svc.server.requests.params import (
    NO_PENALTIES,
    Choice,
    FrontEnd,
    Passthrough,
    Penalties,
    Prompt,
    RequestParams,
    Resume,
    prompt_bytes,
)

_CHAT_PATH = "/v1/chat/completions"
_PATH_NEEDS = {
    _CHAT_PATH: frozenset({Feature.PASSTHROUGH}),
    "/v1/completions": frozenset({Feature.PASSTHROUGH}),
    EMBEDDINGS_PATH: frozenset({Feature.EMBEDDINGS}),
}


def parse(
    request: scheduler_pb2.GenerateRequest, tenant: str = "", priority: int = 0
) -> tuple[RequestParams, Prompt]:
    """Raises Refusal. The result does not refer to the message.

    The tenant and priority in the message are only claims, and are not read here.
    """
    params = RequestParams(
        checks.name("request_id", request.request_id) or f"req-{secrets.token_hex(12)}",
        checks.name("model", request.model),
        tenant,
        priority,
        request.ttft_slo_ms,
        request.tpot_slo_ms,
    )
    checks.number("ttft_slo_ms", params.ttft_slo_ms, 0, limits.MAX_DURATION_MS)
    checks.number("tpot_slo_ms", params.tpot_slo_ms, 0, limits.MAX_DURATION_MS)
    _read_sampling(request.sampling, params)
    params.any_seed = request.any_seed or not request.sampling.HasField("seed")
    if request.cache_salt:
        params.cache_salt = checks.name("cache_salt", request.cache_salt)
    if request.session_id:
        params.session_id = checks.name("session_id", request.session_id)
    if request.batch_id:
        params.batch_id = checks.name("batch_id", request.batch_id)
    params.ends_session = request.ends_session
    prompt = _prompt(request)
    if request.HasField("front_end"):
        if request.sampling.stop or not isinstance(prompt, array):
            raise invalid("front_end needs a prompt of tokens, and no sampling.stop")
        digest = checks.name("front_end.text_digest", request.front_end.text_digest)
        params.front_end = FrontEnd(digest, request.front_end.may_finish)
    if request.HasField("front_end_stops"):
        _read_front_end_stops(request.front_end_stops, params)
    if request.HasField("choice"):
        checks.number("choice.index", request.choice.index, 0, limits.MAX_CHOICES - 1)
        group = checks.name("choice.group", request.choice.group, required=True)
        params.choice = Choice(group, request.choice.index)
    if isinstance(prompt, Passthrough):
        _read_passthrough_params(request, prompt, params)
        return params, prompt
    _read_stops(request.sampling, params)
    _read_extras(request.sampling, params)
    params.is_chat = isinstance(prompt, tuple | scheduler_pb2.Chat) or request.front_end.chat
    if request.encoder_spans:
        prompt_tokens = len(prompt) if isinstance(prompt, array) else 0
        params.encoder_spans = _spans(request.encoder_spans, prompt_tokens)
    if request.HasField("resume"):
        params.resume = _resume(request.resume, params.max_tokens)
    return params, prompt


def salvage(request: scheduler_pb2.GenerateRequest) -> RequestParams:
    """What the trace of a malformed request can safely say about it."""
    names = (request.request_id, request.model)
    request_id, model = (name if is_name(name) else "" for name in names)
    return RequestParams(request_id, model, "", request.priority)


def _prompt(request: scheduler_pb2.GenerateRequest) -> Prompt:
    text, token_ids, messages = request.prompt, request.prompt_token_ids, request.messages
    passes, packed = request.HasField("passthrough"), request.packed_prompt
    chats = request.HasField("chat")
    given = bool(text) + bool(token_ids) + bool(packed) + bool(messages) + chats + passes
    if given != 1:
        raise invalid(
            "exactly one of prompt, prompt_token_ids, packed_prompt, messages, chat and "
            f"passthrough must be set and not empty, and {given} are"
        )
    if chats:
        checks.chat(request.chat)
        return copy(request.chat)
    if passes:
        return _passthrough(request.passthrough)
    if packed:
        unpacked = checks.unpack("packed_prompt", packed, "i")
        checks.count("packed_prompt", len(unpacked), limits.MAX_PROMPT_TOKENS, "tokens")
        checks.packed_in_vocabulary("packed_prompt", unpacked, limits.MAX_VOCAB_SIZE)
        return unpacked[:]  # with no room to grow
    if token_ids:
        return checks.token_array("prompt_token_ids", token_ids, limits.MAX_PROMPT_TOKENS)
    if text:
        checks.count("prompt", len(text), limits.MAX_PROMPT_CHARS, "characters")
        return text
    checks.count("messages", len(messages), limits.MAX_MESSAGES, "entries")
    chat = tuple(
        Message(checks.name("messages.role", message.role, required=True), message.content)
        for message in messages
    )
    if any(len(message.ListFields()) > 1 + bool(message.content) for message in messages):
        raise invalid("messages take only a role and content; send the conversation as chat")
    checks.count("messages", prompt_bytes(chat), limits.MAX_PROMPT_CHARS, "characters")
    return chat


def _passthrough(given: common_pb2.Passthrough) -> Passthrough:
    if given.path not in _PATH_NEEDS:
        raise invalid(f"passthrough.path must be {' or '.join(_PATH_NEEDS)}")
    if not (body := given.body):
        raise invalid("passthrough.body must not be empty")
    checks.count("passthrough.body", len(body), limits.MAX_PASSTHROUGH_BYTES, "bytes")
    tokens = min(given.prompt_tokens or len(body) // BYTES_PER_TOKEN + 1, limits.MAX_PROMPT_TOKENS)
    reason = printable(given.reason[: limits.MAX_NAME_CHARS])
    return Passthrough(
        given.path, body, tokens, given.whole or given.path == EMBEDDINGS_PATH, reason
    )


def _read_passthrough_params(
    request: scheduler_pb2.GenerateRequest, prompt: Passthrough, params: RequestParams
) -> None:
    resumable = request.passthrough.resumable
    if request.encoder_spans or (request.resume.token_ids and not resumable):
        raise invalid(
            "a passthrough takes no encoder_spans, and no tokens to resume from unless it is "
            "resumable"
        )
    params.needs, params.is_chat = _PATH_NEEDS[prompt.path], prompt.path == _CHAT_PATH
    if resumable:
        params.needs |= {Feature.RENDERS}
    if prompt.path == EMBEDDINGS_PATH:
        params.max_tokens = 1
    if request.HasField("resume"):
        params.resume = _resume(request.resume, None)


def _read_extras(sampling: common_pb2.Sampling, params: RequestParams) -> None:
    """What only some workers can do."""
    repetition = sampling.repetition_penalty if sampling.HasField("repetition_penalty") else 1.0
    penalties = Penalties(sampling.presence_penalty, sampling.frequency_penalty, repetition)
    if penalties != NO_PENALTIES:
        checks.number("sampling.presence_penalty", penalties.presence, -2, 2)
        checks.number("sampling.frequency_penalty", penalties.frequency, -2, 2)
        if not 0 < repetition <= MAX_REPETITION_PENALTY:
            why = f"must be above 0 and at most {MAX_REPETITION_PENALTY}, not {repetition}"
            raise invalid(f"sampling.repetition_penalty {why}")
        params.penalties, params.needs = penalties, params.needs | {Feature.PENALTIES}
    if sampling.HasField("logprobs"):
        checks.number("sampling.logprobs", sampling.logprobs, 0, limits.MAX_LOGPROBS)
        params.logprobs, params.needs = sampling.logprobs, params.needs | {Feature.LOGPROBS}
    if sampling.min_p or sampling.logit_bias:
        checks.number("sampling.min_p", sampling.min_p, 0, 1)
        params.min_p, params.logit_bias = sampling.min_p, _logit_bias(sampling)
        params.needs |= {Feature.LOGIT_FILTERS}
    if sampling.HasField("grammar"):
        checks.count(
            "sampling.grammar", sampling.grammar.ByteSize(), limits.MAX_GRAMMAR_BYTES, "bytes"
        )
        params.grammar, params.needs = copy(sampling.grammar), params.needs | {Feature.GRAMMAR}


def _logit_bias(sampling: common_pb2.Sampling) -> tuple[tuple[int, float], ...]:
    field, biases = "sampling.logit_bias", sampling.logit_bias
    checks.count(field, len(biases), limits.MAX_LOGIT_BIASES, "entries")
    for token_id, bias in biases.items():
        checks.number(f"a token id in {field}", token_id, 0, INT32_MAX)
        checks.number(f"{field}[{token_id}]", bias, -100, 100)
    return tuple(sorted(biases.items()))


def _read_sampling(sampling: common_pb2.Sampling, params: RequestParams) -> None:
    if sampling.HasField("max_tokens"):
        params.max_tokens = sampling.max_tokens
        checks.number("sampling.max_tokens", params.max_tokens, 1, INT32_MAX)
    if sampling.HasField("top_p"):
        params.top_p = sampling.top_p
        if not 0 < params.top_p <= 1:
            raise invalid(f"sampling.top_p must be above 0 and at most 1, not {params.top_p}")
    params.temperature, params.top_k = sampling.temperature, sampling.top_k
    checks.number("sampling.temperature", params.temperature, 0, limits.MAX_TEMPERATURE)
    checks.number("sampling.top_k", params.top_k, 0, INT32_MAX)
    params.seed = sampling.seed if sampling.HasField("seed") else random.getrandbits(SEED_BITS)


def _read_stops(sampling: common_pb2.Sampling, params: RequestParams) -> None:
    params.ignore_eos = sampling.ignore_eos
    if token_ids := sampling.stop_token_ids:
        field = "sampling.stop_token_ids"
        params.stop_token_ids = tuple(checks.token_array(field, token_ids, limits.MAX_STOP_TOKENS))
    if sampling.stop:
        checks.stops(sampling.stop)
        params.stop = tuple(sampling.stop)


def _read_front_end_stops(stops: scheduler_pb2.FrontEndStops, params: RequestParams) -> None:
    if params.front_end is None:
        raise invalid("front_end_stops needs front_end; set sampling.stop instead")
    checks.stops(stops.stop)
    checks.count("front_end_stops.markers", len(stops.markers), limits.MAX_MARKERS, "entries")
    markers = tuple(checks.name("front_end_stops.markers", each) for each in stops.markers)
    params.stop, params.front_end = tuple(stops.stop), params.front_end._replace(markers=markers)


def _spans(
    spans: Sequence[common_pb2.EncoderSpan], prompt_tokens: int
) -> tuple[tuple[int, int, bytes], ...]:
    if not prompt_tokens:
        raise invalid("encoder_spans need prompt_token_ids, because they count tokens")
    checks.count("encoder_spans", len(spans), limits.MAX_ENCODER_SPANS, "entries")
    plain = tuple((span.start, span.length, span.data) for span in spans)
    free_from = 0
    for index, (start, length, _) in enumerate(plain):
        checks.number(f"encoder_spans[{index}].start", start, free_from, prompt_tokens - 1)
        checks.number(f"encoder_spans[{index}].length", length, 1, prompt_tokens - start)
        free_from = start + length
    data_bytes = sum(len(data) for _, _, data in plain)
    checks.count("encoder_spans", data_bytes, limits.MAX_ENCODER_BYTES, "bytes of data")
    return plain


def _resume(resume: scheduler_pb2.Resume, max_tokens: int | None) -> Resume:
    token_ids = checks.token_array("resume.token_ids", resume.token_ids, limits.MAX_RESUME_TOKENS)
    if max_tokens is not None and len(token_ids) > max_tokens:
        raise invalid(
            f"resume.token_ids has {len(token_ids):,} tokens, "
            f"and sampling.max_tokens is {max_tokens:,}"
        )
    if resume.text_bytes < 0 or (resume.text_bytes and not token_ids):
        raise invalid(f"resume.text_bytes is {resume.text_bytes}, which its tokens do not make")
    weights = checks.name("resume.weights", resume.weights)
    return Resume(
        token_ids,
        resume.text_bytes,
        weights if token_ids else "",
        resume.reasoning_bytes,
        resume.tool_calls,
    )
