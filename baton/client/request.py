"""Turns the arguments of `generate` into a message."""

import contextlib
import math
import secrets
import sys
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from baton.client.chat import (
    CHAT_OPTIONS,
    GRAMMAR_OPTIONS,
    chat_fields,
    grammar_fields,
    has_only_text,
)
from baton.client.results import invalid
from baton.net.protocol import MAX_DURATION_MS, SEED_BITS
from baton.v1 import common_pb2, scheduler_pb2

M = TypeVar("M", bound=Message)

Prompt = str | Sequence[int]

MAX_TIMEOUT_S = MAX_DURATION_MS // 1000


class EncoderSpan(NamedTuple):
    """Placeholder tokens of a prompt that need an encoder pass, and the encoder's input."""

    start: int
    length: int
    data: bytes = b""


class Passthrough(NamedTuple):
    """An HTTP request for an OpenAI-compatible server, which Baton schedules and does not read."""

    path: str
    body: bytes
    prompt_tokens: int = 0  # an estimate, for the KV budget; 0 goes by the size of the body


class FrontEnd(NamedTuple):
    """For a caller that tokenizes and detokenizes for itself. Its answers have no text."""

    text_digest: str  # of the tokenizer that made the prompt
    chat: bool = False  # the prompt was a conversation
    may_finish: bool = False  # the caller may end the answer with `finish`


class RequestOptions(TypedDict, total=False):
    """The keywords of `generate`. None is the same as leaving one out."""

    messages: Sequence[Mapping[str, Any]] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    template_kwargs: Mapping[str, Any] | None
    reasoning_effort: str | None
    continue_last: bool | None
    chat: scheduler_pb2.Chat | None
    passthrough: Passthrough | common_pb2.Passthrough | dict[str, Any] | None
    front_end: FrontEnd | None
    front_end_stops: scheduler_pb2.FrontEndStops | None
    choice: scheduler_pb2.Choice | None
    model: str | None
    priority: int | None
    tenant: str | None
    ttft_slo_ms: float | None
    tpot_slo_ms: float | None
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    min_p: float | None
    logit_bias: Mapping[int, float] | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    choices: Sequence[str] | None
    grammar: common_pb2.Grammar | None
    cache_salt: str | None
    session_id: str | None
    ends_session: bool | None
    batch_id: str | None
    logprobs: int | None
    ignore_eos: bool | None
    stop_token_ids: Sequence[int] | None
    stop: str | Sequence[str] | None
    encoder_spans: Sequence[EncoderSpan] | None
    request_id: str | None
    timeout_s: float | None
    api_key: str | None
    traceparent: str | None
    tracestate: str | None


_SAMPLING_FIELDS = tuple(common_pb2.Sampling.DESCRIPTOR.fields_by_name)
_PROMPT_OPTIONS = frozenset({"messages", "chat", "passthrough"})
_START_FIELDS = ("api_key", "traceparent", "tracestate")
_MISFITS = (AttributeError, OverflowError, TypeError, ValueError)
_FORMS = {
    "chat": "a scheduler_pb2.Chat",
    "grammar": "a regex of text, choices of text, or a common_pb2.Grammar",
    "logit_bias": "a dict from token ids to numbers",
    "messages": "a list in which each item is role (valid Unicode text) and content (valid Unicode "
    "text)",
}
_TYPE_NAMES = {
    FieldDescriptor.TYPE_BOOL: "true or false",
    FieldDescriptor.TYPE_BYTES: "bytes",
    FieldDescriptor.TYPE_DOUBLE: "a number",
    FieldDescriptor.TYPE_ENUM: "a value of its enum",
    FieldDescriptor.TYPE_INT32: "an integer from -2**31 to 2**31 - 1",
    FieldDescriptor.TYPE_INT64: "an integer from -2**63 to 2**63 - 1",
    FieldDescriptor.TYPE_STRING: "valid Unicode text",
    FieldDescriptor.TYPE_UINT32: "an integer from 0 to 2**32 - 1",
}


def build_start(prompt: Prompt | None, options: RequestOptions) -> scheduler_pb2.Start:
    """Checks only that each value fits its field. The limits are the scheduler's to enforce."""
    if unknown := options.keys() - RequestOptions.__optional_keys__:
        raise TypeError(f"generate() got an unexpected keyword argument {min(unknown)!r}")
    fields: dict[str, Any] = {name: value for name, value in options.items() if value is not None}

    def take(names: Sequence[str]) -> dict[str, Any]:
        return {name: fields.pop(name) for name in names if name in fields}

    if (prompt is not None) + len(fields.keys() & _PROMPT_OPTIONS) != 1:
        raise invalid("give either a prompt or messages or a passthrough")
    if isinstance(prompt, bytes | bytearray):
        raise invalid("the prompt must be text or token ids, not bytes")
    if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
        raise invalid("the prompt must be text or token ids; give a chat as messages=[...]")
    if (about_chat := take(CHAT_OPTIONS)) or not has_only_text(fields.get("messages")):
        if "messages" not in fields:
            raise invalid(f"{min(about_chat)} needs messages")
        chat = chat_fields(fields.pop("messages"), about_chat)
        fields["chat"] = build_message(scheduler_pb2.Chat, **chat)
    if grammar := take(GRAMMAR_OPTIONS):
        fields["grammar"] = grammar_fields(grammar)
    if "front_end" in fields:
        fields["front_end"] = _front_end_message(fields["front_end"])
        fields["packed_prompt"] = _packed(prompt)
    elif prompt is not None:
        fields["prompt" if isinstance(prompt, str) else "prompt_token_ids"] = prompt
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if "encoder_spans" in fields:
        fields["encoder_spans"] = _span_messages(fields["encoder_spans"])
    if "passthrough" in fields:
        fields["passthrough"] = _passthrough_message(fields["passthrough"])
    if "traceparent" not in fields:
        fields |= _current_trace_context()
    # With its id and seed chosen here, a request that was lost on the way is safe to send again.
    fields["request_id"] = fields.get("request_id") or secrets.token_hex(16)
    if "seed" not in fields:
        fields["seed"], fields["any_seed"] = secrets.randbits(SEED_BITS), True

    timeout_ms = _timeout_ms(fields.pop("timeout_s", None))
    start_fields = take(_START_FIELDS)
    sampling = build_message(common_pb2.Sampling, **take(_SAMPLING_FIELDS))
    with contextlib.suppress(*_MISFITS):
        # Built in place, since each message that is nested in another is copied twice.
        inner: Any = fields | {"sampling": sampling}
        return scheduler_pb2.Start(request=inner, timeout_ms=timeout_ms, **start_fields)
    request = build_message(scheduler_pb2.GenerateRequest, sampling=sampling, **fields)
    return build_message(
        scheduler_pb2.Start, request=request, timeout_ms=timeout_ms, **start_fields
    )


def build_message(kind: type[M], **fields: Any) -> M:
    """Builds a message, or names the field that cannot hold its value."""
    with contextlib.suppress(*_MISFITS):
        return kind(**fields)
    message = kind()
    for name, value in fields.items():
        try:
            message.MergeFrom(kind(**{name: value}))
        except _MISFITS:
            # protobuf's own error names no field, and may quote a prompt or a key.
            raise invalid(f"{name} must be {_describe(kind.DESCRIPTOR, name)}") from None
    return message


def _describe(descriptor: Any, name: str) -> str:
    field = descriptor.fields_by_name[name]
    if form := _FORMS.get(name):
        return form
    if inner := field.message_type:
        one = " and ".join(f"{part.name} ({_describe(inner, part.name)})" for part in inner.fields)
    else:
        one = _TYPE_NAMES[field.type]
    return f"a list in which each item is {one}" if field.is_repeated else one


def _span_messages(spans: Sequence[EncoderSpan]) -> list[dict[str, Any]]:
    try:
        return [EncoderSpan(*span)._asdict() for span in spans]
    except TypeError:
        raise invalid("encoder_spans must be a list of EncoderSpan(start, length, data)") from None


def _passthrough_message(passthrough: object) -> common_pb2.Passthrough | dict[str, Any]:
    # A dict has the fields of that message, and its body is copied less often.
    if isinstance(passthrough, common_pb2.Passthrough | dict):
        return passthrough
    if not isinstance(passthrough, Passthrough):
        raise invalid("passthrough must be a Passthrough(path, body, prompt_tokens)")
    fields = passthrough._asdict()
    # Only to name a field that is wrong, for which a large body need not be copied.
    brief = {"body": b""} if isinstance(passthrough.body, bytes) else {}
    build_message(common_pb2.Passthrough, **fields | brief)
    return fields


def _front_end_message(front_end: object) -> scheduler_pb2.FrontEnd:
    if not isinstance(front_end, FrontEnd):
        raise invalid("front_end must be a FrontEnd(text_digest, chat, may_finish)")
    return build_message(scheduler_pb2.FrontEnd, **front_end._asdict())


def _packed(prompt: Any) -> bytes:
    try:
        return array("i", prompt).tobytes()
    except (TypeError, OverflowError):
        raise invalid("with front_end, the prompt must be token ids below 2**31") from None


def _timeout_ms(timeout_s: object) -> float:
    if timeout_s is None or timeout_s == math.inf:
        return 0
    if isinstance(timeout_s, int | float) and 0 < timeout_s <= MAX_TIMEOUT_S:
        return timeout_s * 1000
    raise invalid(f"timeout_s must be above 0 and at most {MAX_TIMEOUT_S:,}, not {timeout_s!r}")


def _current_trace_context() -> dict[str, str]:
    # A program that has not imported OpenTelemetry has no current span, and may not have the API.
    if "opentelemetry.trace" not in sys.modules:
        return {}
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier
